"""`memory_limit` and balanced pipelines: the options that are left to us."""

import dataclasses
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ipukeras.compiler_core import (
    Estimator,
    Kernels,
    Objective,
    Plan,
    Search,
    balance,
    batch_norms,
    say,
    submodules,
    trees,
)
from ipukeras.data import Batch
from ipukeras.planner.report import listed
from ipukeras.planner.sizes import parse_memory_limit, readable

Demand = list[int]  # numbers that a step's memory grows with
_MOST_DEMANDS = 64
_CHOICES = ("pipeline", "recompute", "micro_batch_size", "avoids_single_rows", "jit_compile")
_COMPILED_RISK = "compiled kernels can need more memory than is left"


class Decision(NamedTuple):
    plan: Plan
    options: dict[str, Any]  # that differ from the requested plan
    reasons: dict[str, str]


def _demand(optimizer: torch.optim.Optimizer, batch: Batch) -> Demand:
    groups = optimizer.param_groups
    sizes = [int(weight.requires_grad) for group in groups for weight in group["params"]]
    for leaf in trees.leaves(batch):
        if isinstance(leaf, Tensor):
            sizes.extend(leaf.shape)
        elif isinstance(leaf, trees.Rows):
            sizes.extend((len(leaf), max((t.numel() for t in trees.flatten(leaf)[0]), default=0)))
    return sizes


def _covers(large: Demand, small: Demand) -> bool:
    return len(large) == len(small) and all(map(int.__ge__, large, small))


