"""Views and selections of a packed tensor."""

import math
from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core.padding.packed import Packed, Tokens, require, rule

_ALL = slice(None)


def _shape_only(value: Any) -> Any:
    return torch.empty(value.dims, device="meta") if isinstance(value, Packed) else value


@rule("view reshape view_as reshape_as flatten unflatten squeeze unsqueeze")
def _reshape(func: Any, x: Any, *args: Any, **kwargs: Any) -> Tensor:
    args = tuple(map(_shape_only, args))
    if not isinstance(x, Packed):
        return func(x, *args, **kwargs)
    require(not any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values())))
    shape, kept = func(_shape_only(x), *args, **kwargs).shape, x.tokens.kept
    # An axis survives if it keeps its size, and as many elements come before it.
    found = {(math.prod(shape[:at]), size): at for at, size in reversed(list(enumerate(shape)))}
    axes = [found.get((math.prod(x.dims[:axis]), x.dims[axis]), -1) for axis in x.axes]
    tokens = x.tokens
    if -1 in axes or len(set(axes)) < len(axes):
        counts = [n + 1 for n in range(len(shape)) if math.prod(shape[: n + 1]) == kept.numel()]
        require(x.leads and counts)
        axes = list(range(counts[0]))
        tokens = Tokens(kept.reshape(shape[: counts[0]]), tokens.packing)
    others = [size for at, size in enumerate(shape) if at not in axes]
    return x.viewed_as(Packed(x.rows.reshape(len(x.rows), *others), tokens, axes))


@rule("transpose permute movedim moveaxis swapaxes swapdims mT")
def _permute(func: Any, x: Packed, *args: Any, **kwargs: Any) -> Tensor:
    numbered = torch.empty_strided(x.dims, [*range(len(x.dims))], device="meta")
    order = func(numbered, *args, **kwargs).stride()
    rows = x.rows.permute(0, *(x.row_dim(dim) for dim in order if dim not in x.axes))
    return x.viewed_as(Packed(rows, x.tokens, [order.index(axis) for axis in x.axes]))


@rule("expand expand_as")
def _expand(func: Any, x: Any, *args: Any) -> Tensor:
    args = tuple(map(_shape_only, args))
    if not isinstance(x, Packed):
        return func(x, *args)
    shape = func(_shape_only(x), *args).shape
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
    x = next(part for part in parts if isinstance(part, Packed))
    for part in parts:
        if isinstance(part, Packed):
            require(part.axes == x.axes and part.tokens.equals(x.tokens))
        require([part.shape[axis] for axis in x.axes] == list(x.tokens.kept.shape))
    rows = [part.rows if isinstance(part, Packed) else x.rows_of(part) for part in parts]
    return x.like(torch.cat(rows, x.row_dim(dim)))


@rule("gather index_select take_along_dim select")
def _select(func: Any, x: Packed, *args: Any, **kwargs: Any) -> Tensor:
    """What is chosen must be real."""
    require(isinstance(x, Packed) and not any(isinstance(each, Packed) for each in args))
    require(func(x.kept().expand(x.dims), *args, **kwargs).all())
    return x.lend(func(x.unpacked(), *args, **kwargs))


@rule("getitem")
def _index(func: Any, x: Packed, given: Any) -> Tensor:
    index = list(given) if isinstance(given, tuple) else [given]
    is_basic = all(each is None or each is ... or type(each) in (int, slice) for each in index)
    if not is_basic:
        return _select_tokens(func, x, index)
    at = index.index(...) if ... in index else len(index)
    index[at : at + 1] = [_ALL] * (len(x.dims) - len(index) + index.count(None) + (... in index))
    of_dims = [place for place, each in enumerate(index) if each is not None]
    places = [of_dims[axis] for axis in x.axes]
    for place, axis in zip(places, x.axes, strict=True):
        each, whole = index[place], range(x.dims[axis])
        if isinstance(each, int) or whole[each] != whole:
            return _select_tokens(func, x, index)
    axes = [sum(not isinstance(each, int) for each in index[:place]) for place in places]
    rows = x.rows[(_ALL, *(each for place, each in enumerate(index) if place not in places))]
    return x.viewed_as(Packed(rows, x.tokens, axes))


def _select_tokens(func: Any, x: Packed, index: list[Any]) -> Tensor:
    """The result stays packed if it holds padding, as a shifted sequence does."""
    require(isinstance(x, Packed) and not any(isinstance(each, Packed) for each in index))
    kept, used = x.tokens.kept, list(index)
    while used and isinstance(used[-1], slice) and used[-1] == _ALL:
        used.pop()
    reach = sum(e.ndim if getattr(e, "dtype", None) is torch.bool else 1 for e in used)
    if not x.leads or reach > kept.ndim or any(each is None or each is ... for each in used):
        return _select(func, x, tuple(index))
    numbers = (kept.flatten().cumsum(0).view(kept.shape) * kept - 1)[tuple(used)]
    is_real = numbers >= 0
    rows = x.rows.index_select(0, numbers[is_real])
    if is_real.all():
        return x.lend(rows.view(*numbers.shape, *rows.shape[1:]))
    return x.viewed_as(Packed(rows, Tokens(is_real, x.tokens.packing), range(numbers.ndim)))
