"""Views and selections of a packed tensor's rows."""

import math
from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core.padding.packed import Packed, packed_among, rule
from ipukeras.compiler_core.padding.tokens import Tokens, require

_ALL = slice(None)


def shape_only(value: Any) -> Any:
    return torch.empty(value.dims, device="meta") if isinstance(value, Packed) else value


@rule("view reshape view_as reshape_as flatten unflatten squeeze unsqueeze")
def _reshape(func: Any, x: Any, *args: Any, **kwargs: Any) -> Tensor:
    args = tuple(map(shape_only, args))
    if not isinstance(x, Packed):
        return func(x, *args, **kwargs)
    require(not any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values())))
    shape, kept = func(shape_only(x), *args, **kwargs).shape, x.tokens.kept
    # An axis survives if it keeps its size, and as many elements come before it.
    found = {(math.prod(shape[:at]), size): at for at, size in reversed(list(enumerate(shape)))}
    axes = [found.get((math.prod(x.dims[:axis]), x.dims[axis]), -1) for axis in x.axes]
    tokens = x.tokens
    if -1 in axes or len(set(axes)) < len(axes):
        counts = [n + 1 for n in range(len(shape)) if math.prod(shape[: n + 1]) == kept.numel()]
        require(x.leads and counts)
        axes = list(range(counts[0]))
        tokens = tokens.reshaped(shape[: counts[0]])
    others = [size for at, size in enumerate(shape) if at not in axes]
    rows = x.rows.reshape(len(x.rows), *others)
    if 0 in x.rows.stride()[1:]:
        rows.before_repeat = x.rows  # type: ignore[attr-defined]  # which attention reads instead
    return x.viewed_as(Packed(rows, tokens, axes))


@rule("transpose permute movedim moveaxis swapaxes swapdims mT")
def _permute(func: Any, x: Packed, *args: Any, **kwargs: Any) -> Tensor:
    numbered = torch.empty_strided(x.dims, [*range(len(x.dims))], device="meta")
    order = func(numbered, *args, **kwargs).stride()
    rows = x.rows.permute(0, *(x.row_dim(dim) for dim in order if dim not in x.axes))
    return x.viewed_as(Packed(rows, x.tokens, [order.index(axis) for axis in x.axes]))


@rule("expand expand_as")
def _expand(func: Any, x: Any, *args: Any) -> Tensor:
    args = tuple(map(shape_only, args))
    if not isinstance(x, Packed):
        return func(x, *args)
    shape = func(shape_only(x), *args).shape
    require(len(shape) == len(x.dims) and all(shape[axis] == x.dims[axis] for axis in x.axes))
    others = [size for at, size in enumerate(shape) if at not in x.axes]
    return x.viewed_as(x.like(x.rows.expand(-1, *others)))


@rule("split split_with_sizes chunk")
def _split(func: Any, x: Packed, sizes: Any, dim: int = 0) -> tuple[Tensor, ...]:
    return tuple(x.viewed_as(x.like(part)) for part in func(x.rows, sizes, x.row_dim(dim)))


@rule("unbind")
def _unbind(func: Any, x: Packed, dim: int = 0) -> tuple[Tensor, ...]:
    axes = [axis - (axis > dim % len(x.dims)) for axis in x.axes]
    parts = x.rows.unbind(x.row_dim(dim))
    return tuple(x.viewed_as(Packed(part, x.tokens, axes)) for part in parts)


@rule("cat concat")
def _cat(func: Any, parts: Any, dim: int = 0) -> Tensor:
    given = packed_among(parts)
    x, is_uniform = given[0], len(given) == len(parts)
    for part in given:
        require(part.axes == x.axes and part.tokens.equals(x.tokens))
        is_uniform = is_uniform and part.tokens.is_uniform
    rows = []
    for part in parts:
        if isinstance(part, Packed):
            rows.append(part.rows)
        elif part.shape == (0,):  # as an empty cache is. It counts only for the result's type
            rows.append(part)
        else:
            require(part.ndim == len(x.dims))
            require(tuple(part.shape[axis] for axis in x.axes) == x.tokens.kept.shape)
            rows.append(x.rows_of(part))
    return Packed(torch.cat(rows, x.row_dim(dim)), x.tokens.uniform_if(is_uniform), x.axes)


@rule("stack")
def _stack(func: Any, parts: Any, dim: int = 0) -> Tensor:
    require(len({part.shape for part in parts}) == 1)
    return _cat(torch.cat, [part.unsqueeze(dim) for part in parts], dim)


@rule("getitem")
def _index(func: Any, x: Packed, given: Any) -> Tensor:
    require(isinstance(x, Packed))
    index = list(given) if isinstance(given, tuple) else [given]
    is_basic = all(each is None or each is ... or type(each) in (int, slice) for each in index)
    if not is_basic:
        return _select_tokens(x, index)
    at = index.index(...) if ... in index else len(index)
    index[at : at + 1] = [_ALL] * (len(x.dims) - len(index) + index.count(None) + (... in index))
    of_dims = [place for place, each in enumerate(index) if each is not None]
    places = [of_dims[axis] for axis in x.axes]
    for place, axis in zip(places, x.axes, strict=True):
        each, whole = index[place], range(x.dims[axis])
        if isinstance(each, int) or whole[each] != whole:
            return _select_tokens(x, index)
    axes = [sum(not isinstance(each, int) for each in index[:place]) for place in places]
    rows = x.rows[(_ALL, *(each for place, each in enumerate(index) if place not in places))]
    return x.viewed_as(Packed(rows, x.tokens, axes))


def _select_tokens(x: Packed, index: list[Any]) -> Tensor:
    """The result stays packed if it holds padding, as a shifted sequence does."""
    require(not packed_among(index))
    kept, used = x.tokens.kept, list(index)
    while used and isinstance(used[-1], slice) and used[-1] == _ALL:
        used.pop()
    reach = sum(e.ndim if getattr(e, "dtype", None) is torch.bool else 1 for e in used)
    require(x.leads and reach <= kept.ndim and not any(e is None or e is ... for e in used))
    numbers = x.tokens.numbers[tuple(used)]
    is_real = numbers >= 0
    rows = x.rows.index_select(0, numbers[is_real])
    if is_real.all():
        return x.viewed_as(rows.view(*numbers.shape, *rows.shape[1:]))
    require(not x.tokens.is_uniform)
    return x.viewed_as(Packed(rows, Tokens(is_real, x.packing), range(numbers.ndim)))
