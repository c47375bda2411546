"""Metrics: sums that the step itself computes, and objects that are shown its outputs."""

import copy
import math
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ipukeras import losses, target_checks
from ipukeras.compiler_core import Number, require_one_of, trees
from ipukeras.target_checks import IGNORED, require_tensor


class Convention(NamedTuple):
    """How to read an output, as its loss does."""

    class_axis: int
    is_binary: bool = False
    takes_logits: bool = True

    def reads_as_binary(self, output: Tensor) -> bool:
        return self.is_binary or target_checks.is_binary(output, self.class_axis)

    def yes_or_no(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Predictions, labels, and which of them count."""
        target = target_checks.like(output, target)
        return output > (0 if self.takes_logits else 0.5), target > 0.5, target != IGNORED

    def labels(self, output: Tensor, target: Tensor, ignored: int) -> Tensor:
        if target.shape == output.shape:
            return target.float().argmax(self.class_axis)
        return target_checks.class_numbers(output, target, self.class_axis, ignored)


class Additive:
    """A total and a count, both of which add up over batches."""

    higher_is_better = False

    def sums(self, output: Tensor, target: Tensor) -> tuple[Number, Number]:
        raise NotImplementedError

    def finish(self, mean: float) -> float:
        return mean


class Accuracy(Additive):
    higher_is_better = True

    def __init__(self, convention: Convention, ignored: int, top: int = 1) -> None:
        self.convention, self.ignored, self.top = convention, ignored, top

    def sums(self, output: Tensor, target: Tensor) -> tuple[Number, Number]:
        axis = self.convention.class_axis
        if self.convention.reads_as_binary(output):
            predictions, labels, counts = self.convention.yes_or_no(output, target)
            return ((predictions == labels) & counts).sum(), counts.sum()
        labels = self.convention.labels(output, target, self.ignored)
        counts = labels != self.ignored
        if self.top == 1:
            hits = output.argmax(axis) == labels
        else:
            best = output.topk(min(self.top, output.shape[axis]), axis).indices
            hits = (best == labels.unsqueeze(axis)).any(axis)
        return (hits & counts).sum(), counts.sum()


class LossValue(Additive):
    def __init__(self, loss: losses.Loss, finish: Callable[[float], float] = float) -> None:
        self.loss, self._finish = loss, finish

    def sums(self, output: Tensor, target: Tensor) -> tuple[Number, Number]:
        return self.loss.each(output, target).sum(), self.loss.count(target)

    def finish(self, mean: float) -> float:
        return self._finish(mean)


class Observer:
    """Is shown each batch's detached outputs. This base wraps a torchmetrics object."""

    def __init__(self, metric: Any) -> None:
        self.metric = metric
        self.higher_is_better: bool | None = getattr(metric, "higher_is_better", None)
        self.validation_only: bool = getattr(metric, "validation_only", False)

    def for_training(self) -> "Observer":
        """Validation may run in mid-epoch, so training needs state of its own."""
        return copy.deepcopy(self)

    def reset(self) -> None:
        self.metric.reset()

    def update(self, output: Any, target: Any, rows: int) -> None:
        if tensors := trees.flatten(output)[0]:
            self.metric.to(tensors[0].device)
        self.metric.update(output, target)

    def result(self) -> Any:
        # Every output arrives in this process, so gathering from the others would wait for ever.
        parts = [(part, part.distributed_available_fn) for part in self._parts()]
        try:
            for part, _ in parts:
                part.distributed_available_fn = lambda: False
            return self.metric.compute()
        finally:
            for part, is_distributed in parts:
                part.distributed_available_fn = is_distributed

    def _parts(self) -> list[Any]:
        return [part for part in self.metric.modules() if _is_torchmetric(part, "Metric")]

    def state_dict(self) -> dict[str, Any]:
        return {"parts": copy.deepcopy([part.metric_state for part in self._parts()])}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reset()
        self._load_parts(state)

    def _load_parts(self, state: dict[str, Any]) -> None:
        for part, values in zip(self._parts(), copy.deepcopy(state["parts"]), strict=True):
            for name, value in values.items():
                setattr(part, name, value)
            part._update_count = 1  # or computing would warn that nothing was seen


class Score(Observer):
    """A named metric that is not additive. The first output shows which variant is meant."""

    def __init__(self, name: str, convention: Convention, ignored: int) -> None:
        super().__init__(None)
        self.name, self.convention, self.ignored = name, convention, ignored
        self.higher_is_better = True
        self._classes: int | None = None  # 1 stands for yes or no

    def _make(self, classes: int) -> None:
        import torchmetrics

        self._classes = classes
        kind: Any = getattr(torchmetrics, _SCORES[self.name])
        if self.name == "r2_score":
            self.metric = kind()
        elif self.name == "mean_iou":
            self.metric = kind(task="multiclass", num_classes=max(classes, 2), average="macro")
        elif classes == 1 or (classes == 2 and self.name != "auc"):  # the score of class 1
            self.metric = kind(task="binary")
        else:
            self.metric = kind(task="multiclass", num_classes=classes, average="macro")

    def _arguments(self, output: Tensor, target: Tensor) -> tuple[int, Tensor, Tensor]:
        convention, wants_scores = self.convention, self.name == "auc"
        if self.name == "r2_score":
            return 1, output.squeeze(-1) if output.ndim > 1 else output, target
        if convention.reads_as_binary(output):
            predictions, labels, counts = convention.yes_or_no(output, target)
            # torchmetrics would guess, batch by batch, whether these are logits.
            scores = output.double().sigmoid() if convention.takes_logits else output.clamp(0, 1)
            return (
                1,
                (scores if wants_scores else predictions.long())[counts],
                labels[counts].long(),
            )
        labels = convention.labels(output, target, self.ignored)
        counts = labels != self.ignored
        rows = output.movedim(convention.class_axis, -1)[counts]
        return rows.shape[1], rows.softmax(1) if wants_scores else rows.argmax(1), labels[counts]

    def reset(self) -> None:
        self.metric = self._classes = None

    def update(self, output: Any, target: Any, rows: int) -> None:
        output, target = require_tensor(output, "output"), require_tensor(target, "target")
        classes, output, target = self._arguments(output, target)
        if self.name == "r2_score":
            target = target_checks.like(output, target)
        if self.metric is None:
            self._make(classes)
        if len(target):
            super().update(output, target, rows)

    def result(self) -> Any:
        try:
            return super().result()
        except ValueError:  # too few rows as yet
            return math.nan

    def state_dict(self) -> dict[str, Any]:
        return {} if self.metric is None else {**super().state_dict(), "classes": self._classes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reset()
        if state:
            self._make(state["classes"])
            self._load_parts(state)


class Function(Observer):
    """A function of (output, target) that returns a mean over rows, or a dict of such."""

    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        super().__init__(function)
        self.reset()

    def for_training(self) -> "Observer":
        return Function(self.metric)

    def reset(self) -> None:
        self._totals: dict[str, float] = {}
        self._rows = 0

    def update(self, output: Any, target: Any, rows: int) -> None:
        value = self.metric(output, target)
        for name, mean in value.items() if isinstance(value, Mapping) else [("", value)]:
            total = float(torch.as_tensor(mean, dtype=torch.float64).mean()) * rows
            self._totals[name] = self._totals.get(name, 0.0) + total
        self._rows += rows

    def result(self) -> Any:
        means = {name: total / self._rows for name, total in self._totals.items()}
        return means.get("", means)

    def state_dict(self) -> dict[str, Any]:
        return {"totals": dict(self._totals), "rows": self._rows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._totals, self._rows = dict(state["totals"]), state["rows"]


_SCORES = {
    "precision": "Precision",
    "recall": "Recall",
    "f1_score": "F1Score",
    "auc": "AUROC",
    "r2_score": "R2Score",
    "mean_iou": "JaccardIndex",
}
_ACCURACIES = ("accuracy", "acc", "categorical_accuracy", "sparse_categorical_accuracy")
_TOP_FIVE = ("top_k_categorical_accuracy", "sparse_top_k_categorical_accuracy", "top_5_accuracy")
_ROOTS = ("root_mean_squared_error", "rmse")
_NAMES = (
    *(*_ACCURACIES, "binary_accuracy", *_TOP_FIVE, *_ROOTS),
    *(*_SCORES, "f1", "perplexity", *losses.NAMED),
)


def _is_torchmetric(given: Any, *kinds: str) -> bool:
    library = sys.modules.get("torchmetrics")  # the user has imported it, if this is one
    return library is not None and isinstance(given, tuple(getattr(library, k) for k in kinds))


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


def _named(given: str, convention: Convention, ignored: int) -> Additive | Observer:
    name = losses.canonical(given, _NAMES)
    if top := re.fullmatch(r"top_([1-9]\d*)_accuracy", name):
        return Accuracy(convention, ignored, int(top[1]))
    require_one_of("metrics", name, (*_NAMES, *losses.SHORT_NAMES))
    if name == "binary_accuracy":
        return Accuracy(convention._replace(is_binary=True), ignored)
    if name in _ACCURACIES or name in _TOP_FIVE:
        if "categorical" in name:
            convention = convention._replace(is_binary=False)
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


def build(given: Any, convention: Convention, ignored: int) -> tuple[str, Additive | Observer]:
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
    is_object = _is_torchmetric(given, "Metric", "MetricCollection")
    if is_object:
        return name, Observer(given)
    target_checks.require_output_then_target("metrics", given)
    return name, Function(given)
