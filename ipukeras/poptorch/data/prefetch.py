"""`AsynchronousDataAccessor` iterates a data set in another process, a few batches ahead."""

import contextlib
import dataclasses
import math
import multiprocessing
import pickle
import queue
import random
import signal
import sys
import time
import traceback
import weakref
from collections.abc import Iterable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self

import numpy as np
import torch

from ipukeras.poptorch._errors import Error, require, require_bool, require_int, require_type
from ipukeras.poptorch._logging import logger
from ipukeras.poptorch.enums import SharingStrategy
from ipukeras.poptorch.executor.arguments import map_columns
from ipukeras.poptorch.scripts import aliases

_START_METHODS = {
    SharingStrategy.SharedMemory: "spawn",
    SharingStrategy.FileSystem: "spawn",
    SharingStrategy.Fork: "fork",
    SharingStrategy.ForkServer: "forkserver",
}
_POLL_SECONDS = 0.1


def _join(pieces: list[Any]) -> Any:
    if isinstance(pieces[0], torch.Tensor):
        return torch.cat(pieces)
    if isinstance(pieces[0], np.ndarray):
        return np.concatenate(pieces)
    return [row for piece in pieces for row in piece]


def _row_count(batch: Any) -> int:
    counts: list[int] = []
    map_columns(lambda pieces: counts.append(len(pieces[0])), [batch])
    return counts[0]


def _rows(batch: Any, rows: slice) -> Any:
    return map_columns(lambda pieces: pieces[0][rows], [batch])


def rebatch(batches: Iterable[Any], size: int, drop_last: bool) -> Iterator[Any]:
    """Yields the same rows in batches of `size`, so that only the very last can be short."""
    held: list[Any] = []
    count = 0
    for batch in batches:
        held.append(batch)
        count += _row_count(batch)
        while count >= size:
            count -= size  # the rows that are left over, at the end of the last batch
            last = held.pop()
            yield map_columns(_join, [*held, _rows(last, slice(-count or None))])
            held = [_rows(last, slice(-count, None))] if count else []
    if count and not drop_last:
        yield map_columns(_join, held)


class _Bootstrap:
    """It is unpickled ahead of the data set, whose module may need `import poptorch` to work."""

    def __reduce__(self) -> tuple[Any, ...]:
        return (aliases.install, ()) if "poptorch" in sys.modules else (tuple, ())


