"""The activations that our kernels apply on the way, and the calls of torch that ask for them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_CLAMP, _LEAKY_RELU, _HARDSWISH, _SILU, _MISH = range(1, 6)  # as activations.h numbers them
_LARGEST = 2**100  # which float32 can hold


class Activation(NamedTuple):
    """The numbers are the limits of a clamp, or the slope of a leak."""

    kind: int
    first: float = 0.0
    second: float = 0.0

    def by_torch(self, x: Tensor) -> Tensor:
        if self.kind == _CLAMP:
            return x.relu() if self == _RELU else functional.hardtanh(x, self.first, self.second)
        if self.kind == _LEAKY_RELU:
            return functional.leaky_relu(x, self.first)
        others = {_HARDSWISH: functional.hardswish, _SILU: functional.silu, _MISH: functional.mish}
        return others[self.kind](x)


NO_ACTIVATION, _RELU = Activation(0), Activation(_CLAMP, 0.0, math.inf)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < _LARGEST


def _hardtanh(min_val: Any = -1.0, max_val: Any = 1.0, inplace: bool = False) -> Activation | None:
    suits = _is_number(min_val) and _is_number(max_val) and min_val <= max_val
    return Activation(_CLAMP, min_val, max_val) if suits else None


def _leaky_relu(negative_slope: Any = 0.01, inplace: bool = False) -> Activation | None:
    return Activation(_LEAKY_RELU, negative_slope) if _is_number(negative_slope) else None


def _always(activation: Activation) -> Callable[..., Activation]:
    return lambda inplace=False: activation


# Each takes the function's arguments after the first. None declines.
OF_CALLS: dict[Any, Callable[..., Activation | None]] = {
    **dict.fromkeys((functional.relu, torch.relu, Tensor.relu), _always(_RELU)),
    **dict.fromkeys((torch.relu_, Tensor.relu_), _always(_RELU)),
    functional.relu6: _always(Activation(_CLAMP, 0.0, 6.0)),
    functional.hardtanh: _hardtanh,
    functional.leaky_relu: _leaky_relu,
    functional.hardswish: _always(Activation(_HARDSWISH)),
    functional.silu: _always(Activation(_SILU)),
    functional.mish: _always(Activation(_MISH)),
}
