"""Starts, asks and ends the other processes, on behalf of rank 0."""

import atexit
import contextlib
import functools
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVarTuple

import torch
from torch import distributed

from ipukeras.compiler_core.distributed import serialization
from ipukeras.compiler_core.distributed.launch import Launch
from ipukeras.compiler_core.distributed.process_groups import (
    ProcessGroups,
    WorkerLost,
    loopback_settings,
    own_environment,
    wait,
)
from ipukeras.compiler_core.utils import mapped

_POLL_SECONDS = 0.05
Arguments = TypeVarTuple("Arguments")


class Request:
    """Stands for a call of one of `Rank`'s methods."""

    def __init__(self, method: Callable[[Any, *Arguments], Any], *arguments: *Arguments) -> None:
        self.method: Callable[..., Any] = method
        self.arguments: tuple[Any, ...] = arguments

    def answer(self, rank: Any) -> Any:
        return self.method(rank, *self.arguments)


class Envelope(NamedTuple):
    """Carries a request to the `Rank` of `session`, and names the sessions that have `ended`."""

    session: int
    request: Request
    ended: tuple[int, ...]
    paths: tuple[str, list[str]] | None  # the caller's folder and `sys.path`


class Return(NamedTuple):
    """Ends a call of the script, under torchrun."""

    outcome: Any
    is_optional: bool  # see `ScriptCall`


@functools.cache
def _meeting_file() -> tuple[str, tuple[int, ...]]:
    """Returns its path, and what a worker must inherit to open that. On Linux it has no name.

    All pools share it, and it stays open, because a store writes to it whenever that is freed.
    """
    if os.path.isdir("/proc/self/fd"):
        descriptor = mapped.nameless_file()
        return f"/proc/self/fd/{descriptor}", (descriptor,)
    descriptor, path = tempfile.mkstemp(prefix="ipukeras-mesh-")
    os.close(descriptor)
    atexit.register(Path(path).unlink, missing_ok=True)
    return path, ()


