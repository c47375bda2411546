"""Reconciles targets with outputs, or says why they do not match."""

from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core.torch_private import has_values

IGNORED = -100


def describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, list) and value and isinstance(value[0], str):
        return f"text such as {value[0]!r}"
    return "missing" if value is None else f"a {type(value).__name__}"


def require_tensor(value: Any, role: str) -> Tensor:
    if isinstance(value, Tensor):
        return value
    remedy = {
        "target": "Pass y as numbers, or write the loss or metric as a function.",
        "output": "For several outputs, give a list or dict of losses, with None to skip one.",
    }
    raise ValueError(f"The {role} is {describe(value)}, but one tensor is needed. {remedy[role]}")


def like(output: Tensor, target: Tensor) -> Tensor:
    """`target` in the output's shape and type. Only axes of length 1 may differ."""
    if target.shape != output.shape:
        if [n for n in target.shape[1:] if n != 1] != [n for n in output.shape[1:] if n != 1] or (
            target.numel() != output.numel()
        ):
            raise ValueError(
                f"The output has shape {tuple(output.shape)} but the target has shape "
                f"{tuple(target.shape)}. They must match; class numbers need 'crossentropy'."
            )
        target = target.reshape(output.shape)
    return target.to(output.dtype)


def without_broadcasting(output: Any, target: Any) -> Any:
    """For the user's functions: (N,) against (N, 1) would silently become (N, N)."""
    if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
        return target
    is_column = output.shape == (*target.shape, 1) or target.shape == (*output.shape, 1)
    return target.reshape(output.shape) if is_column else target


def is_binary(output: Tensor, axis: int) -> bool:
    return output.ndim == 1 or output.shape[axis] == 1


def binary_labels(output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Labels from 0 to 1 in the output's shape, and which of them count."""
    target = like(output, target)
    counts = target != IGNORED
    labels = torch.where(counts, target, 0)
    if has_values(labels) and labels.numel():
        low, high = torch.aminmax(labels)
        if low < 0 or high > 1:
            raise ValueError(
                f"The label {float(low if low < 0 else high):g} is out of range: one logit stands "
                "for two classes, 0 and 1. For more classes, give the module one output for each."
            )
    return labels, counts


def class_numbers(output: Tensor, target: Tensor, axis: int, ignored: int = IGNORED) -> Tensor:
    """int64 labels in the output's shape without its class axis."""
    classes = output.shape[axis]
    shape = [n for at, n in enumerate(output.shape) if at != axis % output.ndim]
    if list(target.shape) != shape:
        if [n for n in target.shape if n != 1] != [n for n in shape if n != 1]:
            raise ValueError(
                f"The output has shape {tuple(output.shape)} with classes on axis {axis}, so the "
                f"labels need shape {tuple(shape)}, but have {tuple(target.shape)}. If the classes "
                "are on the last axis, pass class_axis=-1 to compile and use a named loss."
            )
        target = target.reshape(shape)
    labels = target.long()
    if target.is_floating_point():  # a fraction or NaN becomes a label out of range
        labels = torch.where(labels == target, labels, classes)
    if has_values(labels) and labels.numel():
        low, high = torch.aminmax(labels)
        if low < 0 or high >= classes:
            wrong = target[((labels < 0) | (labels >= classes)) & (labels != ignored)]
            if wrong.numel():
                raise ValueError(
                    f"The label {wrong[0].item()} is out of range: the output has {classes} "
                    f"classes, so labels are whole numbers from 0 to {classes - 1}, or {ignored} "
                    "to be ignored."
                )
    return labels


def weighted_sum(losses: Tensor, weight: Tensor | None) -> Tensor:
    """Sample weights multiply the losses of rows, or of positions in them."""
    if weight is None:
        return losses.sum()
    while weight.ndim > 1 and weight.shape[-1] == 1:
        weight = weight.squeeze(-1)
    if weight.shape != losses.shape[: weight.ndim]:
        raise ValueError(
            f"sample_weight has shape {tuple(weight.shape)}, but the losses have shape "
            f"{tuple(losses.shape)}. Give one weight for each row."
        )
    return (losses * weight.reshape(*weight.shape, *[1] * (losses.ndim - weight.ndim))).sum()
