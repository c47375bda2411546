"""What torch's functions give on logits that have not been computed.

A rule returns other such logits, a real result, or None if it needs the real logits.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core.logits.head_call import Logits
from ipukeras.compiler_core.padding.packed import Rule, rule
from ipukeras.compiler_core.utils import torch_private
from ipukeras.compiler_core.utils.labels import checked_labels

_RULES: dict[str, Rule] = {}  # each takes the function, the logits, and its other arguments
_rule = functools.partial(rule, rules=_RULES)


def apply(name: str, func: Any, x: Logits, args: Any, kwargs: Any) -> Logits | Tensor | None:
    if (found := _RULES.get(name)) is None or "out" in kwargs:
        return None
    try:
        inspect.signature(found).bind(func, x, *args, **kwargs)
    except TypeError:  # an argument that the rule does not know
        return None
    x = x._replace(requires_grad=x.requires_grad and torch.is_grad_enabled())
    return found(func, x, *args, **kwargs)


def _is_plain(tensor: Any, dtype: torch.dtype, x: Logits) -> bool:
    if not isinstance(tensor, Tensor) or (tensor.dtype, tensor.device) != (dtype, x.rows.device):
        return False
    return type(tensor) is type(x.rows)


@_rule("transpose permute movedim swapaxes mT squeeze unsqueeze narrow select")
def _view(func: Any, x: Logits, *args: Any, **kwargs: Any) -> Logits | None:
    """The view is taken of the row numbers, among which the class axis has a stride of 0."""
    spread = func(x.rows.unsqueeze(x.axis).expand(x.shape), *args, **kwargs)
    layouts = list(zip(spread.shape, spread.stride(), strict=True))
    if layouts.count((x.call.classes, 0)) != 1:
        return None
    axis = layouts.index((x.call.classes, 0))
    return x._replace(rows=spread.select(axis, 0), axis=axis)


@_rule("__getitem__")
def _index(func: Any, x: Logits, index: Any) -> Logits | Tensor | None:
    if _is_plain(index, torch.bool, x) and 0 < index.ndim <= x.axis:
        return x._replace(rows=x.rows[index], axis=x.axis - index.ndim + 1)
    parts = index if isinstance(index, tuple) else (index,)
    is_basic = all(each is None or each is ... or type(each) in (int, slice) for each in parts)
    return _view(func, x, index) if is_basic else None


@_rule("view reshape")
def _reshape(func: Any, x: Logits, *sizes: Any) -> Logits | None:
    shape = sizes[0] if len(sizes) == 1 else sizes
    if not (isinstance(shape, tuple | list) and len(shape) > 1 and x.has_classes_on(-1)):
        return None
    *leading, last = shape
    keeps_classes = last == x.call.classes or (last == -1 and math.prod(leading) == x.rows.numel())
    return x._replace(rows=x.rows.reshape(leading), axis=len(leading)) if keeps_classes else None


@_rule("flatten")
def _flatten(func: Any, x: Logits, start_dim: int = 0, end_dim: int = -1) -> Logits | None:
    start, end = (range(len(x.shape))[dim] for dim in (start_dim, end_dim))
    if not start <= end < x.axis:
        return None
    return x._replace(rows=x.rows.flatten(start, end), axis=x.axis - (end - start))


@_rule("contiguous clone")
def _copy(func: Any, x: Logits) -> Logits:
    return x


@_rule("detach")
def _detach(func: Any, x: Logits) -> Logits:
    return x._replace(requires_grad=False)


@_rule("float to")
def _cast(func: Any, x: Logits, *args: Any, **kwargs: Any) -> Logits | None:
    """The pieces are float32 anyway, so only a cast to that, or to nothing new, is known."""
    example = func(x.rows.new_empty(0, dtype=x.dtype), *args, **kwargs)
    widest = torch.promote_types(x.dtype, torch.float32)
    is_known = example.device == x.rows.device and example.dtype in (x.dtype, widest)
    return x._replace(dtype=example.dtype) if is_known else None


def _result_type(func: Callable[[Tensor], Tensor], x: Logits) -> torch.dtype:
    """Autocast widens some functions, and which ones depends on the device."""
    return func(x.rows.new_zeros(1, 1, dtype=x.dtype)).dtype


@_rule("log_softmax")
def _log_softmax(
    func: Any, x: Logits, dim: Any = None, *, _stacklevel: int = 3, dtype: Any = None
) -> Logits | None:
    widest = torch.promote_types(x.dtype, torch.float32)
    if not x.has_classes_on(dim) or dtype not in (None, widest):
        return None
    dtype = dtype or _result_type(lambda each: each.log_softmax(1), x)
    return x._replace(is_normalised=True, dtype=dtype)


def _losses(x: Logits, labels: Tensor, ignored: int | None, reduction: str) -> Tensor:
    rows, labels, shape = x.rows.reshape(-1), labels.reshape(-1), labels.shape
    labels = checked_labels(labels, labels, x.call.classes, ignored)
    is_counted = torch.ones_like(labels, dtype=torch.bool) if ignored is None else labels != ignored
    # A GPU would have to wait for the count of the rows that are left.
    skips = labels.is_cpu and torch_private.has_values(labels)
    chosen: Any = is_counted if skips else slice(None)
    given = rows[chosen], torch.where(is_counted, labels, 0)[chosen]
    if reduction == "none":
        found = x.call.cross_entropy(*given, None, x.requires_grad)
        found = found.new_zeros(len(rows)).masked_scatter(is_counted, found) if skips else found
        return torch.where(is_counted, found, 0).view(shape)
    total = x.call.cross_entropy(*given, is_counted[chosen], x.requires_grad)
    if reduction == "sum":
        return total
    # As in torch, the mean of nothing is NaN, and its gradient is zero.
    count = is_counted.sum()
    return total / count.clamp(min=1) + torch.where(count == 0, math.nan, 0)


@_rule("cross_entropy nll_loss")
def _class_loss(
    func: Any,
    x: Logits,
    target: Any,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    **others: Any,
) -> Tensor | None:
    smoothing = others.pop("label_smoothing", 0)
    has_others = smoothing or any(each is not None for each in others.values())
    is_known = x.is_normalised or func.__name__ == "cross_entropy"
    if has_others or not is_known or x.axis != 1 or reduction not in ("none", "sum", "mean"):
        return None
    if not _is_plain(target, torch.int64, x) or target.shape != x.rows.shape:
        return None
    dtype = _result_type(lambda each: func(each, x.rows.new_zeros(1)), x)
    return _losses(x, target, ignore_index, reduction).to(dtype)


@_rule("gather")
def _gather(func: Any, x: Logits, dim: Any, index: Any) -> Tensor | None:
    if not (x.is_normalised and x.has_classes_on(dim) and _is_plain(index, torch.int64, x)):
        return None
    if index.shape != x.rows.unsqueeze(x.axis).shape:
        return None
    return -_losses(x, index, None, "none").to(x.dtype)


@_rule("argmax")
def _argmax(func: Any, x: Logits, dim: Any = None) -> Tensor | None:
    if not x.has_classes_on(dim):
        return None
    return x.call.best_classes(x.rows.reshape(-1)).view(x.rows.shape)