class Planner:
    """Chooses a run's plan. Once made, a choice changes only for a batch that does not fit it."""

    def __init__(
        self,
        objective: Objective,
        optimizer: torch.optim.Optimizer,
        kernels: Kernels,
        requested: Plan,
        memory_limit: Any,
    ) -> None:
        self.objective = objective  # of the next update
        self._optimizer, self._kernels, self.requested = optimizer, kernels, requested
        self._given_limit, self.limit = memory_limit, parse_memory_limit(memory_limit)
        self._options: dict[str, Any] = {}
        self._reasons: dict[str, str] = {}
        self._demands: list[Demand] = []  # that are known to fit

    def current(self) -> Plan:
        requested = self.requested
        return dataclasses.replace(requested, **self._options) if self._options else requested

    def estimator(self, plan: Plan, batch: Batch) -> Estimator:
        return Estimator(self.objective, plan, batch, self._kernels, self._optimizer)

    def _who_notices(self, size: int) -> str:
        norms = batch_norms(self.objective.module)
        note = f"; batch norm ({listed(norms, 2)}) will take its statistics over {size} rows"
        return note if norms else ""

    def _demand(self, batch: Batch) -> Demand:
        """No objective's demand covers another's."""
        key = zlib.crc32(self.objective.name.encode())
        return ([key, -key] if key else []) + _demand(self._optimizer, batch)

    def is_outgrown(self, batch: Batch) -> bool:
        """Whether this update may need more memory than any that was planned for."""
        if self.limit is None:
            return False
        demand = self._demand(batch)
        return not any(_covers(known, demand) for known in self._demands)

    def plan_for(self, batch: Batch) -> Plan:
        """The plan to run. It depends on no clock, and `state_dict` carries it over a restart."""
        plan = self.current()
        if not (isinstance(plan.pipeline, int) or self.is_outgrown(batch)):
            return plan
        estimator = self.estimator(plan, batch)
        decision = self.decide(estimator)
        if plan.jit_compile is True and self._is_tight(estimator, decision.plan):
            say(f"jit_compile=True may exceed memory_limit: {_COMPILED_RISK}")
        for name, reason in decision.reasons.items():
            if decision.options[name] != self._options.get(name):
                say(reason)
        if decision.plan != plan:
            self._demands = []
        self._options, self._reasons = decision.options, decision.reasons
        demand = self._demand(batch)
        others = [known for known in self._demands if not _covers(demand, known)]
        self._demands = [demand, *others[:_MOST_DEMANDS]]
        return decision.plan

    def decide(self, estimator: Estimator) -> Decision:
        """What `plan_for` would choose. Nothing is changed."""
        requested, plan = self.requested, self.current()
        reasons = dict(self._reasons)
        if is_unbalanced := isinstance(plan.pipeline, int):
            plan = dataclasses.replace(plan, pipeline=balance(estimator, plan))
        if self.limit is not None and estimator.footprint(plan).peak() > self.limit:
            start = dataclasses.replace(plan, recompute=requested.recompute)
            plan = self._fitted(estimator, start, is_unbalanced)
            reasons |= self._explained(estimator, plan)
        if self._is_tight(estimator, plan) and plan.jit_compile == "auto":
            plan = dataclasses.replace(plan, jit_compile=False)
            reasons["jit_compile"] = f"eager under memory_limit, as {_COMPILED_RISK}"
        if is_unbalanced:
            assert isinstance(plan.pipeline, tuple)
            reasons["pipeline"] = (
                f"{plan.stages} stages, balanced by cost and memory; those after the first begin "
                f"at {', '.join(plan.pipeline)}"
            )
        options = {
            name: getattr(plan, name)
            for name in _CHOICES
            if getattr(plan, name) != getattr(requested, name)
        }
        return Decision(plan, options, {n: reasons[n] for n in options if n in reasons})

    def _is_tight(self, estimator: Estimator, plan: Plan) -> bool:
        """Whether the step would not fit with its activations and gradients doubled.

        Faster kernels trade memory for time: compiled convolutions were seen to take half more.
        """
        if self.limit is None or plan.shard == "weights":  # which is never compiled
            return False
        footprint = estimator.footprint(plan)
        held = footprint.inventory.total(range(len(footprint.inventory.items)))
        return 2 * footprint.peak() - held.parameters - held.optimizer > self.limit

    def _fitted(self, estimator: Estimator, plan: Plan, may_move_cuts: bool) -> Plan:
        assert self.limit is not None
        is_open = [
            getattr(self.requested, name) is None for name in ("recompute", "micro_batch_size")
        ]
        searches = [Search(estimator, plan, *is_open)]
        found = searches[0].within(self.limit)
        if found is None and may_move_cuts:
            cuts = balance(estimator, searches[0].leanest(), by_memory_alone=True)
            searches.append(Search(estimator, dataclasses.replace(plan, pipeline=cuts), *is_open))
            found = searches[1].within(self.limit)
        if found is None:
            leanest = min((search.leanest() for search in searches), key=searches[0].peak)
            raise self._refusal(estimator, leanest)
        return found

    def _explained(self, estimator: Estimator, plan: Plan) -> dict[str, str]:
        assert self.limit is not None
        requested, rows = self.requested, estimator.rows
        unaided = dataclasses.replace(requested, pipeline=plan.pipeline)
        before, after = (readable(estimator.footprint(p).peak()) for p in (unaided, plan))
        start = f"to fit {before} into memory_limit={readable(self.limit)}"
        names = submodules.select(self.objective.module, plan.recompute)
        size = estimator.footprint(plan).micro_batch_size
        is_fixed = requested.recompute is not None
        why = "recompute is as given" if is_fixed else "recomputing is not enough"
        return {
            "recompute": f"{start}, recomputing {listed(names)}, for a peak of {after}",
            "micro_batch_size": (
                f"{start}, splitting {rows} rows into micro-batches of {size}, as {why}"
                f"{self._who_notices(size)}"
            ),
        }

    def _refusal(self, estimator: Estimator, leanest: Plan) -> ValueError:
        footprint, given = estimator.footprint(leanest), vars(self.requested)
        least = readable(footprint.peak(), rounds_up=True).replace(" ", "")
        held = footprint.inventory.total(range(len(footprint.inventory.items)))
        fixed = [name for name in ("recompute", "micro_batch_size") if given[name] is not None]
        ways = [f"leave {' and '.join(fixed)} to the planner"] if fixed else []
        ways += ["freeze layers, or choose an optimizer with less state"]
        return ValueError(
            f"memory_limit={self._given_limit!r} is too little for batches of {estimator.rows} "
            f"rows. The least that would fit is memory_limit='{least}', with micro-batches of "
            f"{footprint.micro_batch_size}. The weights, gradients and optimizer "
            f"state take {readable(sum(held))}. Raise the limit, {', '.join(ways)}."
        )

    def state_dict(self) -> dict[str, Any]:
        options = {n: list(v) if isinstance(v, tuple) else v for n, v in self._options.items()}
        return {"options": options, "reasons": dict(self._reasons), "demands": list(self._demands)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._options = {
            n: tuple(v) if isinstance(v, list) else v for n, v in state["options"].items()
        }
        self._reasons, self._demands = dict(state["reasons"]), list(state["demands"])
