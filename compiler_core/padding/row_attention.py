"""Attention for each row of a batch by itself, on its real tokens where they lie."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ipukeras.compiler_core.padding import remade
from ipukeras.compiler_core.padding.packed import Packed

_LEAST_PRODUCTS = 2**22  # of the average row's scores, to repay a call for each


class Row(NamedTuple):
    queries: int
    keys: int
    mask: Tensor | None
    is_causal: bool


def suits(query: Any, key: Any, value: Any, mask: Tensor | None, is_causal: bool) -> bool:
    """Whether all are (rows, heads, tokens, features), and nothing is broadcast but the mask."""
    if not all(
        type(x) is Packed and x.whole is None and x.axes == (0, 2) and len(x.dims) == 4
        for x in (query, key, value)
    ):
        return False
    rows, _, queries, _ = query.dims
    if mask is not None:
        sizes = zip(mask.shape[::-1], (key.dims[2], queries, 1, rows), strict=False)
        fits = 2 <= mask.ndim <= 4 and all(size in (1, whole) for size, whole in sizes)
        if is_causal or mask.dtype is not torch.bool or not fits:
            return False
    least = _LEAST_PRODUCTS / (8 if query.packing.spares_memory else 1)
    is_large = query.rows.numel() * len(key.rows) >= least * rows**2
    is_alike = key.dims[0] == rows and key.tokens.equals(value.tokens)
    return is_large and is_alike and not query.packing.keeps_all


def divided(query: Packed, key: Packed, mask: Tensor | None, is_causal: bool) -> list[Row] | None:
    """Returns None if a query sees a key that has no value, or if a row has no tokens."""
    if mask is None:
        mask = torch.ones(query.dims[2], key.dims[2], dtype=torch.bool)
        mask = mask.tril() if is_causal else mask
    masks, found = mask.expand(query.dims[0], 1, query.dims[2], key.dims[2])[:, 0], []
    for seen, queries, keys in zip(masks, query.tokens.kept, key.tokens.kept, strict=True):
        seen = seen[queries]
        own = seen[:, keys]
        if not own.numel() or own.count_nonzero() != seen.count_nonzero():
            return None
        is_triangle = torch.equal(own, torch.ones_like(own).tril())
        # As numbers, which each layer would otherwise make and keep for itself.
        numbers = None if is_triangle or own.all() else own.to(query.dtype).log()
        found.append(Row(own.shape[0], own.shape[1], numbers, is_triangle))
    return found


def _in_groups(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Returns (tokens, groups, heads, features). A repeated key or value is not copied."""
    keys, values = (getattr(each, "before_repeat", each) for each in (key, value))
    is_grouped = keys.ndim == values.ndim == 4 and keys.shape == values.shape
    is_grouped = is_grouped and key.shape[1:] == value.shape[1:] == query.shape[1:]
    if is_grouped and keys.shape[3] == query.shape[2] and keys.stride(3) == values.stride(3) == 1:
        return [query.unflatten(1, keys.shape[1:3]), keys, values]
    return [each.unsqueeze(1) for each in (query, key, value)]


def _joined(*parts: Tensor) -> Tensor:
    return torch.cat([part.permute(2, 0, 1, 3) for part in parts]).contiguous()


def attend(func: Any, rows: list[Row], given: list[Packed], options: Any) -> Packed:
    given[0].packing.attends_by_row = True
    counts = [row.queries for row in rows], *[[row.keys for row in rows]] * 2
    parts = map(Tensor.split, _in_groups(*(each.rows for each in given)), counts)
    results = [
        func(*(each.permute(1, 2, 0, 3) for each in own), row.mask, 0.0, row.is_causal, **options)
        for row, *own in zip(rows, *parts, strict=True)
    ]
    return given[0].varied(remade.note(_joined(*results), _joined, *results).flatten(1, 2))
