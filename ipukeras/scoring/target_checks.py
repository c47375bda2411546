"""Reconciles targets with outputs, or says why they do not match."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ipukeras import integrations
from ipukeras.compiler_core import Rows, checked_labels, has_values, waits

IGNORED = -100


def describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, list) and value and isinstance(value[0], str):
        return f"text such as {value[0]!r}"
    if isinstance(value, Rows):
        has_gaps = any(row is None for row in value)
        return "a list that holds None" if has_gaps else "a list of rows, not stacked into an array"
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)}"
    return "missing" if value is None else f"a {type(value).__name__}"


def require_tensor(value: Any, role: str) -> Tensor:
    if isinstance(value, Tensor):
        return value if value.ndim else value[None]  # `squeeze()` drops the axis of a single row
    remedy = {
        "sample_weight": "Give one number for each row.",
        "target": "Pass y as numbers, or write the loss or metric as a function.",
        "output": "For several outputs, give a list or dict of losses, with None to skip one.",
    }
    raise ValueError(f"The {role} is {describe(value)}, but one tensor is needed. {remedy[role]}")


def require_output_then_target(argument: str, function: Any) -> None:
    """Keras and scikit-learn put the target first, which would go unnoticed."""
    if integrations.takes_target_first(function):
        raise TypeError(
            f"{argument}: {type(function).__name__} is Keras's own, and would read its arguments "
            "in another order. Give its name as a string, or torch's equivalent."
        )
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except (TypeError, ValueError):  # a built-in
        return
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names = [each.name for each in positional if each.default is each.empty]
    if len(names) > 2 or names[:1] == ["y_true"]:
        name = getattr(function, "__name__", type(function).__name__)
        raise TypeError(
            f"{argument}: {name} takes ({', '.join(names)}), but will be called with (output, "
            "target). Wrap it in a function of those two."
        )


def _require_same_rows(output: Tensor, target: Tensor) -> None:
    if output.shape[:1] != target.shape[:1]:
        raise ValueError(
            f"The output has shape {tuple(output.shape)} but the target has shape "
            f"{tuple(target.shape)}. Both need one entry for each row of x, on axis 0."
        )


def like(output: Tensor, target: Tensor) -> Tensor:
    """`target` in the output's shape and type. Only axes of length 1 may differ."""
    if target.shape != output.shape:
        if [n for n in target.shape[1:] if n != 1] != [n for n in output.shape[1:] if n != 1] or (
            target.numel() != output.numel()
        ):
            _require_same_rows(output, target)
            raise ValueError(
                f"The output has shape {tuple(output.shape)} but the target has shape "
                f"{tuple(target.shape)}. They must match; class numbers need 'crossentropy'."
            )
        target = target.reshape(output.shape)
    return target.to(output.dtype)


def matched(output: Any, target: Any) -> Any:
    """Returns `target` in the output's shape, if the two have equally many entries."""
    are_tensors = isinstance(output, Tensor) and isinstance(target, Tensor)
    return (
        target.reshape(output.shape) if are_tensors and target.numel() == output.numel() else target
    )


def is_binary(output: Tensor, axis: int) -> bool:
    if output.ndim > 1 and not -output.ndim < axis < output.ndim:
        raise ValueError(f"class_axis={axis} is not an axis of classes in {describe(output)}.")
    return output.ndim == 1 or output.shape[axis] == 1


def are_class_numbers(output: Tensor, target: Tensor, axis: int) -> bool:
    """Whether the target has one number where the output has several scores."""
    return not is_binary(output, axis) and target.numel() * output.shape[axis] == output.numel()


def binary_labels(output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Labels from 0 to 1 in the output's shape, and which of them count."""
    target = like(output, target)
    counts = target != IGNORED
    labels = torch.where(counts, target, 0)
    if has_values(labels) and labels.numel():
        low, high = torch.aminmax(labels)
        waits.require(
            ~((low < 0) | (high > 1)),
            lambda: ValueError(
                f"The label {float(low if low < 0 else high):g} is out of range: one logit stands "
                "for two classes, 0 and 1. For more classes, give the module one output for each."
            ),
        )
    return labels, counts


def class_numbers(output: Tensor, target: Tensor, axis: int, ignored: int = IGNORED) -> Tensor:
    """int64 labels in the output's shape without its class axis."""
    classes = output.shape[axis]
    shape = [n for at, n in enumerate(output.shape) if at != axis % output.ndim]
    if list(target.shape) != shape:
        if [n for n in target.shape if n != 1] != [n for n in shape if n != 1]:
            _require_same_rows(output, target)
            raise ValueError(
                f"The output has shape {tuple(output.shape)} with classes on axis {axis}, so the "
                f"labels need shape {tuple(shape)}, but have {tuple(target.shape)}. If the classes "
                "are on the last axis, pass class_axis=-1 to compile."
            )
        target = target.reshape(shape)
    labels = target.long()
    if target.is_floating_point():  # a fraction or NaN becomes a label out of range
        labels = torch.where(labels == target, labels, classes)
    return checked_labels(labels, target, classes, ignored)


def gaps(target: Any, weight: Any) -> Tensor | None:
    """Where a target is NaN and has no weight, which would otherwise make every sum NaN."""
    if not (
        isinstance(target, Tensor) and isinstance(weight, Tensor) and target.is_floating_point()
    ):
        return None
    while weight.ndim > 1 and weight.shape[-1] == 1:
        weight = weight.squeeze(-1)
    if weight.shape != target.shape[: weight.ndim]:
        return None
    return target.isnan() & (weight == 0).reshape(*weight.shape, *[1] * (target.ndim - weight.ndim))


def other_one_hot_axis(axis: int, output: Any, target: Any) -> int | None:
    """Returns the axis along which sequences or masks are one-hot, if that is not `axis`."""
    if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
        return None
    if target.ndim < 3 or target.shape != output.shape or is_binary(output, axis):
        return None

    def adds_up(along: int) -> bool:
        sums = target.float().sum(along)
        return bool((((sums - 1).abs() < 1e-2) | (sums == 0)).all())

    return None if adds_up(axis) else next(filter(adds_up, (-1, 1)), None)


def weighted_sum(losses: Tensor, weight: Tensor | None) -> Tensor:
    """Sample weights multiply the losses of rows, or of positions in them."""
    if weight is None:
        return losses.sum()
    weight = require_tensor(weight, "sample_weight")
    while weight.ndim > 1 and weight.shape[-1] == 1:
        weight = weight.squeeze(-1)
    if weight.shape != losses.shape[: weight.ndim]:
        raise ValueError(
            f"sample_weight has shape {tuple(weight.shape)}, but the losses have shape "
            f"{tuple(losses.shape)}. Give one weight for each row."
        )
    return (losses * weight.reshape(*weight.shape, *[1] * (losses.ndim - weight.ndim))).sum()
