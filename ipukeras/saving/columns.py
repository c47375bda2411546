"""Stores the outputs that metrics keep, in files beside the backups, so that none is written often.

A column is a list in a metric's state that grows with each batch.
"""

import dataclasses
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core import DamagedFileError, disk, mapped, trees
from ipukeras.saving import formats, plain

_LEAST_BYTES = 2**16  # that are worth a file
_SEGMENTS = "ipukeras segments"
FILES = f"rows-{'[0-9a-f]' * 16}.pt"


def _packed(items: Sequence[Any]) -> dict[str, Any]:
    """A file takes long over many small tensors, so they are stored as one where that can be."""
    kinds = {(item.dtype, item.ndim) if isinstance(item, Tensor) else None for item in items}
    if len(kinds) > 1 or None in kinds:
        return {"items": list(items)}
    return {"flat": mapped.joined(items), "shapes": torch.tensor([item.shape for item in items])}


def _unpacked(stored: dict[str, Any]) -> list[Any]:
    if "items" in stored:
        return stored["items"]
    return mapped.views(stored["flat"], stored["shapes"].tolist())


def _map_columns(function: Callable[[Any, tuple[Any, ...]], Any], tree: Any, *place: Any) -> Any:
    """Applies `function` to each column, live or stored, and to its place in `tree`."""
    if isinstance(tree, dict) and _SEGMENTS not in tree:
        return {key: _map_columns(function, item, *place, key) for key, item in tree.items()}
    if isinstance(tree, list) and tree and not isinstance(tree[0], Tensor | trees.Rows):
        return [_map_columns(function, item, *place, n) for n, item in enumerate(tree)]
    return function(tree, place) if isinstance(tree, list | dict) and tree else tree


@dataclasses.dataclass
class _Segment:
    start: int
    stop: int
    last: Any  # item, which shows that the column still begins as it did
    size: int
    file: str

    def is_in(self, column: list[Any]) -> bool:
        return self.stop <= len(column) and column[self.stop - 1] is self.last


class ColumnFiles:
    """Segments merge as in a binary counter, so n rows cost n log n writes and log n files."""

    def __init__(self) -> None:
        self._segments: dict[tuple[Any, ...], list[_Segment]] = {}
        self._named: list[set[str]] = [set(), set()]  # by the two newest backups

    def stored(self, state: Any, folder: Path) -> Any:
        """Returns `state` with the names of files in place of its columns."""
        earlier, self._segments = self._segments, {}

        def store(column: list[Any], place: tuple[Any, ...]) -> dict[str, Any]:
            segments = earlier.get(place, [])
            while segments and not all(each.is_in(column) for each in segments):
                segments.pop()
            start = segments[-1].stop if segments else 0
            if (size := trees.nbytes(column[start:])) >= _LEAST_BYTES:
                while segments and segments[-1].size <= size:
                    start, size = segments[-1].start, size + segments.pop().size
                file = folder / f"rows-{secrets.token_hex(8)}.pt"
                disk.permit(file, is_ours=True)
                content = _packed(column[start:])
                formats.write_archive(file, plain.storable(content, "a metric's rows"))
                segments.append(_Segment(start, len(column), column[-1], size, file.name))
                start = len(column)
            self._segments[place] = segments
            rest = [_packed(column[start:])] if start < len(column) else []
            return {_SEGMENTS: [*(each.file for each in segments), *rest]}

        return _map_columns(store, state)

    def remove_unnamed(self, folder: Path) -> None:
        """Call it once the backup with the newest `stored` state has been written."""
        newest = {each.file for segments in self._segments.values() for each in segments}
        self._named = [self._named[-1], newest]
        for file in folder.glob(FILES):
            is_named = any(file.name in each for each in self._named)
            if not is_named and formats.is_sealed_archive(file):
                disk.permit(file, is_ours=True)
                disk.remove(file)

    def restored(self, state: Any, folder: Path) -> Any:
        """Returns `state` with its columns read back."""
        names = set()

        def read(segment: Any) -> list[Any]:
            if not isinstance(segment, str):
                return _unpacked(segment)
            if not (file := folder / Path(segment).name).exists():
                raise DamagedFileError(f"{file} is missing, and a backup beside it needs it.")
            names.add(file.name)
            return _unpacked(formats.read(file, on_disk=True))

        def restore(column: Any, place: tuple[Any, ...]) -> list[Any]:
            if isinstance(column, list):  # as earlier formats have it
                return column
            return [item for segment in column[_SEGMENTS] for item in read(segment)]

        state = _map_columns(restore, state)
        self._named[-1] = names
        return state
