"""The report of `Model.plan`."""

import dataclasses
from collections.abc import Mapping, Sequence

import torch

from ipukeras.compiler_core import BEFORE, HALF_TYPES, Estimator, Footprint, Plan, submodules
from ipukeras.inspection.facts import ModuleFacts
from ipukeras.planner.sizes import readable

_HEADINGS = ("Block", "Parameters", "Gradients", "Optimizer", "Activations", "FLOPs")


@dataclasses.dataclass(frozen=True)
class BlockRow:
    """`activation_bytes` are kept for one micro-batch; `flops` are its forward and backward."""

    name: str
    parameter_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    activation_bytes: int
    flops: int

    def cells(self, mark: str = "") -> list[str]:
        sizes = dataclasses.astuple(self)[1:-1]
        return [self.name + mark, *(readable(n) if n else "-" for n in sizes), _count(self.flops)]


@dataclasses.dataclass(frozen=True)
class Stage:
    blocks: tuple[BlockRow, ...]
    total: BlockRow
    peak_bytes: int


@dataclasses.dataclass(frozen=True, repr=False)
class PlanReport:
    """What training would need. `print` shows it as a table."""

    peak_bytes: int  # of tensors, on the fullest device
    compiled: bool
    precision: str | None
    micro_batch_size: int
    recompute: tuple[str, ...]
    replicas: int
    shard: str | None
    pipeline: tuple[str, ...]
    idle_share: float
    memory_limit: int | None
    stages: tuple[Stage, ...]
    reasons: Mapping[str, str]  # by option
    caveats: tuple[str, ...]
    facts: ModuleFacts  # that training will go by

    def _table(self) -> list[str]:
        rows: list[Sequence[str]] = [_HEADINGS, ()]
        for stage in self.stages:
            for block in stage.blocks:
                is_recomputed = any(submodules.within(block.name, name) for name in self.recompute)
                rows.append(block.cells(" *" if is_recomputed else ""))
            rows += [stage.total.cells(), ()]
        widths = [max(map(len, column)) for column in zip(*filter(None, rows), strict=True)]
        rule = "-" * (sum(widths) + 2 * (len(widths) - 1))
        return [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
            if row
            else rule
            for row in rows
        ]

    def __repr__(self) -> str:
        peak = f"Predicted peak: {readable(self.peak_bytes)} of tensors"
        if len(self.stages) > 1:
            each = ", ".join(readable(stage.peak_bytes) for stage in self.stages)
            peak += f" (by stage: {each}). Expected idle share: {self.idle_share:.0%}"
        if self.memory_limit is not None:
            peak += f". Limit: {readable(self.memory_limit)}"
        legend = "Activations and FLOPs are those of one micro-batch."
        legend += " * is recomputed." if self.recompute else ""
        options = [f"  {name}: {reason}" for name, reason in self.reasons.items()]
        facts = [f"  {line}" for line in self.facts.sentences() or ["nothing unusual"]]
        lines = [f"{peak}.", *options, "Found in the module:", *facts, *self.caveats]
        return "\n".join([*self._table(), legend, "", *lines])


def _count(number: int) -> str:
    for unit, letter in ((10**12, "T"), (10**9, "G"), (10**6, "M"), (10**3, "k")):
        if number >= unit:
            return f"{number / unit:.1f} {letter}"
    return str(number or "-")


def listed(names: Sequence[str], most: int = 4) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def _stage(footprint: Footprint, span: range, number: int) -> Stage:
    """A block that is called twice has one row, and a tied weight counts where it comes first."""
    segments, inventory = footprint.profile.segments, footprint.inventory
    calls: dict[str, list[int]] = {}
    for at in span:
        calls.setdefault(segments[at].name, []).append(at)
    rows, counted = [], set[int]()
    for name, places in calls.items():
        items = footprint.items(range(places[0], places[0] + 1)) - counted
        counted |= items
        kept, flops = (sum(getattr(segments[at], f) for at in places) for f in ("kept", "flops"))
        row = BlockRow("(other)" if name == BEFORE else name, *inventory.total(items), kept, flops)
        if name != BEFORE or items or kept or flops:
            rows.append(row)
    columns = list(zip(*map(dataclasses.astuple, rows), strict=True))[1:]
    title = f"Stage {number + 1}" if footprint.plan.stages > 1 else "Total"
    total = BlockRow(title, *map(sum, columns))
    return Stage(tuple(rows), total, footprint.stage_peak(span, number))


def _precision(estimator: Estimator, plan: Plan) -> str:
    details = [str(plan.precision)]
    dtype = plan.compute_dtype
    if dtype in HALF_TYPES and estimator.kernels.widens(dtype, plan.device):
        details.append("products in float32, which this processor does faster")
    if plan.weight_dtype in HALF_TYPES:
        details.append(
            f"{'nearest' if plan.stochastic_rounding is False else 'stochastic'} rounding"
        )
    if plan.loss_scaling == "auto":
        details += ["dynamic loss scaling"] if dtype is torch.float16 else []
    elif plan.loss_scaling is not None:
        details.append(f"loss scale {plan.loss_scaling:g}")
    return "; ".join(details)


def report_on(
    estimator: Estimator,
    footprint: Footprint,
    limit: int | None,
    chosen: Mapping[str, str],
    why_eager: str | None,
    facts: ModuleFacts,
) -> PlanReport:
    """`chosen` holds the reasons for the options that the planner set."""
    plan, rows = footprint.plan, estimator.rows
    size = footprint.micro_batch_size
    recomputed = submodules.select(estimator.module, plan.recompute)
    cuts = plan.pipeline if isinstance(plan.pipeline, tuple) else ()
    split = "the whole batch" if size == rows else f"{footprint.micro_batches} for each update"
    where = "where the work ahead repays it" if plan.jit_compile == "auto" else "as given"
    is_replayed = plan.device.type == "cuda" and plan.jit_compile == "auto"
    how = "CUDA graphs" if is_replayed and plan.replicas * plan.stages == 1 else "compiled"
    reasons = {
        "precision": _precision(estimator, plan),
        "recompute": f"{listed(recomputed)}, as given" if recomputed else "nothing",
        "micro_batch_size": f"{size} of {rows} rows, {split}",
        **({"replicas": f"{plan.replicas}, as given"} if plan.replicas > 1 else {}),
        **({"shard": f"{plan.shard}, as given"} if plan.shard else {}),
        **({"pipeline": f"{', '.join(cuts)}, as given"} if cuts else {}),
        "jit_compile": f"{how}, {where}" if why_eager is None else f"eager: {why_eager}",
        **chosen,
    }
    return PlanReport(
        peak_bytes=footprint.peak(),
        compiled=why_eager is None,
        precision=plan.precision,
        micro_batch_size=size,
        recompute=tuple(recomputed),
        replicas=plan.replicas,
        shard=plan.shard,
        pipeline=cuts,
        idle_share=footprint.idle_share(),
        memory_limit=limit,
        stages=tuple(_stage(footprint, span, n) for n, span in enumerate(footprint.spans())),
        reasons=reasons,
        caveats=tuple(estimator.caveats),
        facts=facts,
    )
