"""One pass on one shape of batch, as a CUDA graph."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ipukeras.compiler_core.cuda.capture_checks import CaptureChecks, address_of
from ipukeras.compiler_core.cuda.outcome import Outcome
from ipukeras.compiler_core.cuda.pool import GraphPool
from ipukeras.compiler_core.introspection.reach import Reach
from ipukeras.compiler_core.introspection.snapshot import Snapshot
from ipukeras.compiler_core.introspection.tensors import filled
from ipukeras.compiler_core.objective import Objective
from ipukeras.compiler_core.step import Step
from ipukeras.compiler_core.utils import cuda_private, torch_private, trees
from ipukeras.compiler_core.utils.errors import CompileError

KEEPS_A_TENSOR = "it keeps a tensor that it has made, or assigns to a tensor's .data"


class Pass(NamedTuple):
    """`function(arguments)` makes a pass of `objective`. It also reads or changes `held`."""

    step: Step
    objective: Objective
    kind: str
    function: Callable[[Any], Outcome]
    arguments: Any
    seed: int | None
    held: tuple[Tensor, ...] = ()

    def drawing(self) -> contextlib.AbstractContextManager[None]:
        return self.step.drawing(self.objective, self.kind, self.seed)

    def inputs(self) -> list[Tensor]:
        return trees.flatten(self.arguments)[0]

    def bookmark(self, tensors: Sequence[Tensor]) -> Callable[[], None]:
        """Returns a function that takes back Python's state, and the `data` of `tensors`."""
        snapshot = Snapshot(Reach(self.objective), self.step.tensors.module)
        memories = [each.data for each in tensors]

        def rewind() -> None:
            for tensor, memory in zip(tensors, memories, strict=True):
                tensor.data = memory
            snapshot.restore()

        return rewind


class Graph:
    """Captures a pass, which runs its Python but none of its kernels.

    `known` are all the other tensors that it may read. The graph is true to the pass only while
    the guards hold, and while those tensors stay where they are.
    """

    def __init__(self, pool: GraphPool, given: Pass, known: Sequence[Tensor]) -> None:
        self.addresses, self.replays = list(map(Tensor.data_ptr, known)), 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._capture(pool, given, known)
        if not pool.is_free():
            raise CompileError(KEEPS_A_TENSOR)
        pool.graphs.add(self)

    def _capture(self, pool: GraphPool, captured: Pass, known: Sequence[Tensor]) -> None:
        module, held = captured.step.tensors, captured.held
        given, structure = trees.flatten(captured.arguments)
        with pool.lending():
            inputs = [each.clone() for each in given]
        checks = CaptureChecks([*known, *inputs], pool.device)
        # A buffer that the pass assigns to must come back, should the capture fail.
        with filled(module.buffer_slots, module.buffers):
            with pool.capturing() as graph, checks.watching():
                outcome = captured.function(trees.unflatten(iter(inputs), structure))
            slots = module.buffer_slots
            if any(slot.tensor is not module.buffers[slot.position] for slot in slots):
                raise CompileError("it changes the shape, type or ties of a buffer")
        outside = {0, *map(address_of, known)}

        def is_pooled(tensor: Tensor) -> bool:
            return tensor.is_cuda and address_of(tensor) not in outside

        self._outcome = outcome.mapped(lambda t: cuda_private.unowned(t) if is_pooled(t) else t)
        self._results = list(filter(is_pooled, self._outcome.tensors()))
        self._inputs = list(map(cuda_private.unowned, inputs))
        self._changed = [at for at, each in enumerate(inputs) if address_of(each) in checks.written]
        if checks.written & outside - {0, *map(address_of, [*module.buffers, *held])}:
            raise CompileError("it changes a tensor that is not a buffer of the module")
        self._buffers = [each for each in module.buffers if address_of(each) in checks.written]
        self._graph = graph

    @property
    def is_released(self) -> bool:
        return self._graph is None

    def release(self) -> None:
        self._graph, self._inputs, self._results, self._buffers = None, [], [], []
        self._outcome = Outcome(None, self._outcome.layout, None, [])

    def clear_results(self) -> None:
        """Their memory may still hold an eager pass's values, which would pass for a replay's."""
        for result in self._results:
            result.new_empty(0).set_(result.untyped_storage()).zero_()

    def __call__(self, given: Sequence[Tensor]) -> Outcome:
        """`given` are the arguments' tensors. The outcome lasts until the pool's next pass."""
        assert self._graph is not None
        torch_private.copy_each(self._inputs, given)
        self._graph.replay()
        self.replays += 1
        for position in self._changed:
            given[position].copy_(self._inputs[position])
        torch.autograd.graph.increment_version(self._buffers)
        return self._outcome
