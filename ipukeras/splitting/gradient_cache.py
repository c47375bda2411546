"""Micro-batches under a loss that compares rows, by gradient caching (Gao et al., 2021).

The parts run without gradients, up to the seam. The loss gets their joined outputs, and gives the
gradients of those. The parts then run again, each with its rows of those gradients.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ipukeras import logged
from ipukeras.compiler_core import (
    REHEARSAL,
    LocalRunner,
    Numbers,
    Objective,
    Report,
    Result,
    Runner,
    add_numbers,
    on_device,
    plain_pass,
    rng,
    trees,
    widen,
)
from ipukeras.data import Batch
from ipukeras.scoring.objectives import Scoring
from ipukeras.splitting.seam import Seam, divided, intercepted, joined


class _AtTheSeam(BaseException):
    """Ends a part's pass. What follows is for the whole batch."""


class Replay(NamedTuple):
    part: Batch
    of_outputs: list[Tensor | None]  # the gradient of each tensor that the seam gives
    of_weights: dict[str, Tensor]  # this part's share, for those that the loss reads itself
    loss: Tensor  # likewise


class _Forward(Objective):
    """Its outputs are those of the seam's calls."""

    takes_shortcuts = is_rehearsed = True

    def __init__(self, inner: Scoring, seam: Seam) -> None:
        super().__init__(inner.module)
        self.inner, self.seam, self.name = inner, seam, inner.name

    def forward_context(self) -> contextlib.AbstractContextManager[Any]:
        return self.inner.forward_context()

    def users_code(self, batch: Any, denominators: Numbers | None) -> Any:
        return self.inner.users_code(batch, None)

    def __call__(self, batch: Any, denominators: Numbers) -> Result:
        outputs, entries, layers = [], [], self.inner.layers()  # type: ignore[var-annotated]

        def record(name: str, call: Callable[[], Any]) -> Any:
            if name != self.seam[len(outputs)].layer:
                raise RuntimeError(
                    f"The loss compares rows, so its micro-batches run twice, but it now calls "
                    f"{name!r} where it first called {self.seam[len(outputs)].layer!r}. Call the "
                    "layers in one order, or leave the batch whole."
                )
            output = call()
            outputs.append(trees.map_tensors(Tensor.clone, output))
            if len(outputs) == len(self.seam):
                raise _AtTheSeam
            return output

        with (
            contextlib.suppress(_AtTheSeam),
            logged.collected_in(entries),
            intercepted({call.layer: layers[call.layer] for call in self.seam}, record),
        ):
            self.inner.users_code(trees.map_tensors(Tensor.clone, batch), None)
        return Result(None, logged.as_sums(entries, batch.rows), outputs)


class _Backward(_Forward):
    """A stand-in loss, with the real one's value and gradients."""

    def __init__(self, inner: Scoring, seam: Seam) -> None:
        super().__init__(inner, seam)
        self.outside: dict[str, Tensor] = {}  # trained weights that are not the module's

    def users_code(self, batch: Any, denominators: Numbers | None) -> Any:
        return super().users_code(batch.part, None)

    def __call__(self, batch: Any, denominators: Numbers) -> Result:
        result = super().__call__(batch.part, denominators)
        weights = dict(self.module.named_parameters(remove_duplicate=False)) | self.outside
        pairs = list(zip(trees.flatten(result.outputs)[0], batch.of_outputs, strict=True))
        pairs += [(weights[name], gradient) for name, gradient in batch.of_weights.items()]
        products = ((widen(t) * gradient).sum() for t, gradient in pairs if gradient is not None)
        total = sum(products, torch.zeros_like(batch.loss))
        return Result(_WithValue.apply(total, batch.loss), result.sums)


