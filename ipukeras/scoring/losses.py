"""Losses as terms: a sum over a micro-batch, and a denominator known before the forward pass."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ipukeras.compiler_core import Number, Numbers, has_values, require_one_of, safe_divide, trees
from ipukeras.logged import log_weighted
from ipukeras.scoring import target_checks
from ipukeras.scoring.reductions import ROWS, SUM, Reduction, candidates
from ipukeras.scoring.target_checks import IGNORED, require_tensor, weighted_sum

Pointwise = Callable[[Tensor, Tensor], Tensor]
SINGLE = ""  # the name of a loss's only term
_FEW_LABELS = 256
_LANES = 16  # floats in the widest vectors of a CPU


def as_tensors(output: Any, target: Any) -> tuple[Tensor, Tensor]:
    """Returns both with at least one axis, or says what they are in place of tensors."""
    if isinstance(output, Tensor) and isinstance(target, Tensor) and output.ndim and target.ndim:
        return output, target
    return require_tensor(output, "output"), require_tensor(target, "target")


def are_plain_classes(output: Tensor, target: Tensor) -> bool:
    """Whether they are a table of scores and a class number for each row, as torch takes them."""
    is_table = output.ndim == 2 and output.shape[1] > 1
    return is_table and target.dtype is torch.int64 and target.shape == output.shape[:1]


def _is_at_hand(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.is_cpu and not torch.compiler.is_dynamo_compiling()


def are_few(labels: Tensor) -> bool:
    """Whether Python would count through them before torch had started its operators."""
    return _is_at_hand(labels) and labels.ndim == 1 and labels.shape[0] <= _FEW_LABELS


class Loss:
    """Scores one output against one target."""

    is_builtin = True  # it needs plain tensors, and splits exactly
    divides = True  # False for reduction="sum", whose denominator only serves the logs
    is_binary = False  # each output is a yes or no of its own
    takes_logits = True
    takes_classes = False  # its targets are classes, which may be given as text
    bears_no_labels = False  # without any its gradient is zero, as that of torch's own is
    applies_activation = False  # it applies a sigmoid or a softmax of its own

    @property
    def activation(self) -> str | None:
        """What turns the outputs into predictions: "none", "sigmoid" or "softmax", if known."""
        if self.is_binary:
            return "sigmoid" if self.takes_logits else "none"
        if not self.takes_logits:
            return "none"
        return "softmax" if self.takes_classes else None

    def denominators(self, x: Any, target: Any) -> Numbers:
        is_ready = isinstance(target, Tensor) and target.ndim > 0
        return {SINGLE: self.count(target if is_ready else require_tensor(target, "target"))}

    def sums(self, output: Any, x: Any, target: Any, weight: Tensor | None) -> dict[str, Tensor]:
        output, target = as_tensors(output, target)
        if weight is None:
            return {SINGLE: self.summed(output, target)}
        return {SINGLE: weighted_sum(self.each(output, target), weight)}

    def summed(self, output: Tensor, target: Tensor) -> Tensor:
        return self.each(output, target).sum()

    def count(self, target: Tensor) -> Number:
        return target.numel() if self.divides else len(target)

    def each(self, output: Tensor, target: Tensor) -> Tensor:
        """Losses with rows on axis 0, which add up to the term's sum."""
        raise NotImplementedError


class Elementwise(Loss):
    def __init__(self, function: Pointwise, takes_logits: bool = False) -> None:
        self.function, self.takes_logits = function, takes_logits

    def each(self, output: Tensor, target: Tensor) -> Tensor:
        is_alike = (target.shape, target.dtype) == (output.shape, output.dtype)
        return self.function(output, target if is_alike else target_checks.like(output, target))


class AlongAxis(Loss):
    """One loss for each vector on `axis`."""

    def __init__(self, function: Callable[[Tensor, Tensor, int], Tensor], axis: int) -> None:
        self.function, self.axis = function, axis
        self.applies_activation = function is _divergence

    def count(self, target: Tensor) -> Number:
        return target.numel() // target.shape[self.axis]

    def each(self, output: Tensor, target: Tensor) -> Tensor:
        return self.function(output, target_checks.like(output, target), self.axis)


