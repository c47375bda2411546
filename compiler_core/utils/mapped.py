"""Tensors whose memory is a temporary file, so that a process need not hold them.

The caller of a sharded run sees whole weights and optimizer state in this form. Whatever reads or
writes them, from callbacks to `torch.save`, takes them for ordinary tensors.
"""

import contextlib
import ctypes
import math
import mmap
import os
import tempfile
import threading
import time
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, UntypedStorage

LEAST_BYTES = 2**16  # a smaller one is not worth a file
_MOST_RESIDENT, _SECONDS = 2**26, 0.02
_storages: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
_lock = threading.Lock()


def nameless_file() -> int:
    """Returns the descriptor of a file that ends with its last user, in memory if possible."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("ipukeras")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _shared_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[2]) * mmap.PAGESIZE


def _give_back_pages() -> None:
    """The system would take them when it needs to, but Slurm counts them against the job."""
    advise, before = ctypes.PyDLL(None).madvise, _shared_bytes()
    advise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    while _storages:
        time.sleep(_SECONDS)
        before = min(before, now := _shared_bytes())
        if now > before + _MOST_RESIDENT:
            with _lock:  # their values stay in the file
                [advise(s.data_ptr(), s.nbytes(), mmap.MADV_DONTNEED) for s in _storages]
            before = _shared_bytes()


def _storage(size: int) -> UntypedStorage:
    """In memory where the disk has no room, and on systems other than Linux."""
    if size >= LEAST_BYTES and hasattr(os, "posix_fallocate"):
        with contextlib.suppress(OSError), tempfile.NamedTemporaryFile(prefix="ipukeras-") as file:
            os.posix_fallocate(file.fileno(), 0, size)  # or a full disk would be a bus error
            storage: Any = UntypedStorage.from_file(file.name, True, size)
            with _lock:
                _storages.add(storage)
                if all(thread.name != __name__ for thread in threading.enumerate()):
                    threading.Thread(target=_give_back_pages, name=__name__, daemon=True).start()
            return storage
    return UntypedStorage(size, device="cpu")


def copied(storage: UntypedStorage, location: str = "cpu") -> UntypedStorage:
    """It serves as `torch.load`'s `map_location`."""
    return _storage(storage.nbytes()).copy_(storage)


def empty(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    storage = _storage(shape.numel() * dtype.itemsize)
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage).view(shape)


def copy(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return empty(tensor.shape, dtype or tensor.dtype).copy_(tensor.detach())


def joined(tensors: Sequence[Tensor]) -> Tensor:
    """Returns the values of tensors of one type, end to end. `views` takes them apart."""
    flat = empty(torch.Size([sum(map(Tensor.numel, tensors))]), tensors[0].dtype)
    return torch.cat([tensor.detach().cpu().flatten() for tensor in tensors], out=flat)


def views(flat: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    parts = flat.split(list(map(math.prod, shapes)))
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def is_mapped(value: Any) -> bool:
    if not (_storages and type(value) in (Tensor, torch.nn.Parameter)):
        return False
    return value.layout is torch.strided and value.untyped_storage() in _storages


def recall(tensor: Tensor) -> None:
    """Moves it into memory, as the same object."""
    if is_mapped(tensor):
        tensor.data = tensor.data.clone()
