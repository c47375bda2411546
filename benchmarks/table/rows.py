"""The rows of the table, in groups that share a model and its data."""

import dataclasses
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from benchmarks.table import commands, flops, loops, models, poptorch_script, readme, serving
from benchmarks.table.data import Workload
from benchmarks.table.loops import Contender, Result
from benchmarks.table.turns import Turns

ASKED_OF_MODELS = 2.0
ASKED_OF_SCRIPTS = 1.2
Flops = dict[str, float]


@dataclasses.dataclass(frozen=True)
class Row:
    """The first contender sets the length of the runs. The ratio is `baseline`'s time over ours."""

    method: str
    contenders: dict[str, Contender]
    asked: float
    baseline: str = "plain"


@dataclasses.dataclass(frozen=True)
class Group:
    """`build` makes what the contenders get, and `survey` gives a turn's FLOPs for each method.

    Both run once, in an empty folder, where they may leave files for the contenders.
    """

    kind: str
    size: str
    build: Callable[[], Any]
    rows: list[Row]
    survey: Callable[[Any], Flops] = lambda _: {}


def _survey(work: Workload) -> Flops:
    """Counts one batch. Where lengths vary, the count is scaled to the mean of a hundred."""
    batch, scale = next(iter(work.loader(0, 1))), 1.0
    if "input_ids" in (batch if isinstance(batch, dict) else ()):
        sizes = [sum(part.numel() for part in each.values()) for each in work.loader(0, 100)]
        scale = statistics.fmean(sizes) / sizes[0]
    forward, both = flops.count(lambda: loops.loss_of(work, batch))
    is_training = {
        name: plain is loops.plain_training for name, (plain, _) in loops.METHODS.items()
    }
    return {name: scale * (both if trains else forward) for name, trains in is_training.items()}


def _models(against: Sequence[str]) -> Iterator[Group]:
    rows = []
    for method, (plain, ours) in loops.METHODS.items():
        others = {name: loops.OTHER_TRAINERS[name] for name in against if method == "fit"}
        rows.append(Row(method, {"plain": plain, "ours": ours, **others}, ASKED_OF_MODELS))
    for kind, builders in models.KINDS.items():
        for size, build in zip(models.SIZES, builders, strict=True):
            yield Group(kind, size, build, rows, _survey)


def _readme() -> Group:
    methods = readme.METHODS.items()
    rows = [
        Row(name, {"plain": plain, "ours": ours}, asked)
        for name, (plain, ours, _, asked) in methods
    ]
    return Group(
        "readme", "small", readme.example, rows, lambda _: {name: each[2] for name, each in methods}
    )


def _served() -> Iterator[Group]:
    def survey(work: Workload) -> Flops:
        serving.export(work)
        return _survey(work)

    row = Row(
        "predict", {"onnxruntime": serving.predict, "ours": loops.predict}, 1.0, "onnxruntime"
    )
    for name, build in models.SERVED.items():
        yield Group(f"onnx-{name}", "large", build, [row], survey)


def _converged() -> Group:
    def run(contender: Contender, which: int, pair: Sequence[Workload], turns: Turns) -> Result:
        return {"training loss": contender(pair[which], turns)["training loss"]}

    # The two runs learn different things, so the converged one has no loss to be compared with.
    contenders: dict[str, Contender] = {
        "plain": partial(run, loops.plain_training, 1),
        "ours": lambda pair, turns: {"converged": loops.fit(pair[0], turns)["training loss"]},
        "fresh": partial(run, loops.fit, 1),
    }
    row = Row("fit", contenders, 1.0, "fresh")
    return Group("converged", "small", models.converged, [row], lambda pair: _survey(pair[1]))


def _commands(seconds: float) -> Iterator[Group]:
    for each in commands.APPLICATIONS:
        rows = []
        for action in commands.ACTIONS:
            pair = {"plain": partial(each.plain, action), "ours": partial(each.ours, action)}
            rows.append(Row(action, dict(pair), ASKED_OF_SCRIPTS))
        yield Group(
            f"{each.name}-command", "large", partial(each.prepare, seconds), rows, each.survey
        )


def _poptorch() -> Group:
    methods = poptorch_script.METHODS.items()
    rows = [
        Row(name, {"plain": plain, "ours": ours}, ASKED_OF_SCRIPTS)
        for name, (plain, ours) in methods
    ]
    return Group("poptorch", "small", poptorch_script.script, rows, poptorch_script.survey)


def groups(seconds: float, against: Sequence[str] = ()) -> list[Group]:
    return [
        *_models(against),
        _readme(),
        *_commands(seconds),
        _poptorch(),
        *_served(),
        _converged(),
    ]
