"""What speeds up an eager pass on the CPU: our kernels, channels last, and no work on padding."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ipukeras.compiler_core.introspection.forwards import forwards_replaced
from ipukeras.compiler_core.introspection.probe import Rollback
from ipukeras.compiler_core.kernels import activations, channels_last, eager
from ipukeras.compiler_core.kernels.selection import Kernels
from ipukeras.compiler_core.micro_batch import MicroBatchResult, StepContext, micro_step
from ipukeras.compiler_core.objective import Numbers, Objective, Result, plain
from ipukeras.compiler_core.padding.attempt import Unpadded
from ipukeras.compiler_core.utils import torch_private, trees

_LEAST_WEIGHTS = 2**19  # with fewer, a call of Python for each product costs what it saves


class Shortcuts:
    def __init__(self, context: StepContext, kernels: Kernels) -> None:
        self._context, self._kernels, module = context, kernels, context.tensors.module
        self._entries, self._fused = channels_last.entries(module), activations.fused(module)
        is_large = sum(weight.numel() for weight in context.tensors.parameters) >= _LEAST_WEIGHTS
        self._is_on_cpu = context.plan.device.type == "cpu"
        self._apply = (
            self._is_on_cpu
            and (is_large or bool(self._entries))
            and not any(map(torch_private.is_compiled, module.modules()))
        )
        # A recomputed block keeps its inputs, and knows nothing of packed ones.
        self._unpadded = None if context.recomputed else Unpadded(context.tensors, kernels)

    @property
    def padding_left_out(self) -> float:
        """As a share of the newest pass's positions."""
        return self._unpadded.saved if self._unpadded else 0.0

    def micro_step(
        self, kind: str, objective: Objective, batch: Any, counts: Numbers | None, *rest: Any
    ) -> MicroBatchResult:
        """`counts` are the denominators, and `rest` as for the plain `micro_step`."""
        if counts is None and objective.takes_shortcuts and self._is_on_cpu:
            counts = {name: plain(n) for name, n in objective.denominators(batch).items()}
        if not (self._apply and objective.takes_shortcuts):
            return micro_step(objective, self._context, batch, counts, *rest)

        def forward(batch: Any, counts: Numbers) -> Result:
            if self._unpadded is None:
                return objective(batch, counts)
            call = functools.partial(objective, denominators=counts)
            return self._unpadded.run(kind, call, batch, objective.watched())

        def run(batch: Any, entries: Sequence[nn.Module]) -> MicroBatchResult:
            arguments: Any = (batch, counts, *rest, forward)
            with (
                eager.using(self._kernels),
                channels_last.from_entries(entries),
                forwards_replaced(self._fused),
            ):
                return micro_step(objective, self._context, *arguments)

        choices, layout = self._kernels.choices, f"channels last in {kind}"
        if not self._entries or layout in choices:
            return run(batch, self._entries if choices.get(layout) else ())
        # Compiled functions and C++ extensions get tensors without our knowing, and may object.
        rollback = Rollback(self._context.tensors, objective.watched())
        with contextlib.suppress(Exception):
            result, choices[layout] = run(trees.map_tensors(Tensor.clone, batch), self._entries), 1
            return result
        rollback()
        result, choices[layout] = run(batch, ()), 0
        return result
