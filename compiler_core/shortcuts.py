"""What speeds up an eager pass on the CPU: our kernels, channels last, and no work on padding."""

import contextlib
from typing import Any

from torch import Tensor

from ipukeras.compiler_core.introspection.probe import Rollback
from ipukeras.compiler_core.kernels import channels_last, eager
from ipukeras.compiler_core.kernels.selection import Kernels
from ipukeras.compiler_core.micro_batch import MicroBatchResult, StepContext, micro_step
from ipukeras.compiler_core.objective import Objective
from ipukeras.compiler_core.padding.attempt import Unpadded
from ipukeras.compiler_core.utils import torch_private, trees

_LEAST_WEIGHTS = 2**19  # with fewer, a call of Python for each product costs what it saves


class Shortcuts:
    def __init__(self, context: StepContext, kernels: Kernels) -> None:
        self._context, self._kernels, module = context, kernels, context.tensors.module
        self._entries = channels_last.entries(module)
        is_large = sum(weight.numel() for weight in context.tensors.parameters) >= _LEAST_WEIGHTS
        self._apply = (
            context.plan.device.type == "cpu"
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
        self, kind: str, objective: Objective, batch: Any, *rest: Any
    ) -> MicroBatchResult:
        if not (self._apply and objective.takes_shortcuts):
            return micro_step(objective, self._context, batch, *rest)
        choices, layout = self._kernels.choices, f"channels last in {kind}"
        if self._entries and layout not in choices:
            # Compiled functions and C++ extensions get tensors without our knowing, and may object.
            rollback = Rollback(self._context.tensors, objective.watched())
            with contextlib.suppress(Exception):
                result = self._taken(True, objective, trees.map_tensors(Tensor.clone, batch), *rest)
                choices[layout] = 1
                return result
            rollback()
        result = self._taken(choices.get(layout) == 1, objective, batch, *rest)
        if self._entries:
            choices.setdefault(layout, 0)
        return result

    def _taken(self, is_last: bool, objective: Objective, *arguments: Any) -> MicroBatchResult:
        with (
            eager.using(self._kernels),
            channels_last.from_entries(self._entries if is_last else ()),
        ):
            return micro_step(objective, self._context, *arguments, forward=self._unpadded)
