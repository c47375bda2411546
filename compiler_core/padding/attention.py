"""Fused attention, where tokens meet. A query that sees an unknown key has an unknown result."""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ipukeras.compiler_core.padding import row_attention
from ipukeras.compiler_core.padding.packed import Packed, packed_among, spread_rule, unpacked
from ipukeras.compiler_core.padding.spread import KNOWN, MASKED, states_of
from ipukeras.compiler_core.padding.tokens import require

_MOST_KEPT = 2**20  # entries of a mask. With more, the arithmetic takes far longer than we do


def _unknown_vectors(x: Tensor) -> Tensor:
    """Has a size of 1 in the last dimension."""
    if not isinstance(x, Packed):
        return torch.zeros([1] * x.ndim, dtype=torch.bool)
    return x.states().amax(-1, keepdim=True) != KNOWN


def _any_key(marks: Tensor) -> Tensor:
    """`any` takes several times as long as the greatest byte."""
    return marks.view(torch.uint8).amax(-1, keepdim=True).view(torch.bool)


def _sees(is_seen: Tensor, unknown_keys: Tensor, is_soft: bool) -> Tensor:
    """If a mask of numbers hides every key, they may all count alike."""
    if is_soft:
        is_seen = is_seen | ~_any_key(is_seen)
    return _any_key(is_seen & unknown_keys.mT)


def _result(given: tuple[Tensor, ...], values: Tensor, is_unknown: Tensor) -> Tensor:
    """It has the query's rows, if those are known."""
    query, x = given[0], packed_among(given)[0]
    has_rows = query is x and x.whole is None and values.shape[:-1] == x.dims[:-1]
    has_rows = has_rows and not x.packing.keeps_all and max(x.axes) < values.ndim - 1
    if has_rows and not (is_unknown & x.kept()).any():
        return x.varied(x.rows_of(values))
    return x.result(values, states_of(is_unknown | _unknown_vectors(query)))


def _unknown_results(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool
) -> Tensor:
    """Most layers of a model ask the same, so the pass keeps the answers."""
    are_rows = all(isinstance(each, Packed) and each.whole is None for each in (key, value))
    seen, sizes = packed_among((query, key, value))[0].packing.seen, (query.shape, key.shape)
    case = are_rows and (key.arrangement(), value.arrangement(), sizes, is_causal)  # type: ignore[attr-defined]
    if case in seen and _are_equal(seen[case][0], mask):
        return seen[case][1]
    is_seen = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool)
    is_seen = is_seen.tril() if is_causal else is_seen
    is_soft = mask is not None and mask.dtype is not torch.bool
    if mask is not None:
        is_seen = is_seen & (mask > MASKED if is_soft else mask)
    is_unknown = _sees(is_seen, _unknown_vectors(key) | _unknown_vectors(value), is_soft)
    if case and (mask is None or mask.numel() <= _MOST_KEPT):
        seen[case] = None if mask is None else mask.detach().clone(), is_unknown
    return is_unknown


def _rows(query: Any, key: Any, mask: Tensor | None, is_causal: bool) -> Any:
    seen, case = (
        query.packing.seen,
        (query.arrangement(), key.arrangement(), is_causal, query.dtype),
    )
    if not (case in seen and _are_equal(seen[case][0], mask)):
        found = row_attention.divided(query, key, mask, is_causal)
        seen[case] = None if mask is None else mask.clone(), found
    return seen[case][1]


def _are_equal(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    if first.dtype is second.dtype is torch.bool:  # for which torch takes ten times as long
        return np.array_equal(first.numpy(), second.numpy())
    return first.dtype is second.dtype and torch.equal(first, second)


@spread_rule("scaled_dot_product_attention")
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
    given = query, key, value
    is_by_row = not dropout_p and row_attention.suits(*given, attn_mask, is_causal)
    if is_by_row and (rows := _rows(query, key, attn_mask, is_causal)):
        return row_attention.attend(func, rows, packed_among(given), options)
    is_unknown = _unknown_results(query, key, value, attn_mask, is_causal)
    values = func(*map(unpacked, given), attn_mask, dropout_p, is_causal, **options)
    return _result(given, values, is_unknown)


@spread_rule("multi_head_attention_forward")
def _multi_head(func: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kw: Any) -> Any:
    """Its tensors are (tokens, rows, features)."""
    named = inspect.signature(func).bind(query, key, value, *args, **kw).arguments
    require(query.ndim == 3 and not named["need_weights"])
    require(named["static_k"] is None and named["static_v"] is None)
    is_seen = torch.ones(query.shape[0], key.shape[0], dtype=torch.bool)
    for mask, at in ((named["key_padding_mask"], (slice(None), None)), (named["attn_mask"], None)):
        if mask is not None and mask.ndim == 2:
            is_seen = is_seen & (~mask if mask.dtype is torch.bool else mask > MASKED)[at]
    unknown_keys = (_unknown_vectors(key) | _unknown_vectors(value)).transpose(0, 1)
    is_unknown = _sees(is_seen, unknown_keys, is_soft=True).transpose(0, 1)
    given = query, key, value
    whole = {id(each): unpacked(each) for each in given}  # it asks which are one
    values, _ = func(*(whole[id(each)] for each in given), *args, **kw)
    return _result(given, values, is_unknown), None
