"""One pass on one shape of batch, as a CUDA graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core.cuda.capture_checks import CaptureChecks, address_of
from ipukeras.compiler_core.cuda.comparison import Fingerprint, fingerprint
from ipukeras.compiler_core.cuda.outcome import Outcome
from ipukeras.compiler_core.cuda.pool import GraphPool
from ipukeras.compiler_core.introspection.tensors import ModuleTensors, filled
from ipukeras.compiler_core.utils import cuda_private, torch_private, trees
from ipukeras.compiler_core.utils.errors import CompileError

Function = Callable[[Any], Outcome]


class Graph:
    """Captures `function(arguments)`, which runs its Python but none of its kernels.

    `known` are all the other tensors that it may read. The graph is true to the function only while
    the guards hold, and while those tensors stay where they are.
    """

    def __init__(
        self,
        pool: GraphPool,
        function: Function,
        arguments: Any,
        known: Sequence[Tensor],
        module: ModuleTensors,
    ) -> None:
        self.addresses, self.replays = list(map(Tensor.data_ptr, known)), 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._capture(pool, function, arguments, known, module)
        if not pool.is_free():
            raise CompileError("it keeps a tensor, or returns one inside an object")
        pool.graphs.add(self)

    def _capture(
        self,
        pool: GraphPool,
        function: Function,
        arguments: Any,
        known: Sequence[Tensor],
        module: ModuleTensors,
    ) -> None:
        given, structure = trees.flatten(arguments)
        with pool.lending():
            inputs = [each.clone() for each in given]
        checks = CaptureChecks([*known, *inputs], pool.device)
        # A buffer that the pass assigns to must come back, should the capture fail.
        with filled(module.buffer_slots, module.buffers):
            with pool.capturing() as graph, checks.watching():
                outcome = function(trees.unflatten(iter(inputs), structure))
            slots = module.buffer_slots
            if any(slot.tensor is not module.buffers[slot.position] for slot in slots):
                raise CompileError("it changes the shape, type or ties of a buffer")
        outside = {0, *map(address_of, known)}

        def is_pooled(tensor: Tensor) -> bool:
            return tensor.is_cuda and address_of(tensor) not in outside

        vector, outputs, gradients = trees.map_tensors(
            lambda each: cuda_private.unowned(each) if is_pooled(each) else each,
            (outcome.vector, outcome.outputs, outcome.gradients),
        )
        self._outcome = Outcome(vector, outcome.layout, outputs, gradients)
        self._results = list(filter(is_pooled, self._outcome.tensors()))
        self._inputs = list(map(cuda_private.unowned, inputs))
        self._changed = [at for at, each in enumerate(inputs) if address_of(each) in checks.written]
        # Another library's kernel may write to a buffer without our seeing it.
        written = checks.written | set(map(address_of, module.buffers))
        self.written = [each for each in known if each.numel() and address_of(each) in written]
        self._graph = graph

    @property
    def is_released(self) -> bool:
        return self._graph is None

    def release(self) -> None:
        self._graph, self._inputs, self._results, self.written = None, [], [], []
        self._outcome = Outcome(None, self._outcome.layout, None, [])

    def _replay(self, given: Sequence[Tensor]) -> None:
        assert self._graph is not None
        torch_private.copy_each(self._inputs, given)
        self._graph.replay()

    def __call__(self, given: Sequence[Tensor]) -> Outcome:
        """`given` are the arguments' tensors. The outcome lasts until the pool's next pass."""
        self._replay(given)
        self.replays += 1
        for position in self._changed:
            given[position].copy_(self._inputs[position])
        torch.autograd.graph.increment_version(self.written)
        return self._outcome

    @torch.no_grad()
    def rehearse(self, given: Sequence[Tensor]) -> Fingerprint:
        """Replays, and takes back all that this changes."""
        before = torch_private.clone_each(self.written)
        try:
            for result in self._results:  # which may still hold an eager pass's values
                result.new_empty(0).set_(result.untyped_storage()).zero_()
            self._replay(given)
            return fingerprint(self._outcome, self.written)
        finally:
            torch_private.copy_each(self.written, before)
