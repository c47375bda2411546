"""TensorBoard's event files under one folder: writing, reading the last steps, and rewinding."""

import os
import struct
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ipukeras.compiler_core import disk

TRAIN, VALIDATION = "train", "validation"
_PATTERN = "*tfevents*"
_LONGEST_SCALAR = 1024  # bytes of a record


def _short_records(file: Path) -> Iterator[bytes]:
    """A record is its length, a checksum, the data and another checksum."""
    size = file.stat().st_size
    with file.open("rb") as stream:
        while len(head := stream.read(12)) == 12:
            (length,) = struct.unpack_from("<Q", head)
            end = stream.tell() + length + 4
            if end > size:  # its writer was killed
                return
            if length <= _LONGEST_SCALAR:
                yield stream.read(length)
            stream.seek(end)


class EventFiles:
    """The files of one `fit` share a suffix, by which a resume knows them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._suffix = f".{uuid.uuid4().hex[:12]}"
        self._writers: dict[str, Any] = {}

    def writer(self, part: str) -> Any:
        if part not in self._writers:
            with disk.naming(self.folder):
                self._writers[part] = self._open(self.folder / part)
        return self._writers[part]

    def _open(self, folder: Path) -> Any:
        """TensorBoard reads files in the order of their names, which begin with the second."""
        from torch.utils.tensorboard import SummaryWriter

        earlier = set(folder.glob(_PATTERN))
        writer = SummaryWriter(str(folder), filename_suffix=self._suffix)
        for file in set(folder.glob(f"*{self._suffix}")) - earlier:
            same_second = ".".join(file.name.split(".")[:4])
            if any(each > file and each.name.startswith(same_second) for each in earlier):
                writer.close()
                file.unlink()
                time.sleep(1 - time.time() % 1)
                return SummaryWriter(str(folder), filename_suffix=self._suffix)
        return writer

    def flush(self) -> None:
        with disk.naming(self.folder):
            for writer in self._writers.values():
                writer.flush()

    def close(self) -> None:
        with disk.naming(self.folder):
            while self._writers:
                self._writers.popitem()[1].close()

    def _files(self) -> list[Path]:
        return [f for part in (TRAIN, VALIDATION) for f in (self.folder / part).glob(_PATTERN)]

    def _own_files(self) -> dict[str, Path]:
        own = [file for file in self._files() if file.name.endswith(self._suffix)]
        return {f"{file.parent.name}/{file.name}": file for file in own}

    def last_steps(self) -> dict[str, int]:
        """The highest step of each scalar, whoever wrote it."""
        from google.protobuf.message import DecodeError
        from tensorboard.compat.proto.event_pb2 import Event

        steps: dict[str, int] = {}
        for file in filter(Path.is_file, self._files()):
            try:
                for event in map(Event.FromString, _short_records(file)):
                    for value in event.summary.value:
                        steps[value.tag] = max(event.step, steps.get(value.tag, 0))
            except DecodeError:  # TensorBoard also stops reading there
                continue
        return steps

    def state_dict(self) -> dict[str, Any]:
        self.flush()
        sizes = {name: file.stat().st_size for name, file in self._own_files().items()}
        return {"suffix": self._suffix, "sizes": sizes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Drops what was written since, which is about to be written again.

        TensorBoard's own purging takes one step for all tags, but ours count epochs or updates.
        """
        self.close()
        self._suffix = state["suffix"]
        for name, file in self._own_files().items():
            if name not in state["sizes"]:
                file.unlink()
            elif file.stat().st_size > state["sizes"][name]:
                os.truncate(file, state["sizes"][name])
