"""The table of supported operators, each a torch function.

A function's positional parameters are the node's tensors. Its keyword-only parameters are
attributes, or inputs that must be constant; so `axes` arrives alike from the opsets that make it
an attribute and from those that make it an input. Four keywords come from the graph instead:
`opset`, `outputs` (how many the node has), `dtype` (of its first input) and `training`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ipukeras.popart import layers
from ipukeras.popart.dataflow import TORCH_TYPES
from ipukeras.popart.layers import Ints

GRAPHCORE = "ai.graphcore"


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda x: function(x)


def _variadic(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *tensors: functools.reduce(function, tensors)


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduce(
        x: Tensor, *, axes: Ints = (), keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        if not axes and noop_with_empty_axes:
            return x
        return function(x, list(axes or range(x.ndim)), bool(keepdims)).to(x.dtype)

    return reduce


def _mean(x: Tensor, axes: Ints, keepdims: bool) -> Tensor:
    return (x if x.is_floating_point() else x.double()).mean(list(axes), keepdims)


def _length(x: Tensor, axes: Ints, keepdims: bool) -> Tensor:
    return torch.linalg.vector_norm(x if x.is_floating_point() else x.double(), 2, axes, keepdims)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def _clip(x: Tensor, *, min: float | None = None, max: float | None = None) -> Tensor:
    return x if min is None and max is None else x.clamp(min, max)


def _cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    # The last two attributes concern only 8-bit floats, which are refused.
    if to not in TORCH_TYPES:
        raise ValueError(f"ONNX's data type {to} is not supported")
    return x.to(TORCH_TYPES[to])


def _constant(
    *,
    value: Tensor | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> Tensor:
    if value is not None:
        return value
    if value_int is not None or value_ints is not None:
        return torch.tensor(value_ints if value_int is None else value_int, dtype=torch.int64)
    return torch.tensor(value_floats if value_float is None else value_float, dtype=torch.float32)


def _constant_of_shape(*, input: Ints, value: Tensor | None = None) -> Tensor:
    if value is None:
        return torch.zeros(input, dtype=torch.float32)
    return torch.full(input, value.item(), dtype=value.dtype)


def _range(*, start: float, limit: float, delta: float, dtype: torch.dtype) -> Tensor:
    count = max(0, math.ceil((limit - start) / delta))
    return start + torch.arange(count, dtype=dtype) * delta


def _shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return torch.tensor(x.shape[start:end], dtype=torch.int64)


def _reshape(x: Tensor, *, shape: Ints, allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[i] for i, size in enumerate(shape)])


def _flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _unsqueeze(x: Tensor, *, axes: Ints | int) -> Tensor:
    axes = [axes] if isinstance(axes, int) else axes
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


def _split(
    x: Tensor, *, outputs: int, axis: int = 0, split: Ints = (), num_outputs: int = 0
) -> tuple[Tensor, ...]:
    return x.split(list(split) or math.ceil(x.shape[axis] / (num_outputs or outputs)), axis)


def _slice(x: Tensor, *, starts: Ints, ends: Ints, axes: Ints = (), steps: Ints = ()) -> Tensor:
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = x.shape[axis]
        start, end, step = slice(max(start, -size), end, step).indices(size)
        if step < 0:
            x, start, end, step = x.flip(axis), size - 1 - start, size - 1 - end, -step
        x = x[(slice(None),) * (axis % x.ndim) + (slice(start, end, step),)]
    return x


def _pad(
    x: Tensor,
    *,
    pads: Ints,
    axes: Ints = (),
    mode: str = "constant",  # Other modes are refused when the graph is loaded.
    constant_value: float = 0,
    value: float = 0,
) -> Tensor:
    before, after = [0] * x.ndim, [0] * x.ndim
    for index, axis in enumerate(axes or range(x.ndim)):
        before[axis], after[axis] = pads[index], pads[index + len(pads) // 2]
    return layers.padded(x, before, after, constant_value or value)


def _from_start(indices: Tensor, size: int) -> Tensor:
    indices = indices.long()
    return torch.where(indices < 0, indices + size, indices)


def _gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    rows = x.index_select(axis, _from_start(indices, x.shape[axis]).flatten())
    axis %= x.ndim
    return rows.reshape([*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]])


def _gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_start(indices, x.shape[axis]))


def _gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batch = [
        torch.arange(size, device=x.device).reshape(-1, *[1] * (indices.ndim - 2 - axis))
        for axis, size in enumerate(x.shape[:batch_dims])
    ]
    return x[(*batch, *indices.unbind(-1))]


def _argmax(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    if select_last_index:
        return x.shape[axis] - 1 - x.flip(axis).argmax(axis, bool(keepdims))
    return x.argmax(axis, bool(keepdims))


def _cumsum(x: Tensor, *, axis: int, exclusive: int = 0, reverse: int = 0) -> Tensor:
    sums = (x.flip(axis) if reverse else x).cumsum(axis, dtype=x.dtype)
    if exclusive:
        zeros = torch.zeros_like(sums.narrow(axis, 0, 1))
        sums = torch.cat([zeros, sums.narrow(axis, 0, x.shape[axis] - 1)], axis)
    return sums.flip(axis) if reverse else sums


ONNX_OPERATORS: dict[str, Callable[..., Any]] = {
    "Abs": _unary(torch.abs),
    "Add": _variadic(torch.add),
    "And": _variadic(torch.logical_and),
    "ArgMax": _argmax,
    "AveragePool": layers.average_pool,
    "BatchNormalization": layers.batch_norm,
    "Cast": _cast,
    "CastLike": lambda x, like: x.to(like.dtype),
    "Ceil": _unary(torch.ceil),
    "Clip": _clip,
    "Concat": lambda *tensors, axis: torch.cat(tensors, axis),
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Conv": layers.conv,
    "Cos": _unary(torch.cos),
    "CumSum": _cumsum,
    "Div": _divide,
    "Dropout": layers.dropout,
    "Elu": lambda x, *, alpha=1.0: F.elu(x, alpha),
    "Equal": _variadic(torch.eq),
    "Erf": _unary(torch.erf),
    "Exp": _unary(torch.exp),
    "Expand": lambda x, *, shape: x.expand(torch.broadcast_shapes(x.shape, tuple(shape))),
    "Flatten": _flatten,
    "Floor": _unary(torch.floor),
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Gelu": lambda x, *, approximate="none": F.gelu(x, approximate=approximate),
    "Gemm": layers.gemm,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "Greater": _variadic(torch.gt),
    "GreaterOrEqual": _variadic(torch.ge),
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": _unary(F.hardswish),
    "Identity": lambda x: x,
    "InstanceNormalization": layers.instance_norm,
    "IsNaN": _unary(torch.isnan),
    "LayerNormalization": layers.layer_norm,
    "LeakyRelu": lambda x, *, alpha=0.01: F.leaky_relu(x, alpha),
    "Less": _variadic(torch.lt),
    "LessOrEqual": _variadic(torch.le),
    "Log": _unary(torch.log),
    "LogSoftmax": layers.log_softmax,
    "MatMul": _variadic(torch.matmul),
    "Max": _variadic(torch.maximum),
    "MaxPool": layers.max_pool,
    "Min": _variadic(torch.minimum),
    "Mish": _unary(F.mish),
    "Mul": _variadic(torch.mul),
    "Neg": _unary(torch.neg),
    "NegativeLogLikelihoodLoss": layers.likelihood_loss,
    "Not": _unary(torch.logical_not),
    "Or": _variadic(torch.logical_or),
    "Pad": _pad,
    "Pow": lambda x, exponent: x.pow(exponent).to(x.dtype),
    "PRelu": lambda x, slope: torch.where(x > 0, x, slope * x),
    "Range": _range,
    "Reciprocal": _unary(torch.reciprocal),
    "ReduceL2": _reduction(_length),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(_mean),
    "ReduceMin": _reduction(torch.amin),
    "ReduceSum": _reduction(torch.sum),
    "Relu": _unary(torch.relu),
    "Reshape": _reshape,
    "Selu": lambda x, *, alpha=1.6732632, gamma=1.050701: gamma * F.elu(x, alpha),
    "Shape": _shape,
    "Sigmoid": _unary(torch.sigmoid),
    "Sin": _unary(torch.sin),
    "Slice": _slice,
    "Softmax": layers.softmax,
    "SoftmaxCrossEntropyLoss": layers.cross_entropy_loss,
    "Softplus": _unary(F.softplus),
    "Split": _split,
    "Sqrt": _unary(torch.sqrt),
    "Squeeze": lambda x, *, axes=None: x.squeeze() if axes is None else x.squeeze(axes),
    "Sub": _variadic(torch.sub),
    "Sum": _variadic(torch.add),
    "Tanh": _unary(torch.tanh),
    "Tile": lambda x, *, repeats: x.repeat(repeats),
    "Transpose": lambda x, *, perm=(): x.permute(perm or list(range(x.ndim))[::-1]),
    "Trilu": lambda x, *, k=0, upper=1: x.triu(k) if upper else x.tril(k),
    "Unsqueeze": _unsqueeze,
    "Where": lambda condition, a, b: torch.where(condition, a, b),
}

GRAPHCORE_OPERATORS: dict[str, Callable[..., Any]] = {
    "Detach": _unary(torch.detach),
    "Gelu": lambda x: F.gelu(x, approximate="tanh"),
    "GroupNormalization": layers.group_norm,
    "IdentityLoss": layers.identity_loss,
    "L1": layers.l1_loss,
    "Nll": layers.nll_loss,
    "Scale": lambda x, *, scale: x * scale,
}

OPERATORS = {"": ONNX_OPERATORS, GRAPHCORE: GRAPHCORE_OPERATORS}
