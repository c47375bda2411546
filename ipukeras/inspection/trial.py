"""Runs a function on a disposable copy of an objective, as a step would run it."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch import Tensor

from ipukeras.compiler_core import (
    HALF_TYPES,
    Numbers,
    Objective,
    Result,
    Runner,
    disposable,
    on_device,
    plain_pass,
    trees,
)

Tried = TypeVar("Tried", bound=Objective)
T = TypeVar("T")


class FunctionPass(Objective):
    """Makes a function of the batch into a pass, which keeps what the function returns."""

    def __init__(self, objective: Objective, function: Callable[[Any], Any]) -> None:
        super().__init__(objective.module)
        self._function = function
        self.returned: Any = None

    def __call__(self, batch: Any, denominators: Numbers) -> Result:
        self.returned = self._function(batch)
        return Result(None, {})


def on_copy(
    runner: Runner,
    objective: Tried,
    batch: Any,
    function: Callable[[Tried, Any], T],
    defers_logits: bool = False,
) -> T:
    """Returns `function(copy, batch)`, run without gradients, and in float32 if the weights are."""
    is_half = runner.plan.weight_dtype in HALF_TYPES
    precision = runner.plan.precision if is_half or not runner.plan.precision else "float32"
    plan = dataclasses.replace(runner.plan, recompute=None, precision=precision)
    batch = trees.map_tensors(Tensor.clone, on_device(batch, plan.device))
    with disposable(objective, runner.kernels) as copies:
        copy = copies.of(objective)
        call = FunctionPass(copy, lambda batch: function(copy, batch))
        call.defers_logits = defers_logits
        plain_pass(call, plan, copies.of(runner.kernels), batch)
    return call.returned


def graph_behind(tensors: Iterable[Tensor]) -> set[Any]:
    """Returns the nodes and the weights that a backward pass from `tensors` would reach."""
    pending, found = [tensor.grad_fn for tensor in tensors], set[Any]()
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found.update((node, getattr(node, "variable", node)))
            pending += [each for each, _ in node.next_functions]
    return found