def _count_labels(target: Tensor) -> Number:
    if are_few(target):
        return target.shape[0] - target.tolist().count(IGNORED)
    if _is_at_hand(target) and target.dtype is torch.int64:
        return int(np.count_nonzero(target.numpy() != IGNORED))
    return (target != IGNORED).sum() if target.dtype.is_signed else target.numel()


class BinaryCrossEntropy(Loss):
    is_binary = applies_activation = takes_classes = True

    def count(self, target: Tensor) -> Number:
        return _count_labels(target)

    def each(self, output: Tensor, target: Tensor) -> Tensor:
        labels, counts = target_checks.binary_labels(output, target)
        losses = functional.binary_cross_entropy_with_logits(output, labels, reduction="none")
        # A compiled step cannot raise, so it refuses the update instead.
        return torch.where((labels < 0) | (labels > 1), math.nan, losses * counts)


class BinaryFocal(BinaryCrossEntropy):
    """With Keras's default power of 2 (Lin et al., 2017)."""

    def each(self, output: Tensor, target: Tensor) -> Tensor:
        labels, chances = target_checks.binary_labels(output, target)[0], output.sigmoid()
        missed = labels * (1 - chances) + (1 - labels) * chances
        return missed**2 * super().each(output, target)


class Dice(Loss):
    """One loss for each row. Keras's is one for the batch, which could not be split.

    Masks of class numbers are scored by a softmax over the classes, and others by a sigmoid.
    """

    is_binary = applies_activation = takes_classes = True

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def count(self, target: Tensor) -> Number:
        return len(target)

    def each(self, output: Tensor, target: Tensor) -> Tensor:
        if target_checks.are_class_numbers(output, target, self.axis):
            numbers = target_checks.class_numbers(output, target, self.axis)[..., None]
            chances = output.softmax(self.axis).movedim(self.axis, -1) * (numbers != IGNORED)
            labels = numbers == torch.arange(chances.shape[-1], device=numbers.device)
            is_wrong = (numbers != IGNORED) & ~labels.any(-1, keepdim=True)
            chances = torch.where(is_wrong, math.nan, chances)  # a compiled step cannot raise
        else:
            labels, counts = target_checks.binary_labels(output, target)
            chances = output.sigmoid() * counts
        chances, labels = (each.reshape(len(output), -1) for each in (chances, labels))
        return 1 - 2 * (chances * labels).sum(1) / ((chances + labels).sum(1) + 1e-7)


class CrossEntropy(Loss):
    """Takes class numbers or probabilities, and a single logit as two classes."""

    applies_activation = takes_classes = True

    def __init__(self, axis: int, ignored: int = IGNORED) -> None:
        self.axis, self.ignored = axis, ignored

    def count(self, target: Tensor) -> Number:
        return _count_labels(target) if self.ignored == IGNORED else (target != self.ignored).sum()

    def summed(self, output: Tensor, target: Tensor) -> Tensor:
        if target.is_cpu and self.axis in (1, -1) and are_plain_classes(output, target):
            try:
                return self._of_numbers(output, target, "sum")
            except IndexError:
                pass  # our own check below names the label
        if target.shape == output.shape or target_checks.is_binary(output, self.axis):
            return self.each(output, target).sum()
        labels = target_checks.class_numbers(output, target, self.axis, self.ignored)
        return self._of_numbers(output, labels, "sum")

    def each(self, output: Tensor, target: Tensor) -> Tensor:
        if target_checks.is_binary(output, self.axis):
            return BinaryCrossEntropy().each(output, target)
        if target.shape == output.shape:
            # The denominator cannot know that this target is dense, so it counts every class.
            classes = output.shape[self.axis]
            return -(output.log_softmax(self.axis) * target).sum(self.axis) * classes
        labels = target_checks.class_numbers(output, target, self.axis, self.ignored)
        return self._of_numbers(output, labels, "none").view_as(labels)

    def _of_numbers(self, output: Tensor, labels: Tensor, reduction: str) -> Tensor:
        if output.ndim > 2 and self.axis != 1:
            output = output.movedim(self.axis, -1).reshape(-1, output.shape[self.axis])
            labels = labels.reshape(-1)
        is_narrow = output.ndim == 2 and output.shape[1] < _LANES and len(labels) >= _FEW_LABELS
        if is_narrow and reduction == "sum" and _is_at_hand(output):
            # Few classes would leave most of a vector empty, so the rows go side by side.
            output, labels = output.T[None], labels[None]
        return functional.cross_entropy(
            output, labels, reduction=reduction, ignore_index=self.ignored
        )


