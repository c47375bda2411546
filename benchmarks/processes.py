"""A contender in a process of its own, so that it inherits no other's heap or threads."""

import contextlib
import multiprocessing
import os
import resource
import tempfile
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

Setup = Callable[..., Callable[[], Any]]

CACHES = ("IPUKERAS_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR")


def peak_mebibytes(process: int | str = "self") -> float:
    """The peak resident size. That of another process needs Linux."""
    # getrusage comes second, since its peak starts at that of the parent process.
    with contextlib.suppress(OSError) if process == "self" else contextlib.nullcontext():
        return int(Path(f"/proc/{process}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


@contextlib.contextmanager
def empty_caches() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update({name: f"{folder}/{name}" for name in CACHES})
        yield


def _serve(pipe: Connection, setup: Setup, *arguments: Any) -> None:
    run = setup(*arguments)
    pipe.send(None)
    while pipe.recv():
        pipe.send((run(), peak_mebibytes()))


class Worker:
    """Calls `setup(*arguments)` at once, and at each `run` the function that this returned."""

    def __init__(self, setup: Setup, *arguments: Any, start_method: str = "spawn") -> None:
        context: Any = multiprocessing.get_context(start_method)
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, setup, *arguments))
        self._process.start()
        theirs.close()
        self._pipe.recv()

    def start(self) -> None:
        self._pipe.send(True)

    def finish(self) -> None:
        self.result, self.peak = self._pipe.recv()

    def finish_or_kill(self, seconds: float) -> bool:
        """Returns whether the run has ended in time."""
        if self._pipe.poll(max(seconds, 0)):
            self.finish()
            return True
        self._process.kill()
        return False

    def run(self) -> None:
        self.start()
        self.finish()

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError):  # it has ended already
            self._pipe.send(False)
        self._process.join()
