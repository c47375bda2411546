"""Keeps an epoch's outputs and targets, and joins them as if they had been one batch."""

import collections
import dataclasses
import functools
import shutil
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ipukeras.compiler_core import Rows, mapped, trees
from ipukeras.data.batches import RowLists

MOST_IN_MEMORY = 2**26  # bytes
_SHARE_OF_DISK = 1 / 3  # of its free room, since joining makes a second copy
_FIELDS = "ipukeras fields"


class Piece(NamedTuple):
    """The leaves of one batch's output and target."""

    leaves: list[Any]
    rows: int


def _size(leaves: Any) -> int:
    return sum(tensor.nbytes for tensor in trees.flatten(leaves)[0])


def _row_axis(tensors: Sequence[Tensor], rows: Sequence[int]) -> int:
    """The first axis whose size is the count of rows. Flattened tokens have none, and take 0."""
    sizes = [[each.shape[axis] for each in tensors] for axis in range(tensors[0].ndim)]
    return sizes.index(list(rows)) if list(rows) in sizes else 0


def _ragged_axes(tensors: Sequence[Tensor], row_axis: int) -> list[int]:
    axes = range(tensors[0].ndim)
    return [at for at in axes if at != row_axis and len({each.shape[at] for each in tensors}) > 1]


def _concatenated(tensors: Sequence[Tensor], axis: int, padding: int) -> Tensor:
    """Pads the other axes at their ends. A large result lies on disk."""
    shape = [max(sizes) for sizes in zip(*(each.shape for each in tensors), strict=True)]
    shape[axis] = sum(each.shape[axis] for each in tensors)
    is_ragged = bool(_ragged_axes(tensors, axis))
    dtype = functools.reduce(torch.promote_types, {each.dtype for each in tensors})
    if dtype is torch.bool:
        padding = 0
    elif is_ragged and padding < 0 and not dtype.is_signed:
        dtype = torch.int64
    if torch.Size(shape).numel() * dtype.itemsize > MOST_IN_MEMORY // 2:
        whole = mapped.empty(torch.Size(shape), dtype)
    else:
        whole = torch.empty(shape, dtype=dtype, device=tensors[-1].device)
    start = 0
    for each in tensors:
        rows = whole.narrow(axis, start, each.shape[axis])
        if rows.shape != each.shape:
            rows.fill_(padding)
        rows[tuple(map(slice, each.shape))] = each
        start += each.shape[axis]
    return whole


def _as_one_row(tensors: Sequence[Tensor], row_axis: int) -> Tensor:
    """Lays all positions end to end along the first ragged axis."""
    axes = [row_axis, *_ragged_axes(tensors, row_axis)]
    front = list(range(len(axes)))
    positions = [each.movedim(axes, front).flatten(0, front[-1]) for each in tensors]
    flat = _concatenated(positions, 0, 0)
    return flat.unflatten(0, [1, -1, *[1] * (len(axes) - 2)]).movedim(front, axes)


def _joined_leaf(leaves: Sequence[Any], rows: Sequence[int], padding: int | None) -> Any:
    """Without `padding`, ragged tensors become one row."""
    if isinstance(leaves[0], Rows):
        return [row for leaf in leaves for row in leaf]
    if not all(isinstance(leaf, Tensor) for leaf in leaves):
        return leaves[-1]
    if not (axes := max(leaf.ndim for leaf in leaves)):  # such as the batch's own loss
        total = sum(leaf.item() * count for leaf, count in zip(leaves, rows, strict=True))
        return leaves[-1].new_tensor(total / sum(rows))
    tensors = [leaf[None] if leaf.ndim < axes else leaf for leaf in leaves]  # after `squeeze()`
    axis = _row_axis(tensors, rows)
    if padding is None and _ragged_axes(tensors, axis):
        return _as_one_row(tensors, axis)
    return _concatenated(tensors, axis, padding or 0)


def _map_alike(
    function: Callable[[Tensor, Tensor, int], Tensor], other: Piece, piece: Piece
) -> Any:
    """Calls `function` with each tensor of `other`, its twin in `piece`, and their axis of rows."""
    leaves = list(piece.leaves)
    for number, pair in enumerate(zip(other.leaves, piece.leaves, strict=True)):
        if all(isinstance(each, Tensor) and each.ndim for each in pair):
            leaves[number] = function(*pair, _row_axis(pair, [other.rows, piece.rows]))
    return leaves


def cut_to(other: Piece, piece: Piece) -> Piece:
    """Returns the rows of `piece`, cut to the lengths of those of `other`."""

    def cut(like: Tensor, tensor: Tensor, row_axis: int) -> Tensor:
        lengths = [None if axis == row_axis else size for axis, size in enumerate(like.shape)]
        return tensor[tuple(map(slice, lengths))]

    return Piece(_map_alike(cut, other, piece), piece.rows)


def without_rows(other: Piece, piece: Piece) -> Piece:
    """Returns a piece with the lengths of `piece`, and no rows."""
    leaves = _map_alike(lambda _, tensor, axis: tensor.narrow(axis, 0, 0), other, piece)
    return Piece([Rows() if isinstance(leaf, Rows) else leaf for leaf in leaves], 0)