class Focal(CrossEntropy):
    """With Keras's default power of 2 and factor of 0.25."""

    summed = Loss.summed

    def each(self, output: Tensor, target: Tensor) -> Tensor:
        if target_checks.is_binary(output, self.axis):
            return 0.25 * BinaryFocal().each(output, target)
        if target.shape != output.shape:
            losses = super().each(output, target)
            return 0.25 * (-losses).expm1() ** 2 * losses
        logs = output.log_softmax(self.axis)
        return -0.25 * (logs.expm1() ** 2 * logs * target).sum(self.axis) * output.shape[self.axis]


class TorchLoss(Loss):
    """One of torch's loss modules, called without its reduction."""

    def __init__(self, module: Any) -> None:
        self.module, self._kind = module, _torch_kind(module)
        self.divides = module.reduction != "sum"
        self.is_binary = self._kind in _BINARY
        self.takes_logits = self._kind not in _ON_VALUES
        self.applies_activation = self._kind in _ON_LOGITS
        self.takes_classes = self.is_binary or self._kind in _OF_CLASSES

    def count(self, target: Tensor) -> Number:
        if self._kind is nn.MultiLabelSoftMarginLoss and self.divides:
            return target.numel() // target.shape[-1]
        is_per_row = self._kind in _PER_ROW or self.module.reduction == "batchmean"
        return len(target) if is_per_row else super().count(target)

    def each(self, output: Tensor, target: Tensor) -> Tensor:
        takes_classes = self._kind in (nn.MultiMarginLoss, nn.MultiLabelMarginLoss)
        is_ready = takes_classes or (target.shape, target.dtype) == (output.shape, output.dtype)
        return self._call(output, target if is_ready else target_checks.like(output, target))

    def _call(self, output: Tensor, target: Tensor, reduction: str = "none") -> Tensor:
        if has_values(output):  # another thread may be using the same loss
            twin = object.__new__(type(self.module))
            vars(twin).update(vars(self.module), reduction=reduction)
            return twin(output, target)
        own, self.module.reduction = self.module.reduction, reduction
        try:
            return self.module(output, target)
        finally:
            self.module.reduction = own


class TorchClassLoss(TorchLoss):
    """`CrossEntropyLoss` and `NLLLoss`, whose mean is over the weights of the labels that count."""

    def __init__(self, module: Any, axis: int) -> None:
        super().__init__(module)
        self.axis = axis

    def _is_dense(self, target: Tensor) -> bool:
        has_classes = target.ndim > 1 and target.shape[self.axis] == len(self.module.weight)
        return target.is_floating_point() and has_classes

    def count(self, target: Tensor) -> Number:
        weight = self.module.weight
        if not self.divides:
            return len(target)
        if weight is not None and self._is_dense(target):
            return target.numel()
        labels = target.long()
        counts = labels != self.module.ignore_index
        if weight is None:
            return counts.sum()
        return (weight.to(labels.device)[labels.clamp(0, len(weight) - 1)] * counts).sum()

    def summed(self, output: Tensor, target: Tensor) -> Tensor:
        if target.is_cpu and self.axis in (1, -1) and are_plain_classes(output, target):
            with contextlib.suppress(IndexError):  # `each` names the label
                return self._call(output, target, "sum")
        return self.each(output, target).sum()

    def each(self, output: Tensor, target: Tensor) -> Tensor:
        if target.shape != output.shape or self._kind is nn.NLLLoss:
            ignored = self.module.ignore_index
            labels = target_checks.class_numbers(output, target, self.axis, ignored)
            return self._call(output.movedim(self.axis, 1), labels)
        if self.module.weight is not None and not target.is_floating_point():
            raise ValueError("With class weights, one-hot targets must be floats.")
        output, target = output.movedim(self.axis, 1), target.movedim(self.axis, 1)
        losses = self._call(output, target.to(output.dtype))
        return losses * output.shape[1] if self.divides else losses


