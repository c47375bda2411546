"""Metrics: sums that the step itself computes, and objects that are shown its outputs."""

import copy
import math
import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ipukeras import integrations
from ipukeras.compiler_core import Number, has_values, require_one_of, waits
from ipukeras.scoring import losses, statistics, target_checks
from ipukeras.scoring.function_metric import Function
from ipukeras.scoring.observer import Observer
from ipukeras.scoring.target_checks import IGNORED, require_tensor


class Convention(NamedTuple):
    """How to read an output, as its loss does."""

    class_axis: int
    is_binary: bool = False
    takes_logits: bool = True
    is_categorical: bool = False  # by the metric's name, so a row has one class whatever its target
    follows_target: bool = False  # binary, unless the target holds class numbers
    are_labels_checked: bool = False  # by the loss, which has seen the same ones

    def reads_as_binary(self, output: Tensor, target: Tensor) -> bool:
        if self.follows_target and target_checks.are_class_numbers(output, target, self.class_axis):
            return False
        return self.is_binary or target_checks.is_binary(output, self.class_axis)

    def yes_or_no(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Predictions, labels, and which of them count."""
        target = target_checks.like(output, target)
        return output > (0 if self.takes_logits else 0.5), target > 0.5, target != IGNORED

    def labels(self, output: Tensor, target: Tensor, ignored: int) -> Tensor:
        if target.shape == output.shape:
            if not self.is_categorical and has_values(target):
                _require_one_label_a_row(target, self.class_axis)
            return target.float().argmax(self.class_axis)
        return target_checks.class_numbers(output, target, self.class_axis, ignored)


def _require_one_label_a_row(target: Tensor, axis: int) -> None:
    waits.require(
        ~(((target == 1).sum(axis) > 1).any() & ((target == 0) | (target == 1)).all()),
        lambda: ValueError(
            "A row of the target has several labels, but the metric reads one class a row. Use "
            "'binary_accuracy', or a binary loss that is named or one of torch's."
        ),
    )


class Additive:
    """A total and a count, both of which add up over batches."""

    higher_is_better = reads_logits = False

    def sums(self, output: Tensor, target: Tensor) -> tuple[Number, Number]:
        raise NotImplementedError

    def sums_around(
        self, output: Tensor, target: Tensor, gaps: Tensor | None
    ) -> tuple[Number, Number]:
        """`gaps` marks the targets that are missing."""
        return self.sums(output, target if gaps is None else torch.where(gaps, IGNORED, target))

    def finish(self, mean: float) -> float:
        return mean


class Accuracy(Additive):
    higher_is_better = True

    def __init__(self, convention: Convention, ignored: int, top: int = 1) -> None:
        self.convention, self.ignored, self.top = convention, ignored, top
        self.reads_logits = convention.takes_logits

    def sums(self, output: Tensor, target: Tensor) -> tuple[Number, Number]:
        convention, axis, labels = self.convention, self.convention.class_axis, target
        is_plain = convention.are_labels_checked and not convention.is_binary
        if not (is_plain and losses.are_plain_classes(output, target)):
            if convention.reads_as_binary(output, target):
                predictions, labels, counts = convention.yes_or_no(output, target)
                return ((predictions == labels) & counts).sum(), counts.sum()
            labels = convention.labels(output, target, self.ignored)
        if self.top == 1 and self.ignored < 0 and type(output) is Tensor and losses.are_few(labels):
            wanted, found = labels.tolist(), output.argmax(axis).tolist()
            return sum(map(operator.eq, found, wanted)), len(wanted) - wanted.count(self.ignored)
        counts = labels != self.ignored
        is_last = axis in (-1, output.ndim - 1)
        if type(output) is not Tensor and is_last and labels.is_cpu and has_values(labels):
            # Logits that are lazy or packed need no work on the rows that do not count.
            output, labels, counts, axis = output[counts], labels[counts], counts[counts], -1
        if self.top == 1:
            hits = output.argmax(axis) == labels
        else:
            best = output.topk(min(self.top, output.shape[axis]), axis).indices
            hits = (best == labels.unsqueeze(axis)).any(axis)
        return (hits & counts).sum(), counts.sum()


class LossValue(Additive):
    def __init__(self, loss: losses.Loss, finish: Callable[[float], float] = float) -> None:
        self.loss, self._finish, self.reads_logits = loss, finish, loss.applies_activation

    def sums(self, output: Tensor, target: Tensor) -> tuple[Number, Number]:
        return self.loss.each(output, target).sum(), self.loss.count(target)

    def sums_around(
        self, output: Tensor, target: Tensor, gaps: Tensor | None
    ) -> tuple[Number, Number]:
        if gaps is None or not isinstance(self.loss, losses.Elementwise):
            return super().sums_around(output, target, gaps)
        values = self.loss.each(output, target)
        return torch.where(gaps.reshape(values.shape), 0, values).sum(), (~gaps).sum()

    def finish(self, mean: float) -> float:
        return self._finish(mean)


class Score(Observer):
    """A named metric that is not additive. The first output shows which variant is meant."""

    def __init__(self, name: str, convention: Convention, ignored: int) -> None:
        super().__init__(None)
        self.name, self.convention, self.ignored = name, convention, ignored
        self.higher_is_better = True
        self.reads_logits = convention.takes_logits and name != "r2_score"
        self.reset()

    def reset(self) -> None:
        self._state: statistics.State = {}

    def update(self, output: Any, target: Any, rows: int) -> None:
        output, target = require_tensor(output, "output"), require_tensor(target, "target")
        convention = self.convention
        if self.name == "r2_score":  # further axes are more rows, and the last holds the outputs
            pair = output, target_checks.like(output.double(), target)
            width = output.shape[-1] if output.ndim > 1 else 1
            statistics.add_regression(self._state, *(each.reshape(-1, width) for each in pair))
            return
        if convention.reads_as_binary(output, target):
            predicted, labels, counts = convention.yes_or_no(output, target)
            predicted, labels, classes = predicted[counts].long(), labels[counts].long(), 2
            scores = output[counts].double()
            scores = scores.sigmoid() if convention.takes_logits else scores
        else:
            labels = convention.labels(output, target, self.ignored)
            counts = labels != self.ignored
            scores, labels = output.movedim(convention.class_axis, -1)[counts], labels[counts]
            predicted, classes = scores.argmax(1), scores.shape[1]
            scores = scores.softmax(1) if self.name in _AREAS else scores
        if len(labels) and self.name in _AREAS:
            statistics.add_ranking(self._state, scores, labels)
        elif len(labels) and self.name == "confusion_matrix":
            statistics.add_matrix(self._state, predicted, labels, classes)
        elif len(labels):
            statistics.add_confusion(self._state, predicted, labels, classes)

    def result(self) -> Any:
        if not self._state:
            return math.nan
        if self.name in _AREAS:
            return statistics.area_under_curve(self.name, self._state)
        if self.name == "confusion_matrix":
            return self._state["matrix"]
        if self.name == "r2_score":
            return statistics.r2_score(self._state)
        return statistics.confusion_score(self.name, self._state)

    def state_dict(self) -> dict[str, Any]:
        return {"statistics": dict(self._state)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = copy.deepcopy(state.get("statistics", {}))


_AREAS, _OF_CLASSES = ("auc", "pr_auc"), ("precision", "recall", "f1_score")
_SCORES = (
    *(*_AREAS, *_OF_CLASSES, *(f"{name}_by_class" for name in _OF_CLASSES)),
    *("r2_score", "mean_iou", "balanced_accuracy", "confusion_matrix"),
)
_ACCURACIES = ("accuracy", "acc", "categorical_accuracy", "sparse_categorical_accuracy")
_TOP_FIVE = ("top_k_categorical_accuracy", "sparse_top_k_categorical_accuracy", "top_5_accuracy")
_ROOTS = ("root_mean_squared_error", "rmse")
_NAMES = (
    *(*_ACCURACIES, "binary_accuracy", *_TOP_FIVE, *_ROOTS),
    *(*_SCORES, "f1", "perplexity", *losses.NAMED, *integrations.TEXT_SCORES),
)


def _perplexity(entropy: float) -> float:
    return math.inf if entropy > 700 else math.exp(entropy)


def _as_the_loss_reads(name: str, convention: Convention, ignored: int) -> losses.Loss:
    loss = losses.build(name, convention.class_axis)
    is_entropy = type(loss) in (losses.CrossEntropy, losses.BinaryCrossEntropy)
    if is_entropy and convention.is_binary and not convention.takes_logits:
        return losses.build(nn.BCELoss(), convention.class_axis)
    if isinstance(loss, losses.CrossEntropy):
        loss.ignored = ignored
    return loss


Built = Additive | Observer | integrations.TextScore


def is_of_text(name: str) -> bool:
    return losses.canonical(name, _NAMES) in integrations.TEXT_SCORES


def _named(given: str, convention: Convention, ignored: int) -> Built:
    name = losses.canonical(given, _NAMES)
    if top := re.fullmatch(r"top_([1-9]\d*)_accuracy", name):
        return Accuracy(convention._replace(is_categorical=True), ignored, int(top[1]))
    require_one_of("metrics", name, (*_NAMES, *losses.SHORT_NAMES))
    if name in integrations.TEXT_SCORES:
        return integrations.TEXT_SCORES[name]
    if name == "binary_accuracy":
        return Accuracy(convention._replace(is_binary=True, follows_target=False), ignored)
    if name in _ACCURACIES or name in _TOP_FIVE:
        if "categorical" in name:
            convention = convention._replace(is_binary=False, is_categorical=True)
        return Accuracy(convention, ignored, 5 if name in _TOP_FIVE else 1)
    if name in _ROOTS:
        return LossValue(losses.build("mse", convention.class_axis), math.sqrt)
    if name in _SCORES or name == "f1":
        return Score("f1_score" if name == "f1" else name, convention, ignored)
    if name == "perplexity":
        return LossValue(_as_the_loss_reads("crossentropy", convention, ignored), _perplexity)
    if name != "cosine_similarity":
        return LossValue(_as_the_loss_reads(name, convention, ignored))
    similarity = LossValue(losses.build(name, convention.class_axis), lambda loss: -loss)
    similarity.higher_is_better = True
    return similarity


def build(given: Any, convention: Convention, ignored: int) -> tuple[str, Built]:
    """The metric, and its name in the logs."""
    if isinstance(given, str):
        return given, _named(given, convention, ignored)
    if isinstance(given, type) or not callable(given):
        raise TypeError(
            f"metrics holds {given!r}. Give names, torchmetrics objects, or functions of "
            "(output, target)."
        )
    name = getattr(getattr(given, "func", given), "__name__", type(given).__name__)
    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).strip("<>").lower()
    if integrations.is_metric_object(given):
        return name, Observer(given, convention.class_axis)
    target_checks.require_output_then_target("metrics", given)
    return name, Function(given, ignored)
