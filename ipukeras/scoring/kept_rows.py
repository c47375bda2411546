"""Keeps an epoch's outputs and targets, the large ones on disk."""

import collections
import dataclasses
import shutil
import tempfile
from typing import Any, NamedTuple

from torch import Tensor

from ipukeras.compiler_core import Rows, mapped, trees
from ipukeras.data.batches import RowLists
from ipukeras.scoring.joins import Join

MOST_IN_MEMORY = 2**26  # bytes
_SHARE_OF_DISK = 1 / 3  # of its free room, since joining makes a second copy
_FIELDS, _KEYED_FIELDS = "ipukeras fields", "ipukeras keyed fields"


class Piece(NamedTuple):
    """The leaves of one batch's output and target."""

    leaves: list[Any]
    rows: int


def _on_disk(leaves: Any) -> Any:
    """All tensors of one type share a file."""
    tensors, moved = trees.flatten(leaves)[0], dict[Tensor, Tensor]()
    for dtype in {tensor.dtype for tensor in tensors}:
        alike = [tensor for tensor in tensors if tensor.dtype is dtype]
        parts = mapped.views(mapped.joined(alike), [tensor.shape for tensor in alike])
        moved.update(zip(alike, parts, strict=True))
    return trees.map_tensors(moved.__getitem__, leaves)


@dataclasses.dataclass(init=False)
class _KeyedFields(dict[str, Any]):
    """Stands for an output that is both a dict and a dataclass."""

    def __getattr__(self, name: str) -> Any:
        return self[name] if name in self else self.__getattribute__(name)


def _stored_nesting(like: Any) -> Any:
    """Files hold no classes, so of a named tuple or a dataclass only the fields are stored."""
    if isinstance(like, int):
        return like
    if dataclasses.is_dataclass(like) and isinstance(like, dict):
        return {_KEYED_FIELDS: _stored_nesting(dict(like))}
    if hasattr(like, "_asdict") or dataclasses.is_dataclass(like):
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
    return _KeyedFields(**values[_KEYED_FIELDS]) if _KEYED_FIELDS in values else values


class KeptRows:
    """`batches` is how many are expected, if that is known."""

    def __init__(self, batches: int | None = None) -> None:
        self.pieces: list[Piece] = []
        self._batches, self._lists = batches or 0, RowLists()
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
        # Zeros, since some outputs drop a field that is None.
        self._like = trees.map_leaves(lambda leaf: 0, pair)
        self.pieces.append(Piece(leaves, rows))
        self._in_memory += trees.nbytes(leaves)
        if self._in_memory > MOST_IN_MEMORY:
            self._move_to_disk()

    def _move_to_disk(self) -> None:
        folder, new = tempfile.gettempdir(), self.pieces[self._pieces_on_disk :]
        self._room = self._room or shutil.disk_usage(folder).free * _SHARE_OF_DISK
        self._bytes_on_disk, self._in_memory = self._bytes_on_disk + self._in_memory, 0
        to_come = max(self._batches - len(self.pieces), 0)
        needed = self._bytes_on_disk + to_come * min(trees.nbytes(piece.leaves) for piece in new)
        if needed > self._room:
            raise OSError(
                f"A metric function gets all of the epoch's outputs, and these come to "
                f"{needed / 2**30:.1f} GiB, over a third of the free room in {folder}. Set TMPDIR "
                "to a larger disk, or use a named metric or a torchmetrics object."
            )
        self.pieces[self._pieces_on_disk :] = _on_disk(new)
        self._pieces_on_disk = len(self.pieces)

    def joins(self, ignored: int) -> list[Join]:
        """Returns one for each leaf. Outputs are padded with zeros, and targets with `ignored`."""
        rows, outputs = [piece.rows for piece in self.pieces], len(trees.leaves(self._like[0]))
        columns = enumerate(zip(*(piece.leaves for piece in self.pieces), strict=True))
        return [Join(column, rows, 0 if n < outputs else ignored) for n, column in columns]

    def nested(self, piece: Piece) -> tuple[Any, Any]:
        """Returns the output and the target."""
        leaves = (list(leaf) if isinstance(leaf, Rows) else leaf for leaf in piece.leaves)
        return trees.map_leaves(lambda _: next(leaves), self._like)

    def state_dict(self) -> dict[str, Any]:
        columns = zip(*(piece.leaves for piece in self.pieces), strict=True)
        return {
            "nesting": self._like and _stored_nesting(self._like),
            "rows": [piece.rows for piece in self.pieces],
            "columns": list(map(list, columns)),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._like = _restored_nesting(state["nesting"])
        for rows, *leaves in zip(state["rows"], *state["columns"], strict=True):
            marked = [Rows(leaf) if isinstance(leaf, list) else leaf for leaf in leaves]
            self.pieces.append(Piece(marked, rows))
        self._in_memory = trees.nbytes(self.pieces)