@dataclasses.dataclass
class _Worker:
    """Runs in the other process. It sends (epoch, kind, value) and watches `wanted_epoch`."""

    bootstrap: _Bootstrap
    dataset: Any
    rebatched_size: int | None
    drop_last: bool
    load_indefinitely: bool
    early_preload: bool
    uses_files: bool
    sleep_seconds: float
    seed: int
    start_method: str | None
    wanted_epoch: Any = None
    messages: Any = None

    def run(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        # The parent ends it as a daemon, but a daemon could not start the loader's own workers.
        multiprocessing.current_process().daemon = False
        # The loader's workers start as they would in the parent, not as this process did.
        multiprocessing.set_start_method(self.start_method, force=True)
        self.messages.cancel_join_thread()
        if self.uses_files:
            torch.multiprocessing.set_sharing_strategy("file_system")
        torch.set_num_threads(1)
        torch.manual_seed(self.seed)
        np.random.seed(self.seed)
        random.seed(self.seed)
        epoch = 0
        while True:
            try:
                self._send_epoch(epoch)
            except Exception:
                self._send(epoch, "error", traceback.format_exc())
            if not self.load_indefinitely:
                self._wait_for(epoch + 1)
            epoch = max(epoch + 1, self.wanted_epoch.value)

    def _send_epoch(self, epoch: int) -> None:
        batches = self.dataset
        if self.rebatched_size is not None:
            batches = rebatch(batches, self.rebatched_size, self.drop_last)
        for batch in batches:
            self._send(epoch, "batch", batch)
            if not self.early_preload:
                self._wait_for(0)
            if self.wanted_epoch.value > epoch:
                return
        self._send(epoch, "end", None)

    def _send(self, epoch: int, kind: str, value: Any) -> None:
        # Pickled here: a failure in the queue's own thread would go unreported.
        message = (epoch, kind, bytes(ForkingPickler.dumps(value)))
        while True:
            with contextlib.suppress(queue.Full):
                return self.messages.put(message, timeout=_POLL_SECONDS)
            self._leave_if_orphaned()

    def _wait_for(self, epoch: int) -> None:
        pause = self.sleep_seconds
        while self.wanted_epoch.value < epoch:
            time.sleep(pause)
            pause = min(2 * pause + 1e-5, max(self.sleep_seconds, 0.01))
            self._leave_if_orphaned()

    @staticmethod
    def _leave_if_orphaned() -> None:
        parent = multiprocessing.parent_process()
        if parent is not None and not parent.is_alive():
            sys.exit()


def _stop(process: Any, owner: Any) -> None:
    if multiprocessing.current_process() is not owner:  # a forked copy of the accessor
        return
    process.terminate()
    process.join(10)
    if process.is_alive():
        process.kill()


class AsynchronousDataAccessor:
    """Iterates `dataset` in another process, at most `buffer_size` batches ahead.

    With `load_indefinitely` it starts the next epoch unasked, and with `early_preload` it fills
    the buffer before the first. `rebatched_size` regroups the rows; `drop_last` then drops a short
    last batch. `miss_sleep_time_in_ms` is the first pause of a process that has nothing to do.
    """

    def __init__(
        self,
        dataset: Any,
        buffer_size: int = 3,
        miss_sleep_time_in_ms: float = 0.1,
        load_indefinitely: bool = True,
        early_preload: bool = False,
        sharing_strategy: SharingStrategy = SharingStrategy.ForkServer,
        rebatched_size: int | None = None,
        *,
        drop_last: bool = False,
    ) -> None:
        require_type("sharing_strategy", sharing_strategy, SharingStrategy)
        require(miss_sleep_time_in_ms >= 0, "miss_sleep_time_in_ms must not be negative.")
        self._buffer_size = require_int("buffer_size", buffer_size)
        self._worker = _Worker(
            _Bootstrap(),
            dataset,
            None if rebatched_size is None else require_int("rebatched_size", rebatched_size),
            drop_last,
            require_bool("load_indefinitely", load_indefinitely),
            require_bool("early_preload", early_preload),
            uses_files=sharing_strategy == SharingStrategy.FileSystem,
            sleep_seconds=miss_sleep_time_in_ms / 1000,
            seed=int(torch.randint(2**31, ())),
            start_method=multiprocessing.get_start_method(allow_none=True),
        )
        method = _START_METHODS[sharing_strategy]
        available = multiprocessing.get_all_start_methods()
        try:
            self._start(method if method in available else "spawn")
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            if "fork" not in available:
                raise
            logger.warning("The dataset cannot be pickled (%s): using SharingStrategy.Fork.", error)
            self._start("fork")
        self._epoch = 0
        self._is_begun = self._is_over = False
        self._first: tuple[str, Any] | None = self._receive()
        if self._first[0] == "error":
            self.terminate()
            raise Error(
                f"AsynchronousDataAccessor worker thread failed to start:\n{self._first[1]}"
            )

    def _start(self, method: str) -> None:
        context: Any = multiprocessing.get_context(method)
        if method == "forkserver":
            context.set_forkserver_preload([__name__])  # or each process would import torch anew
        self._worker.wanted_epoch = context.Value("q", -1, lock=False)
        self._worker.messages = context.Queue(self._buffer_size)
        self._process = context.Process(target=self._worker.run, daemon=True)
        self._process.start()
        self._stop = weakref.finalize(self, _stop, self._process, multiprocessing.current_process())

    def _receive(self) -> tuple[str, Any]:
        while True:
            try:
                epoch, kind, payload = self._worker.messages.get(timeout=_POLL_SECONDS)
                value = pickle.loads(payload)  # even if stale: that releases its shared memory
            except (queue.Empty, OSError, EOFError) as error:
                if not isinstance(error, queue.Empty):
                    self._process.join(5)
                    if self._process.is_alive():
                        raise
                if not self._process.is_alive():
                    return "error", (
                        f"The process ended with code {self._process.exitcode}. If it ran the "
                        'script again, put the script under `if __name__ == "__main__":` or use '
                        "SharingStrategy.Fork."
                    )
            else:
                if epoch == self._epoch:
                    return kind, value

    def terminate(self) -> None:
        """Stops the process. It also stops when the accessor is collected, and at exit."""
        self._stop()

    def __len__(self) -> int:
        dataset, size = self._worker.dataset, self._worker.rebatched_size
        if size is None or not isinstance(dataset, torch.utils.data.DataLoader):
            return len(dataset)
        rows = len(dataset.dataset)  # type: ignore[arg-type]
        if dataset.drop_last and dataset.batch_size:
            rows = len(dataset) * dataset.batch_size
        return rows // size if self._worker.drop_last else math.ceil(rows / size)

    def __iter__(self) -> Self:
        """Starts an epoch, abandoning what is left of the last."""
        self._epoch += self._is_begun
        self._is_begun = self._is_over = False
        self._worker.wanted_epoch.value = self._epoch
        return self

    def __next__(self) -> Any:
        if self._is_over:
            raise StopIteration
        if not self._stop.alive:
            raise Error("This AsynchronousDataAccessor was terminated: make a new one.")
        self._worker.wanted_epoch.value = self._epoch
        self._is_begun = True
        (kind, value), self._first = self._first or self._receive(), None
        if kind == "batch":
            return value
        self._is_over = True
        if kind == "error":
            print(value, file=sys.stderr, flush=True)  # scripts catch the error, and lose the cause
            raise Error(f"The AsynchronousDataAccessor's process failed:\n{value}")
        raise StopIteration