class Terms(Loss):
    """A loss or module that declares its terms through `loss_denominators(x, y)`."""

    is_builtin = False

    def __init__(self, owner: Any, function: Callable[[Any, Any], Any]) -> None:
        self.owner, self.function = owner, function

    def denominators(self, x: Any, target: Any) -> Numbers:
        return dict(self.owner.loss_denominators(x, target))

    def sums(self, output: Any, x: Any, target: Any, weight: Tensor | None) -> dict[str, Tensor]:
        sums = self.function(output, target)
        if not isinstance(sums, Mapping):
            raise ValueError(
                f"With loss_denominators, the loss must be a dict of sums, but it is "
                f"{target_checks.describe(sums)}."
            )
        if weight is not None and any(total.ndim == 0 for total in sums.values()):
            raise ValueError("Sample weights need each term to hold one sum for each row.")
        return {name: weighted_sum(total, weight) for name, total in sums.items()}


class Mean(Loss):
    """Any other loss, or a dict of such. Before a batch is split, its `reduction` is measured."""

    is_builtin = False

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.reduction: Reduction | None = None
        self.is_mean_over_labels = False  # by what its library says of it
        self.is_shifted = False  # whether the first label of each row is left out
        self.divides = getattr(function, "reduction", None) != "sum"
        # Not `in`, since a metric object may answer `==` with another metric.
        self._is_binary_function = any(function is each for each in _BINARY_FUNCTIONS)
        self.is_binary = self._is_binary_function
        self.takes_classes = any(function is each for each in _CLASS_LOSSES)
        self.applies_activation = function is functional.binary_cross_entropy_with_logits
        self.takes_logits = function is not functional.binary_cross_entropy

    def shifted(self) -> "Mean":
        """A twin that leaves out each row's first label. TorchDynamo cannot follow `copy`."""
        twin = type(self)(self.function)
        twin.reduction, twin.bears_no_labels = self.reduction, self.bears_no_labels
        twin.is_mean_over_labels = self.is_mean_over_labels
        twin.is_binary, twin.is_shifted = self.is_binary, True
        return twin

    def guess(self, target: Any) -> Reduction:
        """For a whole batch, where it only weighs the batch in the epoch's logs."""
        if not self.divides:
            return SUM
        if not (isinstance(target, Tensor) and target.dtype is torch.int64 and target.ndim):
            return ROWS
        is_shifted = self.is_shifted and target.ndim > 1
        return Reduction("labels", 0, ignored_label(self.function), is_shifted)

    @property
    def activation(self) -> str | None:
        return "none" if any(self.function is f for f in _ERROR_FUNCTIONS) else super().activation

    def candidates(self, x: Any, target: Any) -> list[Reduction]:
        """Returns all that it may be a mean over."""
        found = candidates(x, target, ignored_label(self.function))
        if self.is_mean_over_labels:
            return [each for each in found if each.leaf < 0 or each.ignored == IGNORED]
        return found

    def denominators(self, x: Any, target: Any) -> Numbers:
        return {SINGLE: (self.reduction or self.guess(target)).denominator(x, target)}

    def call(self, output: Any, target: Any, x: Any = None, weight: Tensor | None = None) -> Any:
        """Calls the function. Only torch's own, which would fail, get the target's type changed."""
        is_mse = self.function is functional.mse_loss and isinstance(target, Tensor)
        is_mse = is_mse and isinstance(output, Tensor) and output.shape == target.shape
        if self._is_binary_function or is_mse:
            target = target_checks.like(*as_tensors(output, target))
        return self.function(output, target)

    def values(
        self, output: Any, x: Any, target: Any, weight: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Scalars that add up to the loss."""
        found = self.call(output, target, x, weight)
        terms = dict(found) if isinstance(found, Mapping) and found else {SINGLE: found}
        if not all(isinstance(term, Tensor) for term in terms.values()):
            raise ValueError(
                f"The loss is {target_checks.describe(found)}, but must be a tensor, or a dict of "
                "tensors to add up."
            )
        terms = {name: self._reduced(term, x, target) for name, term in terms.items()}
        if any(tensor.requires_grad for tensor in trees.flatten(output)[0]):
            require_gradient(total_of(terms))
        return terms

    def _reduced(self, value: Tensor, x: Any, target: Any) -> Tensor:
        guess = self.guess(target)
        if guess.kind == "labels" and value.ndim and value.numel() == target.numel():
            return safe_divide(value.sum(), guess.denominator(x, target))
        return value.mean() if self.divides else value.sum()

    def total(
        self, output: Any, x: Any, target: Any, weight: Tensor | None, whole: Number
    ) -> Tensor:
        """This part's sum. `whole` is the update's denominator."""
        reduction = self.reduction or self.guess(target)
        count = reduction.denominator(x, target)
        factor = count if reduction.kind != "sum" else whole if self.divides else 1
        terms = self.values(output, x, target, weight)
        if isinstance(count, Tensor):  # the mean of nothing is NaN, and so is its gradient
            is_empty = (
                has_values(count) and (count.is_cpu or not self.bears_no_labels) and count == 0
            )
            terms = {
                name: term.new_zeros(()) if is_empty else torch.where(count != 0, term, 0)
                for name, term in terms.items()
            }
        for name, term in terms.items():
            if name != SINGLE:
                log_weighted(name, safe_divide(term.detach() * factor, count), count)
        total = total_of(terms)
        return (total * factor).to(total.dtype)

    def weighted_total(
        self, output: Any, x: Any, target: Any, weight: Tensor | None, whole: Number
    ) -> Tensor:
        if weight is None:
            return self.total(output, x, target, None, whole)
        weight = require_tensor(weight, "sample_weight")
        if trees.count_rows(x) != len(weight):  # such as the nodes of graphs
            x = None
        rows = [trees.take_rows((output, x, target), at, at + 1) for at in range(len(weight))]
        totals = [self.total(o, given, t, None, whole) for o, given, t in rows]
        return weighted_sum(torch.stack(totals), weight)


class Computed(Mean):
    """A model's own `compute_loss`, which applies the sample weights itself."""

    def call(self, output: Any, target: Any, x: Any = None, weight: Tensor | None = None) -> Any:
        return self.function(x, target, output, weight)

    weighted_total = Mean.total


def total_of(terms: Mapping[str, Tensor]) -> Tensor:
    first, *others = terms.values()
    return sum(others, first)


def require_gradient(loss: Tensor) -> None:
    """A constant zero is how a loss says that a batch has nothing for it."""
    if torch.is_grad_enabled() and not loss.requires_grad and (not has_values(loss) or loss.any()):
        raise ValueError(
            "The loss has no gradient, so it would train nothing. Look for argmax, detach, no_grad "
            "or NumPy between the trainable weights and the loss."
        )


def ignored_label(loss: Any) -> int:
    label = getattr(loss, "ignore_index", None)
    return IGNORED if label is None else label


def _signs(target: Tensor) -> Tensor:
    return torch.where(target > 0, 1, -1)


def _log_cosh(output: Tensor, target: Tensor) -> Tensor:
    error = output - target
    return error + functional.softplus(-2 * error) - math.log(2)


def _categorical_hinge(output: Tensor, target: Tensor, axis: int) -> Tensor:
    return (((1 - target) * output).amax(axis) - (target * output).sum(axis) + 1).relu()


def _divergence(output: Tensor, target: Tensor, axis: int) -> Tensor:
    return functional.kl_div(output.log_softmax(axis), target, reduction="none").sum(axis)


def _elementwise(function: Pointwise, takes_logits: bool) -> Callable[[int], Loss]:
    return lambda class_axis: Elementwise(function, takes_logits)


_ON_ERRORS: dict[str, Pointwise] = {
    "mean_squared_error": lambda o, t: functional.mse_loss(o, t, reduction="none"),
    "mean_absolute_error": lambda o, t: (o - t).abs(),
    "mean_absolute_percentage_error": lambda o, t: 100 * (o - t).abs() / t.abs().clamp_min(1e-7),
    "mean_squared_logarithmic_error": lambda o, t: (
        (o.clamp_min(1e-7).log1p() - t.clamp_min(1e-7).log1p()) ** 2
    ),
    "huber": lambda o, t: functional.huber_loss(o, t, reduction="none"),
    "log_cosh": _log_cosh,
}
_ON_SCORES: dict[str, Pointwise] = {
    "poisson": lambda o, t: functional.poisson_nll_loss(o, t, reduction="none"),
    "hinge": lambda o, t: (1 - o * _signs(t)).relu(),
    "squared_hinge": lambda o, t: (1 - o * _signs(t)).relu() ** 2,
}
NAMED: dict[str, Callable[[int], Loss]] = {
    **{name: _elementwise(function, False) for name, function in _ON_ERRORS.items()},
    **{name: _elementwise(function, True) for name, function in _ON_SCORES.items()},
    "binary_crossentropy": lambda _: BinaryCrossEntropy(),
    "crossentropy": CrossEntropy,
    "categorical_crossentropy": CrossEntropy,
    "sparse_categorical_crossentropy": CrossEntropy,
    "binary_focal_crossentropy": lambda _: BinaryFocal(),
    "categorical_focal_crossentropy": Focal,
    "categorical_hinge": lambda axis: AlongAxis(_categorical_hinge, axis),
    "dice": Dice,
    "kl_divergence": lambda axis: AlongAxis(_divergence, axis),
    "cosine_similarity": lambda axis: AlongAxis(
        lambda o, t, at: -functional.cosine_similarity(o, t, at), axis
    ),
}
SHORT_NAMES = {
    "mse": "mean_squared_error",
    "mae": "mean_absolute_error",
    "mape": "mean_absolute_percentage_error",
    "msle": "mean_squared_logarithmic_error",
    "bce": "binary_crossentropy",
    "ce": "crossentropy",
    "cross_entropy": "crossentropy",
    "kld": "kl_divergence",
    "log_cosh_error": "log_cosh",
}
_ON_VALUES = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.BCELoss)
_BINARY = (nn.BCELoss, nn.BCEWithLogitsLoss, nn.MultiLabelSoftMarginLoss)
_BINARY_FUNCTIONS = (functional.binary_cross_entropy, functional.binary_cross_entropy_with_logits)
_ERROR_FUNCTIONS = (
    functional.mse_loss,
    functional.l1_loss,
    functional.smooth_l1_loss,
    functional.huber_loss,
)
_PER_ROW = (nn.MultiLabelSoftMarginLoss, nn.MultiMarginLoss, nn.MultiLabelMarginLoss)
_OTHER_ELEMENTWISE = (nn.KLDivLoss, nn.PoissonNLLLoss, nn.SoftMarginLoss, nn.HingeEmbeddingLoss)
_ON_LOGITS = (nn.CrossEntropyLoss, nn.BCEWithLogitsLoss, nn.MultiLabelSoftMarginLoss)
_OF_CLASSES = (nn.CrossEntropyLoss, nn.NLLLoss, nn.MultiMarginLoss, nn.SoftMarginLoss)
_CLASS_LOSSES = {functional.cross_entropy: nn.CrossEntropyLoss, functional.nll_loss: nn.NLLLoss}


