"""Functions that only move entries about. Each moves the states as it moves the values."""

from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core.padding.layout import shape_only
from ipukeras.compiler_core.padding.packed import Packed, packed_among, spread, spread_rule
from ipukeras.compiler_core.padding.spread import Spread, tightened, unexpanded
from ipukeras.compiler_core.padding.tokens import require


def _result(x: Packed, values: Any, states: Any, is_view: bool = False) -> Any:
    if not isinstance(values, Tensor):
        return tuple(_result(x, *pair, is_view) for pair in zip(values, states, strict=True))
    states = unexpanded(states)
    result = x.result(values, tightened(states) if states.shape == values.shape else states)
    return x.viewed_as(result) if is_view else result


def _moved(func: Any, x: Any, args: Any, kwargs: Any, is_view: bool = False) -> Any:
    require(isinstance(x, Packed) and not packed_among((*args, *kwargs.values())))
    require(not any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values())))
    whole = spread(x)
    values, states = (func(each, *args, **kwargs) for each in (whole.values, whole.all_states()))
    return _result(x, values, states, is_view)


@spread_rule(
    "flatten unflatten squeeze unsqueeze transpose permute movedim moveaxis swapaxes swapdims mT t "
    "expand split split_with_sizes chunk tensor_split unbind select narrow ravel getitem"
)
def _view(func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    return _moved(func, x, args, kwargs, is_view=True)


@spread_rule("view reshape view_as reshape_as expand_as")
def _reshape(func: Any, x: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Our strides are not the plain tensor's, so a view may have to be a copy."""
    args = tuple(map(shape_only, args))
    if not isinstance(x, Packed):
        return func(x, *args, **kwargs)
    func = {"view": Tensor.reshape, "view_as": Tensor.reshape_as}.get(func.__name__, func)
    return _moved(func, x, args, kwargs, is_view=True)


@spread_rule("gather index_select take_along_dim roll flip repeat repeat_interleave")
def _copy(func: Any, x: Any, *args: Any, **kwargs: Any) -> Tensor:
    return _moved(func, x, args, kwargs)


@spread_rule("pad")
def _pad(func: Any, x: Packed, pad: Any, mode: str = "constant", value: Any = None) -> Tensor:
    whole = spread(x)
    return _result(x, func(whole.values, pad, mode, value), func(whole.all_states(), pad, mode))


@spread_rule("cat concat stack")
def _join(func: Any, parts: Any, *args: Any, **kwargs: Any) -> Tensor:
    wholes = list(map(spread, parts))
    values = func([each.values for each in wholes], *args, **kwargs)
    states = func([each.all_states() for each in wholes], *args, **kwargs)
    return _result(packed_among(parts)[0], values, states)


@spread_rule("masked_scatter")
def _scatter(func: Any, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    require(not isinstance(mask, Packed))
    whole, new = spread(x), spread(source)
    states = whole.all_states().masked_scatter(mask, new.all_states())
    return _result(packed_among((x, source))[0], func(whole.values, mask, new.values), states)


@spread_rule("setitem")
def _assign(func: Any, x: Tensor, index: Any, source: Any) -> Tensor:
    require(not packed_among([index]))
    whole = spread(x)
    states = whole.all_states().clone()
    new = spread(source) if isinstance(source, Tensor) else None
    whole.values[index] = new.values if new else source
    states[index] = new.all_states() if new else 0
    return _result(packed_among((x, source))[0], whole.values, states)


@spread_rule("pack_padded_sequence")
def _without_padding(func: Any, x: Packed, *args: Any) -> tuple[Tensor, Tensor]:
    whole = spread(x)
    values, sizes = func(whole.values, *args)
    return _result(x, values, func(whole.all_states(), *args)[0]), sizes


@spread_rule("new_zeros new_ones new_full new_empty new_tensor")
def _new(func: Any, x: Packed, *args: Any, **kwargs: Any) -> Tensor:
    require(isinstance(x, Packed) and not packed_among(args))
    return func(torch.empty(0, dtype=x.dtype), *args, **kwargs)


@spread_rule("zeros_like")
def _zeros(func: Any, x: Packed, **kwargs: Any) -> Tensor:
    """They are packed, so that packed values can be written into them."""
    return Packed.holding(
        Spread.known(func(torch.empty(x.dims, dtype=x.dtype), **kwargs)), x.packing
    )
