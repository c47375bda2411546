"""Sets up torch's threads for a training step, on Linux and x86-64, and puts them back after it.

They give zero for a denormal result. A converged run's gradients and moments are full of those, and
Intel's processors are far slower on them. `torch.set_flush_denormal` reaches only the thread that
calls it, so we have OpenMP run the C library's `fesetmode` on each thread of the caller's team.
"""

import contextlib
import ctypes
import os
import platform
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")
# On x86-64 a `femode_t` has 64 bits. The upper half is MXCSR, and these are its FTZ and DAZ.
_FLUSH, _IGNORE = 0x8000 << 32, 0x40 << 32


class _Library:
    """Raises `AttributeError` where the C library lacks the functions."""

    def __init__(self) -> None:
        loaded = ctypes.PyDLL(None)
        self.get_mode, self.set_mode = loaded.fegetmode, loaded.fesetmode
        # It concerns the caller alone, whereas `torch.set_num_threads` reaches later threads too.
        self.set_team_size = getattr(loaded, "omp_set_num_threads", None)
        # Once told a number of threads, MKL heeds OpenMP's no longer.
        self.set_mkl_size = lambda size: 0
        if torch.backends.mkl.is_available():
            self.set_mkl_size = ctypes.PyDLL("libtorch_cpu.so").MKL_Set_Num_Threads_Local
        self._parallel = getattr(loaded, "GOMP_parallel", None)
        # A forked process would wait for ever for the threads of its parent's team.
        os.register_at_fork(after_in_child=lambda: setattr(self, "_parallel", None))

    def set_everywhere(self, mode: Any) -> None:
        """OpenMP starts missing threads first. Those that it starts later inherit the mode."""
        if self._parallel is None or (threads := torch.get_num_threads()) == 1:
            self.set_mode(mode)
        else:
            self._parallel(self.set_mode, mode, threads, 0)

    def does_team_flush(self) -> bool:
        """Another thread than the caller multiplies the end of a tensor as long as this."""
        if self._parallel is None:
            return False
        ones = torch.ones(2**16, dtype=torch.int32, device="cpu")
        return not (ones.view(torch.float32) * 2).view(torch.int32)[-1]


def _load() -> _Library | None:
    if sys.platform == "linux" and platform.machine() == "x86_64":
        with contextlib.suppress(AttributeError, OSError):
            return _Library()
    return None


class _Modes(threading.local):
    def __init__(self) -> None:
        self.is_flushing = False
        self.all = [(ctypes.c_uint64 * 1)() for _ in range(3)]  # the caller's, its team's, and ours


_library, _modes = _load(), _Modes()


def _begin(library: _Library) -> None:
    own, of_team, flushing = _modes.all
    library.get_mode(own)
    of_team[0], flushing[0] = own[0], own[0] | _FLUSH
    if own[0] & _FLUSH and not library.does_team_flush():  # after `torch.set_flush_denormal`
        of_team[0] &= ~(_FLUSH | _IGNORE)
    _modes.is_flushing = True
    library.set_everywhere(flushing)


def _end(library: _Library) -> None:
    if _modes.is_flushing:
        own, of_team, _ = _modes.all
        library.set_everywhere(of_team)
        if own[0] != of_team[0]:
            library.set_mode(own)
        _modes.is_flushing = False


def flushed(work: Callable[..., Result], *arguments: Any) -> Result:
    """Calls `work` with denormals flushed."""
    if _library is None or _modes.is_flushing:
        return work(*arguments)
    try:
        _begin(_library)
        return work(*arguments)
    finally:
        _end(_library)


def unaided(work: Callable[..., Result], *arguments: Any) -> Result:
    """Calls `work` without the other threads, which some operators wake for a few numbers."""
    if not (_library and _library.set_team_size) or (size := torch.get_num_threads()) == 1:
        return work(*arguments)
    of_mkl = _library.set_mkl_size(1)
    try:
        _library.set_team_size(1)
        return work(*arguments)
    finally:
        _library.set_mkl_size(of_mkl)
        _library.set_team_size(size)


@contextlib.contextmanager
def keeping_denormals() -> Iterator[None]:
    """Within `flushed`, brings back the user's own modes for a while."""
    if _library is None or not _modes.is_flushing:
        yield
        return
    try:
        _end(_library)
        yield
    finally:
        _begin(_library)