def _torch_kind(loss: Any) -> type | None:
    """The loss of torch's that this is, or whose `forward` it inherits."""
    known: Any = (*_CLASS_LOSSES.values(), *_ON_VALUES, *_BINARY, *_PER_ROW, *_OTHER_ELEMENTWISE)
    forward = getattr(type(loss), "forward", None)
    return next((kind for kind in known if forward is kind.forward), None)


def _as_module(loss: Any) -> Any:
    """A `partial` of one of torch's class losses becomes the module, whose denominator is known."""
    if isinstance(loss, functools.partial) and not loss.args:
        for function, kind in _CLASS_LOSSES.items():
            if loss.func is function:
                return kind(**loss.keywords)
    return loss


def canonical(name: str, known: Any) -> str:
    """Keras has "MeanSquaredError" and "MSE" as well as "mean_squared_error"."""
    spellings = {key.replace("_", ""): key for key in (*known, *SHORT_NAMES)}
    key = spellings.get(name.lower().replace("_", ""), name)
    return SHORT_NAMES.get(key, key)


def build(given: Any, class_axis: int) -> Loss:
    if isinstance(given, str):
        name = canonical(given, NAMED)
        require_one_of("loss", name, (*NAMED, *SHORT_NAMES))
        return NAMED[name](class_axis)
    if isinstance(given, type) or not callable(given):
        raise TypeError(
            f"loss={given!r} must be a name, a loss object such as nn.MSELoss(), or a function "
            "of (output, target)."
        )
    target_checks.require_output_then_target("loss", given)
    if hasattr(given, "loss_denominators"):
        return Terms(given, given)
    given = _as_module(given)
    if (kind := _torch_kind(given)) is None:
        return Mean(given)
    is_of_classes = kind in _CLASS_LOSSES.values()
    return TorchClassLoss(given, class_axis) if is_of_classes else TorchLoss(given)
