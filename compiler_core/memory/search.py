"""Finds the cheapest recomputation, and then the largest micro-batch, that fit in a limit."""

import bisect
import dataclasses
import glob
from collections.abc import Sequence

from torch import nn

from ipukeras.compiler_core.introspection import submodules
from ipukeras.compiler_core.memory.estimator import Estimator
from ipukeras.compiler_core.memory.footprint import Footprint
from ipukeras.compiler_core.plan import Plan
from ipukeras.compiler_core.recompute import OverwrittenInput
from ipukeras.compiler_core.utils import torch_private

Group = tuple[str, ...]  # names that are recomputed together
_MOST_CORRECTIONS = 4


def batch_norms(module: nn.Module) -> list[str]:
    """The layers that take statistics over the rows of a micro-batch, in the present mode."""
    return [
        name
        for name, layer in module.named_modules()
        if torch_private.is_batch_norm(layer)
        and (layer.training or getattr(layer, "running_mean", 0) is None)
    ]


def _recomputing(plan: Plan, groups: Sequence[Group]) -> Plan:
    names = tuple(glob.escape(name) for group in groups for name in group)
    return dataclasses.replace(plan, recompute=names)


class _Mixtures:
    """Footprints for any choice of blocks, spliced from those with none and with all of them."""

    def __init__(self, plain: Footprint, thorough: Footprint, groups: Sequence[Group]) -> None:
        self._plain = plain
        before, after = plain.profile.segments, thorough.profile.segments
        self._pairs = list(zip(before, after, strict=True))
        self._places: dict[Group, list[int]] = {}
        for group in groups:
            inside = [any(submodules.within(s.name, name) for name in group) for s in before]
            self._places[group] = [at for at, is_inside in enumerate(inside) if is_inside]

    def cost(self, group: Group) -> float:
        return sum(self._pairs[at][0].forward_cost for at in self._places[group])

    def saving(self, group: Group) -> int:
        return sum(self._pairs[at][0].kept - self._pairs[at][1].kept for at in self._places[group])

    def peak(self, groups: Sequence[Group]) -> int:
        changed = {at for group in groups for at in self._places[group]}
        segments = tuple(pair[at in changed] for at, pair in enumerate(self._pairs))
        profile = dataclasses.replace(self._plain.profile, segments=segments)
        return dataclasses.replace(self._plain, profile=profile).peak()

    def cheapest(self, limit: int) -> list[Group]:
        """Takes blocks by bytes saved for their cost, then drops or swaps those it can spare."""
        ranked = sorted(self._places, key=lambda g: -self.saving(g) / (self.cost(g) or 1))
        count = next((n for n in range(len(ranked)) if self.peak(ranked[:n]) <= limit), len(ranked))
        chosen = ranked[:count]
        for group in sorted(chosen, key=self.cost)[::-1]:
            rest = [other for other in chosen if other != group]
            cheaper = [g for g in ranked if g not in chosen and self.cost(g) < self.cost(group)]
            swaps = [[], *([other] for other in sorted(cheaper, key=self.cost))]
            fitting = (rest + swap for swap in swaps if self.peak(rest + swap) <= limit)
            chosen = next(fitting, chosen)
        return [group for group in self._places if group in chosen]


class Search:
    """The plans that differ from `plan` in what the user left open."""

    def __init__(
        self, estimator: Estimator, plan: Plan, may_recompute: bool, may_split: bool
    ) -> None:
        self.estimator, self.plan = estimator, plan
        module = estimator.module
        names = submodules.repeated_blocks(module) if may_recompute else []
        self._groups = [tuple(group) for group in submodules.groups(module, names)]
        self._splits = [plan, *(self._smaller() if may_split else ())]

    def _smaller(self) -> list[Plan]:
        """Ever smaller micro-batches, each size the most even for its count."""
        plan, rows = self.plan, self.estimator.rows
        share, largest = -(-rows // plan.replicas), max(b - a for a, b in plan.micro_batches(rows))
        sizes = sorted({-(-share // count) for count in range(1, share + 1)}, reverse=True)
        sizes = [size for size in sizes if size < largest]
        if batch_norms(self.estimator.module):  # one row has no variance
            sizes = [size for size in sizes if size > 1]
            plan = dataclasses.replace(plan, avoids_single_rows=True)
        return [dataclasses.replace(plan, micro_batch_size=size) for size in sizes]

    def peak(self, plan: Plan) -> int:
        return self.estimator.footprint(plan).peak()

    def _thorough(self, plan: Plan) -> Plan:
        """`plan`, recomputing every block that can be."""
        while self._groups:
            try:
                self.estimator.footprint(candidate := _recomputing(plan, self._groups))
                return candidate
            except OverwrittenInput as error:
                if not any(error.name in group for group in self._groups):
                    raise
                self._groups = [group for group in self._groups if error.name not in group]
        return plan

    def leanest(self) -> Plan:
        """The plan with the lowest peak. Splitting can raise it, by a second set of gradients."""
        whole, smallest = self._splits[0], self._splits[-1]
        return min(whole, self._thorough(whole), smallest, self._thorough(smallest), key=self.peak)

    def _cheapest(self, plan: Plan, limit: int) -> Plan:
        """Some recomputation under `plan` is known to fit."""
        if self.peak(plan) <= limit:
            return plan
        thorough, footprint = self._thorough(plan), self.estimator.footprint
        plain, recomputed = footprint(plan), footprint(thorough)
        if len(plain.profile.segments) != len(recomputed.profile.segments):
            return thorough
        mixtures, target = _Mixtures(plain, recomputed, self._groups), limit
        for _ in range(_MOST_CORRECTIONS):
            groups = mixtures.cheapest(target)
            if self.peak(candidate := _recomputing(plan, groups)) <= limit:
                return candidate
            target = mixtures.peak(groups) - 1
        return thorough

    def within(self, limit: int) -> Plan | None:
        """The fastest plan that fits, if there is one."""

        def fits(plan: Plan) -> bool:
            return self.peak(self._thorough(plan)) <= limit

        if self.peak(self.plan) <= limit or fits(self.plan):
            return self._cheapest(self.plan, limit)
        smaller = self._splits[1:]
        first = bisect.bisect_left(smaller, True, key=fits)
        # A plain plan may fit where recomputing every block does not, if that saves nothing.
        while first > 0 and self.peak(smaller[first - 1]) <= limit:
            first -= 1
        return self._cheapest(smaller[first], limit) if first < len(smaller) else None
