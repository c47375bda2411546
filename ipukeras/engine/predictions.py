"""Joins the outputs of `predict`'s passes along their rows."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ipukeras.compiler_core import Rows, trees

Shapes = list[tuple[int, ...] | None]  # of an output's leaves
_SLAB, _NO_ROOM = 2**23, np.empty(0, np.uint8)


def shapes_in(output: Any) -> Shapes:
    return [getattr(leaf, "shape", None) for leaf in trees.leaves(output)]


class Predictions:
    """The axis of an output's rows is the one whose size follows the number of rows.

    Where all passes have had as many rows and several axes have that size, `other_shapes` is
    asked. It returns another number of rows, and the shapes of the outputs for that.
    """

    def __init__(self, total: int | None, other_shapes: Callable[[], tuple[int, Shapes]]) -> None:
        self._total, self._other_shapes = total or 0, other_shapes
        self._asked: tuple[int, Shapes] | None = None
        self._outputs: list[Any] = []
        self._rows: list[int] = []
        self._done = 0
        self._slab = _NO_ROOM  # the part of the newest one that is free
        self._arrays: dict[int, np.ndarray] = {}  # by the leaf's number

    def add(self, output: Any, rows: int) -> None:
        """Keeps the arrays as views of whole ones, so that joining them copies nothing."""
        numbers, start = itertools.count(), self._done
        self._done += rows
        self._rows.append(rows)
        if rows >= self._total:
            self._outputs.append(trees.map_leaves(self._set_aside, output) if start else output)
            return

        def store(leaf: Any) -> Any:
            number = next(numbers)
            if not isinstance(leaf, np.ndarray) or leaf.shape[:1] != (rows,):
                return leaf
            if start == 0:
                self._arrays[number] = np.empty((self._total, *leaf.shape[1:]), leaf.dtype)
            place = self._arrays.get(number, leaf[:0])[start : self._done]
            if (place.shape, place.dtype) != (leaf.shape, leaf.dtype):
                return leaf
            place[...] = leaf
            return place

        self._outputs.append(trees.map_leaves(store, output))

    def _set_aside(self, leaf: Any) -> Any:
        """Copies a small array into a slab. Where it is, it would split the next pass's memory."""
        is_plain = type(leaf) is np.ndarray and not leaf.dtype.hasobject
        if not (is_plain and 0 < leaf.nbytes <= _SLAB // 4):
            return leaf
        if len(self._slab) < leaf.nbytes:
            self._slab = np.empty(_SLAB, np.uint8)
        kept = self._slab[: leaf.nbytes].view(leaf.dtype).reshape(leaf.shape)
        kept[...] = leaf
        self._slab = self._slab[-(-leaf.nbytes // 64) * 64 :]
        return kept

    def joined(self, last: int = 0) -> Any:
        """Returns the outputs of the `last` passes, or of all. Ragged ones are lists of rows."""
        if len(self._outputs) == 1 and type(only := self._outputs[0]) is np.ndarray and only.ndim:
            return only
        numbers, rows = itertools.count(), self._rows[-last:]

        def join(*pieces: Any) -> Any:
            found = self._join(next(numbers), pieces, rows)
            return list(found) if isinstance(found, Rows) else found

        return trees.map_leaves(join, *self._outputs[-last:])

    def _row_axis(self, number: int, pieces: Sequence[np.ndarray], rows: list[int]) -> int:
        axes = [
            axis
            for axis in range(min(piece.ndim for piece in pieces))
            if all(piece.shape[axis] == count for piece, count in zip(pieces, rows, strict=True))
        ]
        if axes not in ([], [0]) and len(set(rows)) == 1:
            self._asked = count, shapes = self._asked or self._other_shapes()
            if number < len(shapes) and (shape := shapes[number]) is not None:
                axes = [axis for axis in axes if shape[axis : axis + 1] == (count,)]
        return axes[0] if axes else 0

    def _join(self, number: int, pieces: Sequence[Any], rows: list[int]) -> Any:
        first = pieces[0]
        if not all(isinstance(piece, np.ndarray) for piece in pieces):
            is_plain = first is None or isinstance(first, (str, int, float))
            if is_plain and all(type(piece) is type(first) and piece == first for piece in pieces):
                return first
            lists = [piece if isinstance(piece, Rows) else [piece] for piece in pieces]
            return Rows(item for items in lists for item in items)
        if len(pieces) == 1:
            return np.atleast_1d(first)
        axis, whole = self._row_axis(number, pieces, rows), self._arrays.get(number)
        is_stored = whole is not None and all(piece.base is whole for piece in pieces)
        if axis == 0 and is_stored and sum(rows) == self._total:
            return whole
        axes = max(piece.ndim for piece in pieces)  # `squeeze()` drops the axis of a single row
        pieces = [np.atleast_1d(piece[None] if piece.ndim < axes else piece) for piece in pieces]
        others = {piece.shape[:axis] + piece.shape[axis + 1 :] for piece in pieces}
        if len(others) > 1:  # padded to another length in each batch
            return Rows(row for piece in pieces for row in np.moveaxis(piece, axis, 0))
        return np.concatenate(pieces, axis)
