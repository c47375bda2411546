"""One look at a few rows, before the first step, to learn what the module's outputs are."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ipukeras import losses, target_checks
from ipukeras.compiler_core import (
    HALF_TYPES,
    LocalRunner,
    Numbers,
    Objective,
    Remote,
    Report,
    Result,
    Runner,
    probe,
    trees,
)
from ipukeras.data import Batch
from ipukeras.engine import language_models, token_loss
from ipukeras.engine.objectives import Key, Prediction, Scoring, scores
from ipukeras.engine.train_mode import TrainMode

_SQUASHES = ("sigmoid", "expit", "softmax")
_COPIES = ("float", "double", "to", "type_as", "contiguous", "clone", "reshape", "flatten")


def look(runner: Runner, objective: Objective, parts: Sequence[Batch], **options: Any) -> Report:
    """Eager forward passes in this process, which change nothing. `options` alter the plan."""
    alone: dict[str, Any] = {"replicas": 1, "pipeline": None, "recompute": None}
    plan = dataclasses.replace(runner.plan, jit_compile=False, **alone, **options)
    local = LocalRunner(objective.module, objective, None, plan)
    local.kernels = runner.kernels
    with probe.unchanged(objective.module, objective.watched()):
        return local.infer(parts)


class _Calling(Objective):
    def __init__(self, inner: Objective, function: Callable[[Batch], Any]) -> None:
        super().__init__(inner.module)
        self._inner, self._function = inner, function
        self.result: Any = None

    def watched(self) -> list[Any]:
        return self._inner.watched()

    def __call__(self, batch: Batch, denominators: Numbers) -> Result:
        self.result = self._function(batch)
        return Result(None, {})


def within_pass(
    runner: Runner, objective: Objective, batch: Batch, function: Callable[[Batch], Any]
) -> Any:
    """`function(batch)`, as a pass that changes nothing, in float32 if the weights are."""
    calling, is_half = _Calling(objective, function), runner.plan.weight_dtype in HALF_TYPES
    # Without a seed, dropout stays an operator of torch's, which `function` can intercept.
    look(runner, calling, [batch], seed=None, **({} if is_half else {"precision": "float32"}))
    return calling.result


class _Squashes(TorchFunctionMode):
    """Notes the memory that sigmoids and softmaxes have written, and that casts copy it to."""

    def __init__(self) -> None:
        super().__init__()
        self._results: list[tuple[Tensor, Tensor]] = []  # each with a copy of its values

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").removeprefix("special_").rstrip("_")
        if name in _SQUASHES or (name in _COPIES and args and self.has_made(args[0])):
            self._results += [(result, result.clone())] if isinstance(result, Tensor) else []
        return result

    def has_made(self, output: Any) -> bool:
        if not (isinstance(output, Tensor) and output.layout is torch.strided):
            return False
        return any(
            result.untyped_storage() is output.untyped_storage() and torch.equal(result, values)
            for result, values in self._results
        )


class Survey(Objective):
    """Its fields are the findings, once `take` has returned True."""

    def __init__(self, objective: Prediction, batch: Batch) -> None:
        super().__init__(objective.module)
        self._objective, self._batch = objective, batch
        self._scoring = objective if isinstance(objective, Scoring) else None
        self.reads_cache = self.is_causal = False
        self.teachers: list[nn.Module] = []  # pretrained parts that run without gradients
        self.learners: list[nn.Module] = []  # and those that run with them
        self.squashed: tuple[Key, ...] = ()
        self.absent: tuple[Key, ...] = ()
        self.outputs: dict[Key, Any] = {}
        self.target: Any = None

    def watched(self) -> list[Any]:
        return self._objective.watched()

    def _has_tokens(self) -> bool:
        target = self._batch.target
        is_sequence = isinstance(target, Tensor) and target.ndim == 2 and target.shape[1] > 1
        return self._scoring is not None and is_sequence and target.dtype is torch.int64

    def take(self, runner: Runner, modes: TrainMode, in_training: bool = False) -> bool:
        """False if the module fails on the batch. The step itself will then say how."""
        scoring = self._scoring
        has_questions = scoring and (scoring.readers_of_logits or len(scoring.heads) > 1)
        if not (has_questions or modes.caches.turned_off or modes.woken or self._has_tokens()):
            return True
        batch, mode = self._batch, modes.training if in_training else modes.evaluating
        published = language_models.as_published(self.module)
        if published and published.get_output_embeddings() is not None and batch.y is None:
            batch = batch._replace(x=language_models.shortened(batch.x))  # its logits are large
        for rows in (min(batch.rows, 2), None):  # some modules need their batches whole
            with contextlib.suppress(Exception), mode(), modes.caches.on():
                part = trees.take_rows(batch, 0, rows) if rows else runner.split(batch)[0]
                look(runner, self, [trees.map_tensors(_without_reading, part)])
                return True
        return False

    def __call__(self, batch: Batch, denominators: Numbers) -> Result:
        with (
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)),
            language_models.recorded_calls(self.module) as calls,
            _Squashes() as squashes,
        ):
            output = self._objective.forward(batch)
        self.reads_cache = language_models.passes_a_cache(calls)
        trained = {call.layer for call in calls if call.has_gradients}
        self.learners = list(trained)
        self.teachers = [c.layer for c in calls if c.layer not in trained and not c.is_nested]
        if self._has_tokens() and (classes := language_models.next_token_classes(calls)):
            # A head of the wrapper's own, on a decoder's states, has labels of its own too.
            scored = scores(output, None)
            has_rows = isinstance(scored, Tensor) and scored.ndim > 1
            self.is_causal = not has_rows or classes in scored.shape[1:]
        if self._scoring is not None:
            self._find_outputs(self._scoring, output)
            self.squashed = tuple(k for k, each in self.outputs.items() if squashes.has_made(each))
            self.target = batch.target
        return Result(None, {})

    def _find_outputs(self, scoring: Scoring, output: Any) -> None:
        keys = [head.key for head in scoring.heads]
        if isinstance(output, Tensor):
            self.outputs = {keys[0]: output}
        else:
            for key in {*keys, *scoring.readers_of_logits}:
                with contextlib.suppress(ValueError):
                    self.outputs[key] = scores(output, key)
        self.absent = tuple(key for key in keys if self.outputs.get(key) is None)


def _without_reading(tensor: Tensor) -> Tensor:
    """Rows that are on other replicas are not worth reading again."""
    return (
        torch.zeros(tensor.shape, dtype=tensor.dtype)
        if isinstance(tensor, Remote)
        else tensor.clone()
    )


def settle(
    runner: Runner, modes: TrainMode, batch: Batch, evaluation: Prediction, training: Scoring | None
) -> bool:
    """Tells the objectives what a survey finds. False if none could be taken."""
    survey = Survey(evaluation, batch)
    if not survey.take(runner, modes):
        return False
    modes.caches.keep(survey.reads_cache)
    modes.leave_asleep(survey.teachers)
    modes.wake(survey.learners)
    if not (isinstance(evaluation, Scoring) and training):
        return True
    for head in evaluation.heads:
        if isinstance(head.loss, losses.CrossEntropy | losses.TorchClassLoss):
            axis, output = getattr(head.loss, "axis", 1), survey.outputs.get(head.key)
            target_checks.require_classes_on(axis, output, survey.target)
    trained = survey
    if survey.squashed or survey.absent:  # both are often so in eval mode alone
        trained = Survey(training, batch)
        trained = trained if trained.take(runner, modes, in_training=True) else survey
    training.is_causal = evaluation.is_causal = survey.is_causal
    training.squashed, evaluation.squashed = trained.squashed, survey.squashed
    evaluation.absent = () if trained.absent else survey.absent
    for scoring, mode in ((evaluation, modes.evaluating), (training, modes.training)):
        scoring.token_loss = None
        with contextlib.suppress(Exception), mode():
            _find_token_loss(runner, scoring, batch)
    return True


def _find_token_loss(runner: Runner, scoring: Scoring, batch: Batch) -> None:
    head = token_loss.head_of(scoring.module)
    if head is None or not scoring.may_work_in_pieces or batch.y is not None:
        return
    rows = trees.take_rows(batch, 0, min(batch.rows, 2))
    rows = trees.map_tensors(_without_reading, Batch(language_models.shortened(rows.x)))

    def prove(part: Batch) -> token_loss.TokenLoss | None:
        torch.manual_seed(0)
        return token_loss.prove(
            head, lambda y: scoring.call(part.x | {"labels": y}), part.target.shape
        )

    found = within_pass(runner, scoring, rows, prove)
    if found is not None and bool(found.shift) == scoring.is_causal:
        scoring.token_loss = found


def require_held(runner: Runner, objective: Scoring, batch: Batch, optimizer: Any) -> None:
    """Keras trains what a subclass keeps beside the module, so we must not pass over that."""
    held = {weight for group in optimizer.param_groups for weight in group["params"]}
    beside = {
        f"self.{n}": v for n, v in vars(objective.owner).items() if isinstance(v, nn.Parameter)
    }
    for name, layer in objective.layers().items():
        if name.startswith("self.") and layer.training:
            beside |= dict(layer.named_parameters(name, recurse=False))
    held.update(objective.module.parameters())
    loose = {name: w for name, w in beside.items() if w.requires_grad and w not in held}

    def reached(part: Batch) -> list[str]:
        with torch.enable_grad():
            total = sum(objective.opaque_values(part))
        found = torch.autograd.grad(total, list(loose.values()), allow_unused=True)  # type: ignore[arg-type]
        return [name for name, gradient in zip(loose, found, strict=True) if gradient is not None]

    names = []
    if loose:
        with contextlib.suppress(Exception):  # the step itself will say what is wrong
            names = within_pass(runner, objective, runner.split(batch)[0], reached)
    if names:
        raise ValueError(
            f"The loss depends on {names[0]}, which is outside the module, so no optimizer trains "
            "it. To train it, put it in the module, as in nn.ModuleDict. Otherwise call it under "
            "torch.no_grad(), or call its eval() or requires_grad_(False)."
        )
