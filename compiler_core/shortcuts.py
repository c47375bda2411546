"""What speeds up an eager pass on the CPU: our kernels, channels last, and no work on padding."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ipukeras.compiler_core.introspection.forwards import forwards_replaced
from ipukeras.compiler_core.introspection.libraries import faster_forward
from ipukeras.compiler_core.introspection.reach import Reach
from ipukeras.compiler_core.introspection.snapshot import Snapshot
from ipukeras.compiler_core.introspection.tensors import ModuleTensors
from ipukeras.compiler_core.kernels import channels_last, eager, heap, native, recurrent
from ipukeras.compiler_core.kernels.selection import Kernels
from ipukeras.compiler_core.micro_batch import MicroBatchResult, StepContext, micro_step
from ipukeras.compiler_core.objective import Numbers, Objective, Result
from ipukeras.compiler_core.padding.attempt import Unpadded
from ipukeras.compiler_core.plan import Plan
from ipukeras.compiler_core.utils import log, torch_private, trees
from ipukeras.compiler_core.utils.attributes import NO_CONTEXT

_LEAST_TO_REFILL = 2**24  # weights. A smaller module's holes do not repay a build


def _are_possible(context: StepContext) -> bool:
    layers = torch_private.layers_in(context.tensors.module)
    if context.plan.device.type != "cpu" or any(map(torch_private.is_compiled, layers)):
        return False
    return not torch_private.has_hooks_on_nodes(layers)


def least_rows_for_kernels(context: StepContext, kernels: Kernels) -> float:
    """A module that is too small for `Shortcuts` still gains by our products in a large batch."""
    return eager.least_rows(context.tensors.module, kernels) if _are_possible(context) else math.inf


def quick_pass(objective: Objective, plan: Plan, kernels: Kernels) -> None:
    """Does what `plain_pass` does with our kernels, for an objective that needs no batch."""
    context = StepContext(ModuleTensors(objective.module), plan, kernels)
    if Shortcuts.apply_to(context):
        Shortcuts(context, kernels).run(type(objective).__name__, objective, None, None, None, None)
    else:
        micro_step(objective, context, None, None)
    context.tensors.write_back_buffers()


class Shortcuts:
    """Make one only if `apply_to` says so."""

    def __init__(self, context: StepContext, kernels: Kernels) -> None:
        self._context, self._kernels, module = context, kernels, context.tensors.module
        self._entries = channels_last.entries(module)
        self._faster = {
            layer: forward for layer in module.modules() if (forward := faster_forward(layer))
        } | recurrent.forwards(module)
        self._too_small: dict[str, int] = {}  # the largest batch that has not changed its layout
        self._refills = sum(map(Tensor.numel, context.tensors.parameters)) >= _LEAST_TO_REFILL
        if self._refills and not self._entries and kernels.has("slow BLAS"):
            native.prepare("attention", "gemm", "products", "activations", *heap.sources())
        self.unpadded = Unpadded(context.tensors, kernels)

    @staticmethod
    def apply_to(context: StepContext) -> bool:
        module = context.tensors.module
        return _are_possible(context) and bool(
            eager.repay_their_calls(module) or channels_last.entries(module)
        )

    def run(
        self, kind: str, objective: Objective, batch: Any, denominators: Numbers | None, *rest: Any
    ) -> MicroBatchResult:
        """Runs a micro-batch. The arguments after `kind` are those of `micro_step`."""
        context = self._context

        def forward(batch: Any, denominators: Numbers) -> Result:
            call = functools.partial(context.call, denominators=denominators)
            return self.unpadded.run(kind, call, objective, batch)

        def run(batch: Any, entries: Sequence[nn.Module]) -> tuple[MicroBatchResult, bool]:
            arguments: Any = (batch, denominators, *rest, forward)
            with (
                eager.using(self._kernels),
                heap.refilling() if self._refills else NO_CONTEXT,
                channels_last.from_entries(entries) if entries else NO_CONTEXT as marked,
                forwards_replaced(self._faster) if self._faster else NO_CONTEXT,
            ):
                return micro_step(objective, context, *arguments), bool(
                    marked and marked.has_entered
                )

        choices, layout = self._kernels.choices, f"channels last in {kind}"
        if not self._entries or layout in choices:
            return run(batch, self._entries if choices.get(layout) else ())[0]
        size = sum(each.numel() for each in trees.flatten(batch)[0])
        if size <= self._too_small.get(kind, -1):
            return run(batch, self._entries)[0]
        # Compiled functions and C++ extensions get tensors without our knowing, and may object.
        snapshot = Snapshot(Reach(objective), objective.module)
        with log.tolerating("the pass does not run with channels last"):
            result, has_entered = run(trees.map_tensors(Tensor.clone, batch), self._entries)
            if has_entered:
                choices[layout] = 1
            else:
                self._too_small[kind] = size
            return result
        snapshot.restore()
        result, choices[layout] = run(batch, ())[0], 0
        return result
