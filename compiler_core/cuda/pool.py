"""The memory that all the graphs of one module share, with each other and with its eager passes."""

import contextlib
import gc
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from ipukeras.compiler_core.utils import cuda_private
from ipukeras.compiler_core.utils.allocator import on_stream


def has_room_for_pool(device: torch.device) -> bool:
    """Returns whether as much is free as the eager passes have left in the allocator's cache."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    if not (has_room := cached <= torch.cuda.mem_get_info(device)[0]):
        torch.cuda.empty_cache()  # earlier work may have left it, which the next look will show
    return has_room


class GraphPool:
    """No tensor owns any of it between passes, so it is only as large as the largest pass.

    What a pass leaves there is valid until the next pass. Once closed, a pool stays so.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.is_open = device, True
        self.graphs: weakref.WeakSet[Any] = weakref.WeakSet()
        # The allocator gives freed memory only to the stream that had it, so there is just one.
        self._id, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        self._may_be_used = False
        torch.cuda.empty_cache()  # of what the eager passes have needed so far
        self._keeper: Any = cuda_private.empty_graph(self._id, self._stream)

    def close(self) -> None:
        """Drops the graphs, and gives their memory back."""
        if self.is_open:
            # The allocator does not know that replays use this memory on another stream.
            torch.cuda.current_stream(self.device).synchronize()
            for graph in list(self.graphs):
                graph.release()
            self.is_open, self._keeper = False, None
            torch.cuda.empty_cache()

    @property
    def nbytes(self) -> int:
        segments = torch.cuda.memory_snapshot()
        return sum(s["total_size"] for s in segments if tuple(s["segment_pool_id"]) == self._id)

    def is_free(self) -> bool:
        """Returns whether a replay would overwrite nothing that some object has kept."""
        if self._may_be_used and not cuda_private.is_unused(self._id, self.device):
            gc.collect()
            if not cuda_private.is_unused(self._id, self.device):
                return False
        self._may_be_used = False
        return True

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        self._may_be_used, outer = True, torch.cuda.current_stream(self.device)
        self._stream.wait_stream(outer)
        try:
            with on_stream(self._stream), cuda_private.own_workspaces():
                yield
        finally:
            outer.wait_stream(self._stream)

    @contextlib.contextmanager
    def lending(self) -> Iterator[None]:
        """Within, eager work takes its memory from here. Beside it, it would need as much again."""
        with self._on_own_stream(), cuda_private.allocating_in(self._id, self.device):
            yield

    @contextlib.contextmanager
    def capturing(self) -> Iterator[torch.cuda.CUDAGraph]:
        """Unlike `torch.cuda.graph`, this neither waits for the GPU nor empties the caches."""
        graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
        with self._on_own_stream(), contextlib.ExitStack() as stack:
            if collects:  # to destroy an old graph would spoil the capture
                stack.callback(gc.enable)
                gc.disable()
            graph.capture_begin(self._id, capture_error_mode="thread_local")
            stack.callback(self._end_capture, graph)
            yield graph

    def _end_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            cuda_private.abandon(graph, self._id, self._stream)
            self.close()
            raise
