"""Arithmetic on the whole shape. A result is unknown wherever an unknown entry can reach it."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ipukeras.compiler_core.padding.arithmetic import CONVERSIONS, POINTWISE, PRODUCTS, by_weight
from ipukeras.compiler_core.padding.packed import (
    Packed,
    on_known,
    packed_among,
    spread,
    spread_rule,
    unpacked,
)
from ipukeras.compiler_core.padding.spread import (
    KNOWN,
    MASKED,
    SUNK,
    UNKNOWN,
    Spread,
    states_of,
    tightened,
)
from ipukeras.compiler_core.padding.tokens import require

# A stand-in of zero, or a large one, would make these or their gradients infinite.
_FRAIL = {"div", "truediv", "rtruediv", "rdiv", "itruediv", "idiv", "pow", "exp", "log", "sqrt"}
_FRAIL |= {"rsqrt"}
_SUMS = ("add", "radd", "iadd", "sub", "isub")


def _unknown_in(name: str, parts: list[Any]) -> Tensor:
    """Where the result of a pointwise function is unknown. `parts` are spreads and numbers."""
    none = torch.tensor(False)
    unknown = [each.states != KNOWN if isinstance(each, Spread) else none for each in parts]
    # A stand-in for a condition might choose an infinity, and so spoil the known gradients.
    if name == "masked_fill":
        require(not any(each.any() for each in unknown[1:]))
        return unknown[0] & ~parts[1].values
    if name == "where":
        require(parts[0].is_known)
        return torch.where(parts[0].values, unknown[1], unknown[2])
    found = functools.reduce(torch.logical_or, unknown)
    if name in PRODUCTS and all(isinstance(each, Spread) for each in parts):
        for each in parts:
            if each.is_known and (zeros := each.firm_zeros()) is not None:
                found = found & ~zeros
    return found


def _sunk_in(name: str, parts: list[Any]) -> Tensor | None:
    """Where a sum or a maximum of an unknown entry and a known one is sunk."""
    if name not in (*_SUMS, "max", "maximum") or [type(each) for each in parts] != [Spread] * 2:
        return None
    is_difference = name.endswith("sub")
    score, other = parts[::-1] if parts[0].is_known and not is_difference else parts
    is_sunk = score.states == SUNK
    if name in _SUMS:
        is_sunk = is_sunk | (other.values >= -MASKED if is_difference else other.values <= MASKED)
    return is_sunk & (other.states == KNOWN)


@spread_rule(POINTWISE)
def _pointwise(func: Any, *args: Any, **kwargs: Any) -> Tensor:
    name = func.__name__.strip("_")
    require(not any(isinstance(each, Tensor) for each in kwargs.values()))
    require(name != "where" or (len(args) == 3 and func is torch.where))
    parts = [spread(each) if isinstance(each, Tensor) else each for each in args]
    is_unknown = _unknown_in(name, parts)
    states = states_of(is_unknown)
    if not kwargs and (is_sunk := _sunk_in(name, parts)) is not None:
        states = states - (is_unknown & is_sunk).to(states.dtype) * (UNKNOWN - SUNK)
    values = [each.values if isinstance(each, Spread) else each for each in parts]
    is_by_number = name.endswith("div") and not isinstance(args[1], Tensor) and name[0] != "r"
    if name in _FRAIL and not is_by_number:
        for at in (at for at, each in enumerate(args) if isinstance(each, Packed)):
            values[at] = values[at].masked_fill(parts[at].states != KNOWN, 1)
    return packed_among(args)[0].result(func(*values, **kwargs), states)


@spread_rule(CONVERSIONS)
def _convert(func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    args = tuple(torch.empty(0, dtype=a.dtype) if isinstance(a, Packed) else a for a in args)
    if not isinstance(x, Packed):
        return func(x, *args, **kwargs)
    values, states = func(x.unpacked(), *args, **kwargs), x.states()
    result = x.result(values, states if values.is_floating_point() else states_of(states != KNOWN))
    is_copy = values.dtype is not x.dtype or func.__name__ == "clone"
    return result if is_copy else x.viewed_as(result)


@spread_rule("dropout")
def _dropout(func: Any, x: Packed, p: float, training: bool, inplace: bool = False) -> Tensor:
    require(func is functional.dropout)
    if not (training and p):
        return x
    return x.result(func(x.unpacked(), p), states_of(x.states() != KNOWN))


def _reaches_the_top(whole: Spread, dim: int) -> Tensor:
    """Where an entry that is not known may affect a softmax or a maximum along `dim`."""
    is_unknown = whole.states.amax(dim, keepdim=True) == UNKNOWN
    if not (whole.states == SUNK).any():
        return is_unknown
    values = whole.values.detach()
    sunk = values.masked_fill(whole.states != SUNK, -math.inf).amax(dim, keepdim=True)
    return tightened(is_unknown | ~(sunk - values.amax(dim, keepdim=True) <= MASKED / 100))


@spread_rule("softmax log_softmax sum mean amax amin argmax cumsum max min")
def _along(func: Any, x: Any, dim: Any = None, *args: Any, **kwargs: Any) -> Any:
    if isinstance(dim, Tensor):
        return _pointwise(func, x, dim, *args, **kwargs)
    if type(dim) is not int:
        return on_known(func, x, *([] if dim is None else [dim]), *args, **kwargs)
    name, whole = func.__name__.strip("_"), spread(x)
    if name in ("softmax", "amax", "max"):
        is_unknown = _reaches_the_top(whole, dim)
    elif name == "cumsum":
        is_unknown = whole.states.cumsum(dim) > 0
    else:
        is_unknown = whole.states.amax(dim, keepdim=True) != KNOWN

    def result(values: Tensor) -> Tensor:
        states = states_of(is_unknown)
        return x.result(values, states.squeeze(dim) if values.ndim < states.ndim else states)

    found = func(whole.values, dim, *args, **kwargs)
    return result(found) if isinstance(found, Tensor) else type(found)(list(map(result, found)))


def _unknown_in_product(equation: str, factors: list[Spread]) -> Tensor:
    """A term is unknown if one factor is, and no other is a firm zero."""
    counts = []
    for at, factor in enumerate(factors):
        if factor.is_known:
            continue
        marks = []
        for other in factors:
            zeros = None if other is factor else other.firm_zeros()
            marks.append(torch.ones([1] * other.values.ndim) if zeros is None else (~zeros).float())
        marks[at] = (factor.states != KNOWN).float()
        counts.append(torch.einsum(equation, *marks))
    return tightened(states_of(sum(counts, torch.zeros(())) > 0))


@spread_rule("einsum")
def _einsum(func: Any, equation: Any, *operands: Any) -> Tensor:
    operands = tuple(operands[0]) if isinstance(operands[0], list | tuple) else operands
    require(isinstance(equation, str) and len(operands) > 1)  # of one, it may be a view
    factors = list(map(spread, operands))
    values = func(equation, *(each.values for each in factors))
    return packed_among(operands)[0].result(values, _unknown_in_product(equation, factors))


@spread_rule("matmul mm bmm")
def _product(func: Any, left: Tensor, right: Tensor) -> Tensor:
    require(min(left.ndim, right.ndim) > 1)
    if isinstance(left, Packed) and not isinstance(right, Packed) and right.ndim == 2:
        is_by_token = tightened(left.states()).shape[-1] == 1 and left.states().any()
        if is_by_token and func.__name__ != "bmm":
            return by_weight(func, left.as_rows(), right)
    factors = [spread(left), spread(right)]
    states = _unknown_in_product("...ij,...jk->...ik", factors)
    return packed_among((left, right))[0].result(func(*(each.values for each in factors)), states)


@spread_rule("baddbmm")
def _added_product(
    func: Any, bias: Tensor, batch1: Tensor, batch2: Tensor, **scales: Any
) -> Tensor:
    require(not isinstance(bias, Packed))
    factors = [spread(batch1), spread(batch2)]
    values = func(bias, *(each.values for each in factors), **scales)
    states = _unknown_in_product("bij,bjk->bik", factors)
    return packed_among((batch1, batch2))[0].result(values, states)


@spread_rule("conv1d")
def _convolution(
    func: Any, x: Packed, weight: Tensor, bias: Any = None, *args: Any, **kw: Any
) -> Any:
    """An output is unknown if its window holds an unknown entry in any channel."""
    require(not packed_among((weight, bias)))
    whole = spread(x)
    marks = whole.states.amax(-2, keepdim=True).float()
    marks = marks.expand(*marks.shape[:-1], x.dims[-1])
    window = {name: value for name, value in kw.items() if name != "groups"}
    counts = func(marks, torch.ones(1, 1, weight.shape[-1]), None, *args[:3], **window)
    return x.result(func(whole.values, weight, bias, *args, **kw), states_of(counts > 0))


@spread_rule("scatter_add")
def _scatter_add(func: Any, x: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """It does not matter where a zero is added, as when a mask weighs a router's choices."""
    require(not packed_among((x, src)) and index.shape == src.shape and not src.requires_grad)
    is_unknown = spread(index).states != KNOWN
    require(not (is_unknown & (src != 0)).any())
    return func(x, dim, unpacked(index).masked_fill(is_unknown, 0), src)