class _WithValue(torch.autograd.Function):
    """Outputs may hold infinities, such as masked logits, so their products cannot be cancelled."""

    @staticmethod
    def forward(context: Any, total: Tensor, value: Tensor) -> Tensor:
        return value.to(total.dtype).clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class GradientCache:
    def __init__(self, objective: Scoring, seam: Seam) -> None:
        self._objective, self.seam = objective, seam
        self._forward, self._backward = _Forward(objective, seam), _Backward(objective, seam)

    def infer(self, runner: Runner, batch: Batch, parts: Sequence[Batch], kind: str) -> Report:
        first = runner.infer(parts, self._forward, kind)
        report, _ = self._whole(runner, batch, first, None)
        add_numbers(report.sums, dict(first.sums))
        return report

    def train(self, runner: Runner, batch: Batch, parts: Sequence[Batch]) -> Report:
        whole, replays, buffers = self._first_passes(runner, batch, parts)
        runner.objective = self._backward
        report = runner.train(replays)
        add_numbers(whole.sums, dict(report.sums))
        if report.applied and buffers:
            runner.synchronise()
            for buffer, before, after in buffers:
                if torch.equal(buffer, before):  # so it is the loss's, such as a queue of keys
                    buffer.copy_(after)
            runner.refresh()
        scores = {
            name: getattr(whole, name) for name in ("loss", "sums", "denominators", "outputs")
        }
        return dataclasses.replace(report, **scores)

    def gradients(
        self, runner: LocalRunner, batch: Batch, parts: Sequence[Batch]
    ) -> dict[str, Tensor]:
        runner.objective = self._backward
        return runner.gradients(self._first_passes(runner, batch, parts)[1])

    def _first_passes(
        self, runner: Runner, batch: Batch, parts: Sequence[Batch]
    ) -> tuple[Report, list[Replay], list[tuple[Tensor, Tensor, Tensor]]]:
        """Also gives the buffers that the whole batch's pass would change, before and after."""
        assert runner.optimizer is not None
        first = runner.infer(parts, self._forward, REHEARSAL)
        runner.progress.batches_inferred -= 1  # or a histogram would move validation's seeds
        groups = runner.optimizer.param_groups
        weights = [weight for group in groups for weight in group["params"] if weight.requires_grad]
        saved = [(buffer, buffer.clone()) for buffer in runner.module.buffers()]
        try:
            report, gradients = self._whole(runner, batch, first, weights)
        finally:
            changed = [(b, old, b.clone()) for b, old in saved if not torch.equal(b, old)]
            for buffer, old, _ in changed:
                buffer.copy_(old)
        names: dict[Tensor, str] = {
            weight: name for name, weight in runner.module.named_parameters()
        }
        self._backward.outside = {f"/{n}": w for n, w in enumerate(weights) if w not in names}
        names |= {weight: name for name, weight in self._backward.outside.items()}
        of_weights = {
            names[weight]: gradient.to_dense() / len(parts)
            for weight, gradient in zip(weights, gradients, strict=False)
            if gradient is not None
        }
        columns = [
            [None] * len(parts) if gradient is None else divided(gradient, *piece)
            for gradient, piece in zip(gradients[len(weights) :], self._pieces(first), strict=True)
        ]
        loss = torch.tensor(report.loss / len(parts))
        replays = [
            Replay(part, [column[at] for column in columns], of_weights, loss)
            for at, part in enumerate(parts)
        ]
        return report, replays, changed

    def _pieces(self, first: Report) -> list[tuple[Sequence[Tensor], int]]:
        """For each tensor that the seam gives, those of the parts and their folds."""
        pieces = zip(*(trees.flatten(outputs)[0] for outputs in first.outputs), strict=True)
        folds = [each for call in self.seam for each in call.folds]
        return list(zip(pieces, folds, strict=False))

    def _whole(
        self, runner: Runner, batch: Batch, first: Report, weights: list[Tensor] | None
    ) -> tuple[Report, list[Tensor | None]]:
        """The loss, with the gradients of `weights` and then of the seam's tensors."""
        plan, progress = dataclasses.replace(runner.plan, recompute=None), runner.progress
        if plan.stages > 1:
            runner.synchronise()
        leaves = [joined(*piece).detach().to(plan.device) for piece in self._pieces(first)]
        pending = trees.unflatten(iter(leaves), trees.flatten(first.outputs[0])[1])[::-1]
        floats = [leaf.requires_grad_() for leaf in leaves if leaf.is_floating_point()]

        def stand_in(name: str, call: Callable[[], Any]) -> Any:
            return trees.map_tensors(Tensor.clone, pending.pop()) if pending else call()

        layers, scale = self._objective.layers(), runner.scale.value
        count = progress.batches_inferred if weights is None else progress.batches_trained
        with (
            rng.seeded(rng.derived(plan.seed, count), plan.device),
            intercepted({call.layer: layers[call.layer] for call in self.seam}, stand_in),
        ):
            given = on_device(batch, plan.device), weights and [*weights, *floats], scale
            result = plain_pass(self._objective, plan, runner.kernels, *given)
        report = Report(float(result.loss), {}, {}, [result.outputs])
        add_numbers(report.sums, result.sums)
        add_numbers(report.denominators, result.denominators)
        if weights is None:
            return report, []
        found = iter(None if each is None else each / scale for each in result.gradients)
        return report, [next(found) if t.requires_grad else None for t in (*weights, *leaves)]
