"""Joins what batches gave for one leaf of the output or the target, as if it had been one batch."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core import Rows, mapped

_MOST_IN_MEMORY = 2**25  # bytes


def _concatenated(
    tensors: Sequence[Tensor], axis: int, sizes: Sequence[int], padding: int
) -> Tensor:
    """Pads or cuts the other axes to `sizes`. A large result lies on disk."""
    shape = [*sizes[:axis], sum(each.shape[axis] for each in tensors), *sizes[axis + 1 :]]
    dtype = functools.reduce(torch.promote_types, {each.dtype for each in tensors})
    is_padded = torch.Size(shape).numel() > sum(map(Tensor.numel, tensors))
    if dtype is torch.bool:
        padding = 0
    elif is_padded and padding < 0 and not dtype.is_signed:
        dtype = torch.int64
    if torch.Size(shape).numel() * dtype.itemsize > _MOST_IN_MEMORY:
        whole = mapped.empty(torch.Size(shape), dtype)
    else:
        whole = torch.empty(shape, dtype=dtype, device=tensors[-1].device)
    start = 0
    for each in tensors:
        rows = whole.narrow(axis, start, each.shape[axis])
        if rows.shape != each.shape:
            rows.fill_(padding)
        common = tuple(map(slice, map(min, rows.shape, each.shape)))
        rows[common] = each[common]
        start += each.shape[axis]
    return whole


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return torch.equal(first.cpu(), second.cpu())
    return first is second or (isinstance(first, int | float | str) and first == second)


def _row_axes(sizes: list[tuple[int, ...]], rows: list[int]) -> list[int]:
    """Returns none for what has no rows, as weights, or has them twice, as a table of pairs.

    `sizes` has each axis's size in every batch.
    """
    have_rows_changed = len(set(rows)) > 1
    if found := [axis for axis, each in enumerate(sizes) if list(each) == rows]:
        return [] if have_rows_changed and len(found) > 1 else found
    # Flattened tokens have several entries for each row.
    is_multiple = bool(sizes) and not have_rows_changed and sizes[0][0] % rows[0] == 0
    return [0] if is_multiple or (sizes and len(set(sizes[0])) > 1) else []


class Join:
    """How one leaf is joined, as seen in all batches. One without rows stands as it last was."""

    def __init__(self, leaves: Sequence[Any], rows: list[int], padding: int) -> None:
        self._padding, self._newest, self._most_rows = padding, leaves[-1], max(rows)
        self._axis: int | None = None
        self._is_listed, self._ragged = isinstance(leaves[0], Rows), list[int]()
        self.row_axes: list[int] = []  # all that may hold the rows
        if all(isinstance(leaf, Tensor) for leaf in leaves):
            self._axes = max(leaf.ndim for leaf in leaves)
            sizes = list(zip(*(each.shape for each in self._with_rows(leaves)), strict=True))
            self._least, self._most = list(map(min, sizes)), list(map(max, sizes))
            self.row_axes = _row_axes(sizes, rows)
        if self.row_axes:
            self.choose(self.row_axes[0])
        has_rows = self._is_listed or self.row_axes
        self.loses_values = not (has_rows or all(_are_equal(v, self._newest) for v in leaves))
        self.is_ragged, self.is_square = bool(self._ragged), len(self.row_axes) > 1

    def choose(self, row_axis: int) -> None:
        others = (axis for axis in range(self._axes) if axis != row_axis)
        self._ragged = [axis for axis in others if self._least[axis] < self._most[axis]]
        self._axis = row_axis

    def _with_rows(self, leaves: Sequence[Tensor]) -> list[Tensor]:
        """`squeeze()` drops the axis of a single row."""
        return [leaf[(None,) * (self._axes - leaf.ndim)] for leaf in leaves]

    def _joined(self, leaves: Sequence[Any], is_cut: bool) -> Any:
        if self._is_listed:
            return Rows(row for leaf in leaves for row in leaf)
        if self._axis is None:
            return self._newest
        sizes = self._least if is_cut else self._most
        return _concatenated(self._with_rows(leaves), self._axis, sizes, self._padding)

    def padded(self, leaves: Sequence[Any]) -> Any:
        return self._joined(leaves, is_cut=False)

    def cut(self, leaves: Sequence[Any]) -> Any:
        """Cuts ragged rows to the shortest one's lengths."""
        return self._joined(leaves, is_cut=True)

    def rolled(self, leaves: Sequence[Any]) -> Any:
        """Moves the last row of one batch to its front."""
        (leaf,) = leaves
        if self._is_listed:
            return Rows([*leaf[-1:], *leaf[:-1]])
        if self._axis is None:
            return leaf
        (tensor,) = self._with_rows(leaves)
        return tensor.roll(self._most[self._axis] // self._most_rows, self._axis)

    def as_one_row(self, leaves: Sequence[Any]) -> Any:
        """Lays all positions of ragged rows end to end, along the first ragged axis."""
        if self._axis is None or not self.is_ragged:
            return self.padded(leaves)
        axes = [self._axis, *self._ragged]
        front = list(range(len(axes)))
        parts = [
            each.movedim(axes, front).flatten(0, front[-1]) for each in self._with_rows(leaves)
        ]
        flat = _concatenated(parts, 0, parts[0].shape, 0)
        return flat.unflatten(0, [1, -1, *[1] * (len(axes) - 2)]).movedim(front, axes)
