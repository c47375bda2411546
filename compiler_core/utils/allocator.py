"""The host's memory: freed buffers are kept for the next step, and batches pinned for a GPU.

By default glibc hands large buffers back to the system at the end of each step, and the next one
pays a page fault for every 4 KiB of them: up to a third of a small convolutional network's time.
"""

import contextlib
import ctypes
import functools
import gc
import os
import platform
import threading
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # from malloc.h
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
# Holes in the heap would count against a memory limit, so tensors stay out of it.
_RETURNING = {_MMAP_MAX: 2**16, _MMAP_THRESHOLD: 2**18, _TRIM_THRESHOLD: 2**24}
_USUAL = {_MMAP_MAX: 2**16, _MMAP_THRESHOLD: 2**25, _TRIM_THRESHOLD: 2**26}  # where glibc ends up
_LINGERING = _USUAL | {_TRIM_THRESHOLD: -1}  # the heap stays, but no large buffer makes it grow
_LEAST_APART = 2**20  # bytes of an upload that repay a change of streams
_LONG_CALL, _LINGER = 0.005, 1.0  # seconds
_RARELY = 200_000  # new objects between two collections of garbage

_calls: list[bool] = []  # whether each that is running, in any thread, has a limit
_lock = threading.RLock()


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    is_tuned = any("MALLOC_" in name or name == "GLIBC_TUNABLES" for name in os.environ)
    return None if is_tuned or platform.libc_ver()[0] != "glibc" else ctypes.CDLL(None)


def is_tunable() -> bool:
    return _glibc() is not None


def _apply(settings: dict[int, int]) -> None:
    for setting in settings.items():
        (glibc := _glibc()) and glibc.mallopt(*setting)


def tune(is_limited: bool) -> None:
    _apply(_RETURNING if is_limited else _KEEPING)


def _change_calls(change: Callable[[bool], None], is_limited: bool) -> None:
    with _lock:
        before = max(_calls, default=None)
        change(is_limited)
        if not _calls:
            _apply(_LINGERING if _lingering.timer else _USUAL)
        elif max(_calls) != before:
            tune(max(_calls))


class _Lingering:
    """Keeps the heap after a call, until none has followed for a while."""

    def __init__(self) -> None:
        self.timer: threading.Timer | None = None
        self._is_renewed = False

    def renew(self) -> None:
        with _lock:
            self._is_renewed = self.timer is not None
            self.timer = self.timer or self._started_timer()

    def _started_timer(self) -> threading.Timer | None:
        timer = threading.Timer(_LINGER, self._ring)
        timer.daemon = True
        try:
            timer.start()
        except RuntimeError:  # no thread starts while Python exits
            return None
        return timer

    def _ring(self) -> None:
        with _lock:
            self.timer, self._is_renewed = (
                self._started_timer() if self._is_renewed else None,
                False,
            )
            if not (self.timer or _calls) and (glibc := _glibc()):
                _apply(_USUAL)
                glibc.malloc_trim(0)

    def end_in_child(self) -> None:
        """A forked process has no other thread, to end it or to let go of the lock."""
        global _lock
        _lock = threading.RLock()
        if self.timer and not _calls:
            _apply(_USUAL)
        self.timer = None


_lingering = _Lingering()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_lingering.end_in_child)


@contextlib.contextmanager
def keeping_memory(is_limited: bool = False, lingers: bool = False) -> Iterator[None]:
    """The allocator is the whole process's, so one call's limit holds for all while it runs.

    With `lingers`, the memory of a long call is kept a little longer, for the next one of a loop.
    """
    began = time.perf_counter()
    _change_calls(_calls.append, is_limited)
    try:
        yield
        if lingers and not is_limited and time.perf_counter() - began > _LONG_CALL and _glibc():
            _lingering.renew()
    finally:
        _change_calls(_calls.remove, is_limited)


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """Spans work that makes many objects. A full collection would walk all that was imported."""
    before = gc.get_threshold()
    if not 0 < before[0] < _RARELY:  # so only the call that raised it brings it back
        yield
        return
    try:
        gc.set_threshold(_RARELY)
        yield
    finally:
        gc.set_threshold(*before)


def pinned(tensor: Tensor) -> Tensor:
    """Only a copy from pinned memory lets the host go on meanwhile."""
    can_pin = tensor.is_cpu and tensor.layout is torch.strided and tensor.is_contiguous()
    return tensor.pin_memory() if can_pin and torch.cuda.is_initialized() else tensor


def _is_plain_on_host(tensor: Tensor) -> bool:
    is_special = tensor.requires_grad or tensor.is_nested or tensor.is_quantized
    is_dense = type(tensor) is Tensor and tensor.layout is torch.strided
    return tensor.is_cpu and is_dense and not is_special


def kept_for_gpu(tensor: Tensor) -> Tensor:
    """Returns a copy that its source cannot overwrite, in pinned memory if it is on the host."""
    if not _is_plain_on_host(tensor):
        return tensor.clone()
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)


def uploaded(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type != "cuda":
        is_too_wide = device.type == "mps" and tensor.dtype is torch.float64
        return tensor.to(device, torch.float32 if is_too_wide else None)
    if not (_is_plain_on_host(tensor) and tensor.nbytes >= _LEAST_APART):
        return pinned(tensor).to(device, non_blocking=True)
    # On the stream of the passes, the copy would start only when the earlier ones have ended.
    side, current = _upload_stream(device), torch.cuda.current_stream(device)
    with on_stream(side):
        result = pinned(tensor).to(device, non_blocking=True)
    current.wait_stream(side)
    result.record_stream(current)
    return result


@contextlib.contextmanager
def on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """Alone, `torch.cuda.stream` would also take memory on the current GPU, which may be idle."""
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


@functools.cache
def _upload_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)
