"""Passes over a few rows, whole and in two parts, that show how a loss depends on its rows.

They run a copy of the module. Each row meets the same random numbers in all of them, and batch
norm, which may couple rows, is taken out.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ipukeras.compiler_core import HALF_TYPES, Runner, log, rng, torch_private, trees
from ipukeras.data import Batch
from ipukeras.inspection.trial import on_copy
from ipukeras.scoring.objectives import Scoring
from ipukeras.splitting.seam import Call, Seam, intercepted, joined

aten = torch.ops.aten
_SAMPLED = 512  # numbers of each gradient


class _Draws(torch_private.TorchDispatchMode):
    """Turns dropout off, and gives a part its rows of whatever else the whole has drawn."""

    def __init__(
        self, whole: list[tuple[Any, Tensor]], span: range, rows: int, folds: bool
    ) -> None:
        super().__init__()
        self._whole, self._span, self._rows, self._folds = whole, span, rows, folds
        self._earlier = iter(list(whole))
        self.samplings = 0  # permutations so far
        self.has_met_views = False  # a tensor with several entries for each row

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten.bernoulli_.float:
            return args[0].fill_(args[1] if len(args) > 1 else 0.5)
        if op is aten.native_dropout.default:
            return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
        result = op(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded not in op.tags or not isinstance(result, Tensor):
            return result
        self.samplings += op.overloadpacket is aten.randperm
        request = op, [each for each in args if isinstance(each, int | float)]
        if len(self._span) == self._rows:
            self._whole.append((request, result.clone()))
            return result
        theirs, drawn = next(self._earlier, (None, result))
        own = self._rows_of(drawn, result.shape) if theirs == request else result
        return result.copy_(own) if own.shape == result.shape else result

    def _rows_of(self, drawn: Tensor, shape: torch.Size) -> Tensor:
        sizes = enumerate(zip(drawn.shape, shape, strict=False))
        axis = next((at for at, (ours, theirs) in sizes if ours != theirs), None)
        if axis is None or drawn.shape[axis] % self._rows:
            return drawn
        self.has_met_views |= drawn.shape[axis] > self._rows
        views = drawn.unflatten(axis, (-1, self._rows) if self._folds else (self._rows, -1))
        own = views.narrow(axis + self._folds, self._span.start, len(self._span))
        return own.flatten(axis, axis + 1)


class _WithoutBatchStatistics(TorchFunctionMode):
    """Has batch norm use its running statistics, or none, whatever layer calls it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not functional.batch_norm:
            return func(*args, **(kwargs or {}))
        # torch hands on the input and the two statistics by position, and the rest by name.
        return args[0].clone() if args[1] is None else func(*args, **kwargs | {"training": False})


class Sample(NamedTuple):
    """One loss on some rows."""

    value: float
    gradient: Tensor  # a sample of it, with a row for each weight