def _on_disk(leaves: Any) -> Any:
    """All tensors of one type share a file."""
    tensors, moved = trees.flatten(leaves)[0], dict[Tensor, Tensor]()
    for dtype in {tensor.dtype for tensor in tensors}:
        alike = [tensor for tensor in tensors if tensor.dtype is dtype]
        flat = mapped.empty(torch.Size([sum(map(Tensor.numel, alike))]), dtype)
        for tensor, part in zip(alike, flat.split(list(map(Tensor.numel, alike))), strict=True):
            moved[tensor] = part.view(tensor.shape).copy_(tensor)
    return trees.map_tensors(moved.__getitem__, leaves)


def _stored_nesting(like: Any) -> Any:
    """Files hold no classes, so of a named tuple or a dataclass only the fields are stored."""
    if like is None:
        return None
    if hasattr(like, "_asdict") or (dataclasses.is_dataclass(like) and not isinstance(like, dict)):
        fields = like._asdict() if hasattr(like, "_asdict") else vars(like)
        return {_FIELDS: _stored_nesting(fields)}
    if isinstance(like, dict):
        return {key: _stored_nesting(value) for key, value in like.items()}
    return type(like)(map(_stored_nesting, like))


def _restored_nesting(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored and type(stored)(map(_restored_nesting, stored))
    values = {key: _restored_nesting(value) for key, value in stored.items()}
    if (fields := values.get(_FIELDS)) is not None:
        return collections.namedtuple("Output", fields, rename=True)(*fields.values())
    return values


class KeptRows:
    """Outputs are padded with zeros, and targets with `ignored`.

    `batches` is how many are expected, if that is known.
    """

    def __init__(self, ignored: int, batches: int | None = None) -> None:
        self.pieces: list[Piece] = []
        self._ignored, self._batches, self._lists = ignored, batches or 0, RowLists()
        self._like: Any = None  # the nesting of (output, target)
        self._in_memory = self._bytes_on_disk = self._pieces_on_disk = 0
        self._room = 0.0

    def add(self, output: Any, target: Any, rows: int) -> None:
        if isinstance(output, Tensor) and not output.ndim and rows == 1:
            output = output[None]
        pair = self._lists.mark(output, rows, ()), target
        leaves = trees.map_tensors(Tensor.clone, trees.leaves(pair))
        if self.pieces and len(leaves) != len(self.pieces[0].leaves):
            raise ValueError(
                "A metric function gets all of the epoch's rows at once, but the outputs or the "
                "targets of two batches differ in their nesting, so they cannot be joined."
            )
        self._like = trees.map_leaves(lambda leaf: None, pair)
        self.pieces.append(Piece(leaves, rows))
        self._in_memory += _size(leaves)
        if self._in_memory > MOST_IN_MEMORY:
            self._move_to_disk()

    def _move_to_disk(self) -> None:
        folder, new = tempfile.gettempdir(), self.pieces[self._pieces_on_disk :]
        self._room = self._room or shutil.disk_usage(folder).free * _SHARE_OF_DISK
        self._bytes_on_disk, self._in_memory = self._bytes_on_disk + self._in_memory, 0
        to_come = max(self._batches - len(self.pieces), 0)
        needed = self._bytes_on_disk + to_come * min(_size(piece.leaves) for piece in new)
        if needed > self._room:
            raise OSError(
                f"A metric function gets all of the epoch's outputs, and these come to "
                f"{needed / 2**30:.1f} GiB, over a third of the free room in {folder}. Set TMPDIR "
                "to a larger disk, or use a named metric or a torchmetrics object."
            )
        self.pieces[self._pieces_on_disk :] = _on_disk(new)
        self._pieces_on_disk = len(self.pieces)

    def joined(self, pieces: Sequence[Piece], pads: bool = True) -> tuple[Any, Any]:
        """Returns a copy of the output and the target. Without `pads`, ragged rows become one."""
        rows, outputs = [piece.rows for piece in pieces], len(trees.leaves(self._like[0]))
        columns = enumerate(zip(*(piece.leaves for piece in pieces), strict=True))

        def join(_: Any) -> Any:
            number, column = next(columns)
            padding = 0 if number < outputs else self._ignored
            return _joined_leaf(column, rows, padding if pads else None)

        return trees.map_leaves(join, self._like)

    def unequal_pair(self) -> tuple[Piece, Piece] | None:
        """Returns a small piece and a large one that only padding can join, if there are such."""
        rows = [piece.rows for piece in self.pieces]
        for column in zip(*(piece.leaves for piece in self.pieces), strict=True):
            if all(isinstance(leaf, Tensor) and leaf.ndim == column[0].ndim for leaf in column):
                for axis in _ragged_axes(column, _row_axis(column, rows)):
                    sizes = [leaf.shape[axis] for leaf in column]
                    small, large = sizes.index(min(sizes)), sizes.index(max(sizes))
                    return self.pieces[small], self.pieces[large]
        return None

    def state_dict(self) -> dict[str, Any]:
        columns = zip(*(piece.leaves for piece in self.pieces), strict=True)
        return {
            "nesting": _stored_nesting(self._like),
            "rows": [piece.rows for piece in self.pieces],
            "columns": list(map(list, columns)),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._like = _restored_nesting(state["nesting"])
        for rows, *leaves in zip(state["rows"], *state["columns"], strict=True):
            marked = [Rows(leaf) if isinstance(leaf, list) else leaf for leaf in leaves]
            self.pieces.append(Piece(marked, rows))
        self._in_memory = _size(self.pieces)
