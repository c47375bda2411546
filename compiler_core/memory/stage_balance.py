"""Cuts a module into a given number of stages, by cost and by memory."""

import collections
import functools
import math
from collections.abc import Callable, Sequence

from ipukeras.compiler_core.introspection import submodules
from ipukeras.compiler_core.memory.estimator import Estimator
from ipukeras.compiler_core.memory.footprint import Footprint
from ipukeras.compiler_core.plan import Plan

# Costs are estimates, so among splits this close to the fastest, memory decides.
_COST_TOLERANCE = 1.03


def _cuts(footprint: Footprint) -> list[int]:
    """The segments that may begin a stage: called once, with weights there and before."""
    segments, owned = footprint.profile.segments, footprint.inventory.owned
    calls = collections.Counter(segment.name for segment in segments)
    weighted = [at for at, segment in enumerate(segments) if owned.get(segment.name)]
    return [at for at in weighted[1:] if calls[segments[at].name] == 1]


def _least_worst(
    edges: Sequence[int], stages: int, load: Callable[[range, int], float]
) -> tuple[float, list[int]]:
    """The split at some of `edges` whose heaviest stage is lightest, and that stage's load."""
    best: dict[int, tuple[float, list[int]]] = {edges[0]: (0.0, [])}
    for stage in range(stages):
        stops = edges[-1:] if stage == stages - 1 else edges[stage + 1 : -1]
        best = {
            stop: min(
                (max(worst, load(range(start, stop), stage)), [*starts, start])
                for start, (worst, starts) in best.items()
                if start < stop
            )
            for stop in stops
        }
    return best[edges[-1]]


def balance(estimator: Estimator, plan: Plan, by_memory_alone: bool = False) -> tuple[str, ...]:
    """The names of the modules that begin stages 2 to `plan.stages`."""
    footprint = estimator.footprint(plan)
    if len(_cuts(footprint)) < plan.stages - 1:
        parts = estimator.module.named_modules()
        estimator.follow([name for name, part in parts if submodules.is_layer(part)])
        footprint = estimator.footprint(plan)
    cuts, segments = _cuts(footprint), footprint.profile.segments
    if len(cuts) < plan.stages - 1:
        raise ValueError(
            f"pipeline={plan.stages} asks for {plan.stages} stages, but the module can be cut into "
            f"at most {len(cuts) + 1}: each begins at a layer with weights that is called once."
        )
    edges, cost = [0, *cuts, len(segments)], functools.cache(footprint.cost)
    most = math.inf
    if not by_memory_alone:
        most = _least_worst(edges, plan.stages, lambda span, _: cost(span))[0] * _COST_TOLERANCE

    def peak(span: range, stage: int) -> float:
        return footprint.stage_peak(span, stage) if cost(span) <= most else math.inf

    return tuple(segments[at].name for at in _least_worst(edges, plan.stages, peak)[1][1:])