class Trial:
    """`batch` is cut after `cut` rows. `folds`: views of the rows are joined end to end."""

    def __init__(
        self, runner: Runner, objective: Scoring, batch: Batch, cut: int, trains: bool, folds: bool
    ) -> None:
        self._runner, self._objective, self.batch = runner, objective, batch
        self._trains, self._folds = trains, folds
        self.spans = range(batch.rows), range(cut), range(cut, batch.rows)
        is_half = runner.plan.weight_dtype in HALF_TYPES
        is_on_cpu = runner.plan.device.type == "cpu"
        self._tolerance = 2e-2 if is_half else 5e-5 if is_on_cpu else 5e-4  # a GPU may use TF32
        self._drawn: list[tuple[Any, Tensor]] = []
        self.draws_on_host = self.has_met_views = False

    @contextlib.contextmanager
    def _uncoupled(self, copy: Scoring) -> Iterator[None]:
        if not self._trains:
            for layer in copy.layers().values():
                layer.training = False
        plainly = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
        is_on_cpu = self._runner.plan.device.type == "cpu"  # a GPU fuses dropout into attention
        with _WithoutBatchStatistics(), contextlib.nullcontext() if is_on_cpu else plainly:
            yield

    @contextlib.contextmanager
    def _asking_last_weights(self, copy: Scoring) -> Iterator[None]:
        """Only the last weights are asked for gradients, so that few activations are kept."""
        groups = self._runner.optimizer.param_groups if self._runner.optimizer else []
        held = {weight for group in groups for weight in group["params"]}
        pairs = zip(self._objective.module.parameters(), copy.module.parameters(), strict=True)
        trainable = {twin: weight in held for weight, twin in pairs if weight.requires_grad}
        learners = [twin for twin, is_held in trainable.items() if is_held] or list(trainable)
        self._asked = learners[-max(16, len(learners) // 8) :]
        with contextlib.ExitStack() as stack:
            for weight in trainable.keys() - set(self._asked):
                stack.callback(weight.requires_grad_, True)  # TorchScript's are not copied
                weight.requires_grad_(False)
            yield

    def _pass(
        self, span: range, call: Callable[[Scoring, Batch], Any], replays: bool = True
    ) -> Any:
        if len(span) == self.batch.rows:
            self._drawn = []
        draws = self._draws = _Draws(self._drawn, span, self.batch.rows, self._folds)

        def run(copy: Scoring, part: Batch) -> Any:
            rng.seed_all(0, self._runner.plan.device)
            before = repr(rng.host_state())
            try:
                with self._asking_last_weights(copy), self._uncoupled(copy):  # noqa: SIM117
                    with draws if replays else contextlib.nullcontext():
                        return call(copy, part)
            finally:
                self.draws_on_host |= repr(rng.host_state()) != before
                self.has_met_views |= draws.has_met_views

        part = trees.take_rows(self.batch, span.start, span.stop)
        return on_copy(self._runner, self._objective, part, run, defers_logits=True)

    def _samples(self, copy: Scoring, part: Batch) -> list[Sample]:
        with torch.enable_grad():
            values = copy.opaque_values(part)
        return [Sample(value.item(), self._gradient(value)) for value in values]

    def _gradient(self, value: Tensor) -> Tensor:
        sample = torch.zeros(len(self._asked) + 1, _SAMPLED, dtype=torch.float64)
        with log.tolerating("the loss has no gradient, or reentrant checkpoints hide it"):
            found = torch.autograd.grad(value, self._asked, None, True, materialize_grads=True)
            for row, gradient in zip(sample, found, strict=False):
                flat = gradient.to_dense().flatten().real
                flat = flat[:: (len(flat) // _SAMPLED + 1) | 1]
                row[: len(flat)] = flat
        return sample

    def with_folds(self) -> "Trial":
        cut = self.spans[1].stop
        return Trial(self._runner, self._objective, self.batch, cut, self._trains, folds=True)

    @functools.cached_property
    def samples(self) -> list[list[Sample | None]]:
        """For each loss, of the whole and the parts. None stands for a part that it fails on."""
        whole = self._pass(self.spans[0], self._samples)
        found = [[sample] for sample in whole]
        for span in self.spans[1:]:
            theirs = [None] * len(whole)
            with log.tolerating("the loss fails on a part of a trial's rows"):
                theirs = self._pass(span, self._samples)
            for samples, sample in zip(found, theirs, strict=True):
                samples.append(sample)
        return found

    def misfit(self, samples: Sequence[Sample | None], fractions: Sequence[float]) -> float:
        """How far the parts, so weighted, are from the whole. Up to 1 is rounding."""
        whole, parts = samples[0], [p for p in zip(fractions, samples[1:], strict=True) if p[0]]
        if whole is None or not parts:
            return math.inf
        value, gradient, size = whole.value, whole.gradient.clone(), 1e-12
        lengths = torch.full((len(gradient),), 1e-12, dtype=torch.float64)
        for fraction, part in parts:
            if part is None:
                return math.inf
            value, size = value - fraction * part.value, size + abs(fraction * part.value)
            gradient -= fraction * part.gradient
            lengths += abs(fraction) * part.gradient.norm(dim=1)
        length, gaps = lengths.norm().item(), gradient.norm(dim=1)
        errors = (
            abs(value) / (size + 1e-2 * min(length, 1)),  # terms that cancel leave their rounding
            gaps.norm().item() / length / 4,
            # A weak term, such as a router's balance, may still be much of one weight's gradient.
            (gaps / (lengths + 1e-3 * length)).max().item() / 100,
        )
        return max(errors) / self._tolerance if all(map(math.isfinite, errors)) else math.inf

    def _outputs(self, span: range, names: set[str]) -> list[tuple[str, Any]]:
        found: list[tuple[str, Any]] = []

        def record(name: str, call: Callable[[], Any]) -> Any:
            # After sampling in each row, as a detector does with boxes, rows agree only by chance.
            draws, output = self._draws.samplings, call()
            found.append((name, (draws, trees.map_tensors(lambda t: t.detach().clone(), output))))
            return output

        def run(copy: Scoring, part: Batch) -> None:
            with intercepted(_named(copy, names), record):
                self._samples(copy, part)

        with log.tolerating("the loss needs more rows than a part of a trial has"):
            self._pass(span, run)
        return found

    def _folds_of(self, whole: Tensor, *pieces: Tensor) -> int | None:
        views = len(whole) // self.batch.rows if whole.ndim else 0
        for folds in (0, 1, views):
            with contextlib.suppress(RuntimeError, IndexError):
                made = [joined(pieces, folds)] if folds else pieces
                if all(_is_close(each, whole, 3 * self._tolerance) for each in made):
                    return folds
        return None

    def _as_call(self, *calls: tuple[str, Any]) -> Call | None:
        """One call in the whole and in the parts, if its rows are the same in both."""
        names, flat = {name for name, _ in calls}, [trees.flatten(out) for _, out in calls]
        with contextlib.suppress(ValueError):  # arrays among the outputs
            if len(names) == 1 and all(structure == flat[0][1] for _, structure in flat):
                folds = list(map(self._folds_of, *(tensors for tensors, _ in flat)))
                if None not in folds:
                    return Call(names.pop(), [each or 0 for each in folds])
        return None

    def seam(self) -> Seam:
        """The outermost layers that treat each row alone. Any other is opened, and tried again."""
        layers = self._objective.layers().items()
        names = {name for name, layer in layers if any(True for _ in layer.parameters())}
        while True:
            runs = [self._outputs(span, names) for span in self.spans]
            calls = [self._as_call(*each) for each in zip(*runs, strict=False)]
            good = calls.index(None) if None in calls else len(calls)
            failed = {run[good][0] for run in runs if len(run) > good}
            if not failed:
                return [call for call in calls if call is not None]
            # Those of the others that are in step can be judged in the same round.
            later = zip(calls[good:], *(run[good:] for run in runs), strict=False)
            failed |= {a[0] for call, a, b, c in later if call is None and a[0] == b[0] == c[0]}
            names -= failed

    def reads_early_draws(self, seam: Seam) -> bool:
        """Whether random numbers that are drawn before the seam's end reach the loss past it.

        The loss would get other numbers for the whole batch than the layers got for its parts.
        """
        names = {call.layer for call in seam}
        outputs = [output for _, (_, output) in self._outputs(self.spans[0], names)]

        def run(seed: int, copy: Scoring, part: Batch) -> list[float]:
            pending = outputs[::-1]

            def stand_in(name: str, call: Callable[[], Any]) -> Any:
                output = trees.map_tensors(Tensor.clone, pending.pop())
                if not pending:
                    rng.seed_all(0, self._runner.plan.device)
                return output

            rng.seed_all(seed, self._runner.plan.device)
            with intercepted(_named(copy, names), stand_in):
                return [value.item() for value in copy.opaque_values(part)]

        first, second = (
            self._pass(self.spans[0], functools.partial(run, n), False) for n in (1, 2)
        )
        return first != second


def _is_close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    if found.shape != expected.shape:
        return False
    if not expected.is_floating_point():
        return torch.equal(found, expected)
    found, expected = (each.double().nan_to_num(0, 0, 0) for each in (found, expected))
    return bool((found - expected).norm() <= tolerance * expected.norm())


def _named(objective: Scoring, names: set[str]) -> dict[str, torch.nn.Module]:
    return {name: layer for name, layer in objective.layers().items() if name in names}
