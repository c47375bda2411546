"""The private names that CUDA graphs need. torch's own `reduce-overhead` mode uses the same."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core.utils.allocator import on_stream

PoolId = Any
_core: Any = torch._C
_abandoned: list[torch.cuda.CUDAGraph] = []
_NAMES = (
    *("_cuda_beginAllocateCurrentThreadToPool", "_cuda_endAllocateToPool", "_cuda_releasePool"),
    *("_cuda_checkPoolLiveAllocations", "_cuda_clearCublasWorkspaces"),
    "_construct_storage_from_data_pointer",
)


def obstacle() -> str | None:
    """Returns why graphs cannot share their memory here, if they cannot."""
    if not all(hasattr(_core, name) for name in _NAMES):
        return f"replaying does not know torch {torch.__version__}"
    is_native = torch.cuda.get_allocator_backend() == "native"
    return None if is_native else "replaying needs torch's own allocator"


@contextlib.contextmanager
def allocating_in(pool: PoolId, device: torch.device) -> Iterator[None]:
    """The public `MemPool` ends the process in some releases if a graph outlives it."""
    _core._cuda_beginAllocateCurrentThreadToPool(device.index, pool)
    try:
        yield
    finally:
        _core._cuda_endAllocateToPool(device.index, pool)
        _core._cuda_releasePool(device.index, pool)


def is_unused(pool: PoolId, device: torch.device) -> bool:
    """Returns whether no tensor owns any of the pool's memory."""
    return _core._cuda_checkPoolLiveAllocations(device.index, pool, set())


@contextlib.contextmanager
def own_workspaces() -> Iterator[None]:
    """Has cuBLAS take new scratch memory, and give it back. It would else keep it for good."""
    _core._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        _core._cuda_clearCublasWorkspaces()


def unowned(tensor: Tensor) -> Tensor:
    """Returns a tensor on the same memory, which does not keep the allocator from reusing that."""
    storage = tensor.untyped_storage()
    same = _core._construct_storage_from_data_pointer(
        storage.data_ptr(), tensor.device, storage.nbytes()
    )
    return tensor.new_empty(0).set_(same, tensor.storage_offset(), tensor.shape, tensor.stride())


def empty_graph(pool: PoolId, stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    # A capture begins by writing to the generator's state, which an earlier replay may still read.
    stream.wait_stream(torch.cuda.current_stream(stream.device))
    with on_stream(stream), warnings.catch_warnings(action="ignore"):
        graph.capture_begin(pool, capture_error_mode="thread_local")
        graph.capture_end()
    return graph


def abandon(graph: torch.cuda.CUDAGraph, pool: PoolId, stream: torch.cuda.Stream) -> None:
    """Clears up after a capture that CUDA has refused. The pool must not be captured into again.

    torch 2.11 leaves its allocator and its generators in mid-capture.
    """
    try:
        _core._cuda_endAllocateToPool(stream.device.index, pool)
    except RuntimeError:  # torch has done that itself
        graph.reset()
    else:
        _core._cuda_releasePool(stream.device.index, pool)
        _abandoned.append(graph)  # the allocator of pinned memory still points to it
    empty_graph(torch.cuda.graph_pool_handle(), stream)  # whose end releases the generators
