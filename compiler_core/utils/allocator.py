"""The host's memory: freed buffers are kept for the next step, and batches pinned for a GPU.

By default glibc hands large buffers back to the system at the end of each step, and the next one
pays a page fault for every 4 KiB of them: up to a third of a small convolutional network's time.
"""

import contextlib
import ctypes
import functools
import os
import platform
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h
_LARGEST = 32 * 2**20  # where glibc's own threshold ends up; larger buffers would fragment the heap


_users = 0  # validation runs inside fit


@functools.cache
def _mallopt() -> Callable[[int, int], int] | None:
    is_tuned = any("MALLOC_" in name or name == "GLIBC_TUNABLES" for name in os.environ)
    return None if is_tuned or platform.libc_ver()[0] != "glibc" else ctypes.CDLL(None).mallopt


@contextlib.contextmanager
def keeping_memory() -> Iterator[None]:
    global _users
    if configure := _mallopt():
        configure(_MMAP_THRESHOLD, _LARGEST)
        configure(_TRIM_THRESHOLD, 2**30)
    _users += 1
    try:
        yield
    finally:
        _users -= 1
        if configure and not _users:
            configure(_TRIM_THRESHOLD, 2 * _LARGEST)


def pinned(tensor: Tensor) -> Tensor:
    """Only a copy from pinned memory lets the host go on meanwhile."""
    can_pin = tensor.is_cpu and tensor.layout is torch.strided and tensor.is_contiguous()
    return tensor.pin_memory() if can_pin else tensor