class _Workers:
    """Holds the processes that we start. They meet through a file, so that needs no port."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._path, self._inherited = _meeting_file()
        self._name = uuid.uuid4().hex
        self.store = distributed.PrefixStore(self._name, distributed.FileStore(self._path, -1))
        self.processes: list[subprocess.Popen[bytes]] = []
        self.ending: str | None = None  # of the first that died
        self._size, self._device, self._parent = size, device, os.getpid()
        self._lock = threading.RLock()
        self._stopped = threading.Event()
        self._watcher: threading.Thread | None = None

    def start(self) -> None:
        paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
        threads = str(max(torch.get_num_threads() // self._size, 1))
        settings = {"PYTHONPATH": paths, "OMP_NUM_THREADS": threads, **loopback_settings()}
        for rank in range(1, self._size):
            first = self._device
            device = torch.device("cuda", first.index + rank) if first.type == "cuda" else first
            details = map(str, (self._path, self._name, rank, self._size, device, self._parent))
            command = [sys.executable, "-P", "-u", "-m", f"{__package__}.worker", *details]
            self.processes.append(
                subprocess.Popen(
                    command,
                    env=own_environment() | settings,
                    pass_fds=self._inherited,
                    stdin=subprocess.DEVNULL,
                    start_new_session=True,  # Ctrl-C is for rank 0, which finishes the update
                )
            )
        while not self.store.check([f"ready {rank}" for rank in range(1, self._size)]):
            if self.have_lost_one():
                raise WorkerLost("it did not start")
            time.sleep(_POLL_SECONDS)
        self.store.set("all ready", "")

    def have_lost_one(self) -> bool:
        with self._lock:
            codes = [process.poll() for process in self.processes]
            ended = [(code, rank) for rank, code in enumerate(codes, 1) if code is not None]
            if ended and self.ending is None and not self._stopped.is_set():
                _meeting_file.cache_clear()  # it may have been cut off in mid-write
                self.ending = self._describe(*min(ended))  # the others only followed a kill
            return bool(ended)

    def _describe(self, code: int, rank: int) -> str:
        if code < 0:
            hint = ", as happens when memory runs out" if -code == signal.SIGKILL else ""
            return f"Worker {rank} was ended by signal {-code}{hint}."
        if self.store.check(["error"]):
            return f"A worker failed:\n{self.store.get('error').decode()}"
        return f"Worker {rank} ended with exit code {code}."

    def watch(self, abort: Callable[[], None]) -> None:
        """Ends all workers when one dies, so that rank 0 never waits for one that is busy."""

        def run() -> None:
            while not self._stopped.wait(4 * _POLL_SECONDS):
                if self.have_lost_one():
                    self.stop()
                    abort()

        self._watcher = threading.Thread(target=run, daemon=True)
        self._watcher.start()

    def stop(self) -> None:
        if os.getpid() != self._parent:  # a forked loader
            return
        with self._lock:
            self._stopped.set()
            for process in self.processes:
                if process.poll() is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)  # with its own loaders
                process.wait()
        # Or it might free the groups while the interpreter ends, which aborts the process.
        if self._watcher and self._watcher is not threading.current_thread():
            self._watcher.join()


class WorkerPool:
    """Reaches the other ranks. Several models may use them, each in a session of its own."""

    def __init__(self, groups: ProcessGroups, workers: _Workers | None = None) -> None:
        self.groups, self.workers = groups, workers
        self.ended: list[int] = []  # finalizers add to it, since they must not send
        self._lock = threading.RLock()
        self._is_broken, self._loss = False, ""
        self.sole_session: int | None = None  # until another one makes a request
        # Under torchrun, this is held within a call of the script.
        self.in_call = threading.Lock()
        self.ranks: dict[int, Any] = {}  # by session, on the ranks that follow
        if workers is not None:
            weakref.finalize(self, workers.stop)
            workers.watch(groups.abort)

    @property
    def is_whole(self) -> bool:
        return not (self._is_broken or (self.workers and self.workers.have_lost_one()))

    def call(self, session: int, requests: Mapping[int, Request], own: Any) -> dict[int, Any]:
        """Asks these ranks, all at once. `own` is rank 0's `Rank`."""
        others = sorted(requests.keys() - {0})
        with self._lock:
            ended = tuple(self.ended) if len(others) == self.groups.size - 1 else ()
            envelopes = {r: Envelope(session, requests[r], ended, self._paths()) for r in others}
            packets = {rank: serialization.pack(each) for rank, each in envelopes.items()}
            del self.ended[: len(ended)]
            if session != self.sole_session:
                self.sole_session = None
            with self.ending_on_failure():
                self._post(packets)
                replies = {0: requests[0].answer(own)} if 0 in requests else {}
                packets = {rank: self.groups.everyone.collect(rank) for rank in others}
        return replies | {rank: serialization.unpack(each) for rank, each in packets.items()}

    def _paths(self) -> tuple[str, list[str]] | None:
        with contextlib.suppress(FileNotFoundError):  # the folder has been removed
            return (os.getcwd(), sys.path) if self.workers else None
        return None

    def let_return(self, end: Return) -> None:
        self._post(dict.fromkeys(range(1, self.groups.size), serialization.pack(end)))

    def _post(self, packets: Mapping[int, serialization.Packet]) -> None:
        group = self.groups.everyone
        wait(*[each for rank, packet in packets.items() for each in group.post(packet, rank)])

    @contextlib.contextmanager
    def ending_on_failure(self) -> Iterator[None]:
        """Ends the pool at any error, after which the ranks may disagree on what comes next."""
        try:
            if not self.is_whole:
                raise WorkerLost("the group has ended")
            yield
        except WorkerLost as error:
            self._loss = self._loss or _explained(error, self.workers)
            self._is_broken = True
            raise WorkerLost(self._loss) from None
        except BaseException:
            self._is_broken = True
            if self.workers is not None:
                self.workers.stop()
            raise


def _explained(error: WorkerLost, workers: _Workers | None) -> str:
    if workers is None:
        return (
            "Another rank has ended or is stuck. Under torchrun every rank must make the same "
            f"calls of fit, evaluate and predict. ({error})"
        )
    deadline = time.monotonic() + 3  # its sockets close a moment before it is gone
    while not workers.have_lost_one() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    workers.stop()
    return workers.ending or f"A worker cannot be reached: {error}."


_running: weakref.WeakValueDictionary[Any, WorkerPool] = weakref.WeakValueDictionary()
_starting = threading.Lock()


def started(size: int, device: torch.device) -> WorkerPool:
    """Returns workers on this machine. They end once nothing refers to the pool."""
    key = (os.getpid(), size, device)
    with _starting:
        if (pool := _running.get(key)) is None or not pool.is_whole:
            pool = _running[key] = _start(size, device)
    return pool


def _start(size: int, device: torch.device) -> WorkerPool:
    workers = _Workers(size, device)
    try:
        workers.start()
        return WorkerPool(ProcessGroups(workers.store, 0, size, device, is_local=True), workers)
    except WorkerLost as error:
        raise WorkerLost(_explained(error, workers)) from None
    except BaseException:
        _meeting_file.cache_clear()
        workers.stop()
        raise


@functools.cache
def joined(launch: Launch, device: torch.device) -> WorkerPool:
    """Returns the ranks that torchrun started. Each of them must call this."""
    with launch.meeting(device.type) as store:
        return WorkerPool(ProcessGroups(store, launch.rank, launch.size, device))
