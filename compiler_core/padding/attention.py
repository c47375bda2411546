"""Attention, where tokens meet. No real query may see a padded key."""

import inspect
from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core.padding.arithmetic import MASKED
from ipukeras.compiler_core.padding.packed import Packed, require, rule, unpacked


def _real(x: Tensor, axis: int) -> Tensor:
    """Of a tensor whose tokens lie along the first dimension and `axis`."""
    if not isinstance(x, Packed):
        return torch.ones([1] * x.ndim, dtype=torch.bool)
    require(x.axes == (0, axis % len(x.dims)))
    return x.kept()


def _like(query: Tensor, result: Tensor) -> Tensor:
    return query.like(query.rows_of(result)) if isinstance(query, Packed) else result


def _require_hidden(queries: Tensor, keys: Tensor, is_seen: Tensor) -> None:
    require(not (is_seen & queries & ~keys).any())
    require((is_seen.any(-1, keepdim=True) | ~queries).all())  # or all keys might count alike


@rule("scaled_dot_product_attention")
def _fused(
    func: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    require(not isinstance(attn_mask, Packed))
    is_seen = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool)
    is_seen = is_seen.tril() if is_causal else is_seen
    if attn_mask is not None:
        is_seen = is_seen & (attn_mask if attn_mask.dtype is torch.bool else attn_mask > MASKED)
    _require_hidden(_real(query, -2), (_real(key, -2) & _real(value, -2)).mT, is_seen)
    whole = map(unpacked, (query, key, value))
    return _like(query, func(*whole, attn_mask, dropout_p, is_causal, **options))


@rule("multi_head_attention_forward")
def _multi_head(func: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kw: Any) -> Any:
    """Its tensors are (tokens, rows, features)."""
    given = inspect.signature(func).bind(query, key, value, *args, **kw).arguments
    require(query.ndim == 3 and not given["need_weights"])
    require(given["static_k"] is None and given["static_v"] is None)
    is_seen = torch.ones(query.shape[0], key.shape[0], dtype=torch.bool)
    for mask, at in ((given["key_padding_mask"], (slice(None), None)), (given["attn_mask"], None)):
        if mask is not None and mask.ndim == 2:
            is_seen = is_seen & (~mask if mask.dtype is torch.bool else mask > MASKED)[at]
    queries, keys, values = (_real(each.transpose(0, 1), 1) for each in (query, key, value))
    _require_hidden(queries, (keys & values).mT, is_seen)
    whole = {id(each): unpacked(each) for each in (query, key, value)}  # it asks which are one
    result, _ = func(*(whole[id(each)] for each in (query, key, value)), *args, **kw)
    return _like(query, result), None


@rule("matmul bmm mm")
def _product(func: Any, left: Packed, right: Tensor) -> Tensor:
    """By a weight, or one of the two products of attention that is written out."""
    dims = {"mm": 2, "bmm": 3}.get(func.__name__)
    require(dims is None or left.ndim == right.ndim == dims)
    if not isinstance(right, Packed) and right.ndim == 2:
        require(max(left.axes) < len(left.dims) - 1)
        return left.like(left.rows @ right)
    require(isinstance(left, Packed) and left.ndim == right.ndim)
    _real(left, -2)
    whole = left.unpacked()
    if isinstance(right, Packed) and right.axes == (0, right.ndim - 1):
        scores = left.like(left.rows_of(whole @ right.unpacked()))
        scores.unknown = left.rows_of(~right.kept())
        return scores
    require(not ((whole != 0) & ~_real(right, -2).mT).any())
    # The gradient of a weight of zero is the padding's value.
    require(left.has_firm_zeros or not (left.requires_grad and isinstance(right, Packed)))
    return _like(left, whole @ unpacked(right))
