"""TensorBoard's event files under one folder: writing, reading the last steps, and rewinding."""

import contextlib
import functools
import os
import re
import shutil
import struct
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from ipukeras.compiler_core import disk, log

TRAIN, VALIDATION = "train", "validation"
AGAINST_UPDATES = "_vs_iterations"
_OURS = re.compile(r"\.[0-9a-f]{12}$")
_OFFSETS = "ipukeras offsets "
_PATTERN = "*tfevents*"
_LONGEST_SCALAR = 1024  # bytes of a record


def _records(file: Path) -> Iterator[tuple[int, int, Any]]:
    """Where each starts and ends, and its event; of a long one, only the time and the step.

    A record is its length, a checksum, the data and another checksum. TensorBoard's reader would
    check each picture's in Python.
    """
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    size = file.stat().st_size
    with file.open("rb") as stream, contextlib.suppress(DecodeError):  # TensorBoard stops there too
        while len(head := stream.read(12)) == 12:
            start, (length,) = stream.tell() - 12, struct.unpack_from("<Q", head)
            if (end := start + length + 16) > size:  # its writer was killed
                return
            wanted = length if length <= _LONGEST_SCALAR else _step_bytes(stream)
            yield start, end, Event.FromString(stream.read(wanted))
            stream.seek(end)


def _step_bytes(stream: IO[bytes]) -> int:
    """An event begins with its time, in 9 bytes, and then its step unless that is 0."""
    head = stream.read(20)
    stream.seek(-len(head), os.SEEK_CUR)
    return next(at + 1 for at in range(10, 20) if head[at] < 128) if head[9] == 16 else 9


def counts_updates(tag: str) -> bool:
    return tag.startswith(("batch_", "step_")) or tag.endswith(AGAINST_UPDATES)


def _is_epochs(event: Any) -> bool:
    return any(value.tag.startswith("epoch_") for value in event.summary.value)


class _Gist(NamedTuple):
    last_steps: dict[str, int]  # of each tag
    offsets: str | None  # its first note of them


@functools.lru_cache(2**14)
def _read_gist(file: Path, *version: int) -> _Gist:
    steps: dict[str, int] = {}
    notes = []
    for *_, event in _records(file):
        notes += [event.log_message.message] * event.log_message.message.startswith(_OFFSETS)
        for value in event.summary.value:
            steps[value.tag] = max(event.step, steps.get(value.tag, 0))
    return _Gist(steps, next(iter(notes), None))


def _gist(file: Path) -> _Gist:
    """A loop of fits reads each file once, and not once for each later `fit`."""
    details = file.stat()
    return _read_gist(file, details.st_ino, details.st_size, details.st_mtime_ns)


class EventFiles:
    """The files of one `fit` share a suffix, by which a resume knows them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._suffix = f".{uuid.uuid4().hex[:12]}"
        self._writers: dict[str, Any] = {}

    def writer(self, part: str) -> Any:
        self._forget_deleted()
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

    def _forget_deleted(self) -> None:
        """A folder that was deleted in mid-run is made again by its next writer."""
        for part in [part for part in self._writers if not (self.folder / part).is_dir()]:
            with log.tolerating("a writer whose thread has failed cannot be closed"):
                self._writers.pop(part).close()

    def flush(self) -> None:
        self._forget_deleted()
        with disk.naming(self.folder):
            for writer in self._writers.values():
                writer.flush()

    def close(self) -> None:
        self._forget_deleted()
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
        steps: dict[str, int] = {}
        for file in filter(Path.is_file, self._files()):
            for tag, step in _gist(file).last_steps.items():
                steps[tag] = max(step, steps.get(tag, 0))
        return steps

    def note_offsets(self, epochs: int, updates: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, LogMessage

        note = LogMessage(message=f"{_OFFSETS}{epochs} {updates}")
        self.writer(TRAIN).file_writer.add_event(Event(log_message=note))

    def go_back(self, epoch: int, updates: int) -> int | None:
        """For a `fit` that goes on from `epoch` of the newest run here. Returns its epochs' offset.

        That run's later points leave its curves, and its files are kept whole under superseded/.
        """
        offsets = {}
        for file in sorted((self.folder / TRAIN).glob(_PATTERN)):
            if _OURS.search(file.name):
                note = _gist(file).offsets
                if note or file.suffix not in offsets:
                    offsets[file.suffix] = [int(word) for word in (note or "0 0").split()[-2:]]
        if not offsets:
            return None
        shift = list(offsets.values())[-1]
        for file in self._files():
            if offsets.get(file.suffix, [None])[0] == shift[0]:
                self._cut(file, epoch + shift[0], updates + shift[1])
        return shift[0]

    def _cut(self, file: Path, epoch: int, updates: int) -> None:
        def is_later(event: Any) -> bool:
            is_update = any(counts_updates(value.tag) for value in event.summary.value)
            return event.step > updates if is_update else event.step >= epoch

        steps = _gist(file).last_steps.items()
        if all(step < epoch for tag, step in steps if tag.startswith("epoch_")):
            return
        records = list(_records(file))
        ends = [start for start, _, event in records if is_later(event) and _is_epochs(event)]
        if not ends:
            return
        kept = self.folder / "superseded" / file.parent.name / file.name
        if not kept.exists():
            with disk.replacing(kept) as draft:
                shutil.copyfile(file, draft)
        with disk.replacing(file) as draft, draft.open("wb") as target, file.open("rb") as source:
            for start, end, event in records:
                if not is_later(event) and start < ends[0]:
                    source.seek(start)
                    target.write(source.read(end - start))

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
