"""This table gives a torch function for each supported operator.

A function's positional parameters are the node's tensors. Its keyword-only parameters are
attributes, or inputs that must be constant; so `axes` arrives alike from the opsets that make it
an attribute and from those that make it an input. These keywords come from the graph instead:
`opset`, `outputs` (how many the node has), `first_type` (of its first input), `value_type` (of its
last) and `training`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ipukeras.popart import control_flow, layers, recurrent, resampling
from ipukeras.popart.dataflow import TORCH_TYPES
from ipukeras.popart.layers import Ints

GRAPHCORE = "ai.graphcore"


def _variadic(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *tensors: functools.reduce(function, tensors)


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduce(
        x: Tensor, *, axes: Ints = (), keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        if not axes and noop_with_empty_axes:  # each element is a set of its own
            return function(x[..., None], [-1], False).to(x.dtype)
        return function(x, list(axes or range(x.ndim)), bool(keepdims)).to(x.dtype)

    return reduce


def _extreme(function: Callable[..., Tensor], of_nothing: float) -> Callable[..., Tensor]:
    return lambda x, *how: function(x, *how) if x.numel() else x.sum(*how) + of_nothing


def _product(x: Tensor, axes: Ints, keepdims: bool) -> Tensor:
    for axis in axes:
        x = x.prod(axis, keepdim=True)
    return x if keepdims else x.squeeze(list(axes))


def _mean(x: Tensor, axes: Ints, keepdims: bool) -> Tensor:
    return (x if x.is_floating_point() else x.double()).mean(list(axes), keepdims)


def _length(x: Tensor, axes: Ints, keepdims: bool) -> Tensor:
    return torch.linalg.vector_norm(x if x.is_floating_point() else x.double(), 2, axes, keepdims)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def _clip(x: Tensor, *bounds: Tensor | None, min: Any = None, max: Any = None) -> Tensor:
    """The bounds were attributes until opset 11."""
    clamps: Any = torch.clamp_min, torch.clamp_max
    for bound, clamp in zip(bounds or (min, max), clamps, strict=False):
        x = x if bound is None else clamp(x, bound)
    return x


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


def _range(*, start: float, limit: float, delta: float, first_type: torch.dtype) -> Tensor:
    count = max(0, math.ceil((limit - start) / delta))
    return start + torch.arange(count, dtype=first_type) * delta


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
    mode: str = "constant",
    constant_value: float = 0,
    value: float = 0,
) -> Tensor:
    before, after = [0] * x.ndim, [0] * x.ndim
    for index, axis in enumerate(axes or range(x.ndim)):
        before[axis], after[axis] = pads[index], pads[index + len(pads) // 2]
    if mode == "constant":
        return layers.padded(x, before, after, constant_value or value)
    x = layers.padded(x, [min(n, 0) for n in before], [min(n, 0) for n in after])
    for axis, sides in enumerate(zip(before, after, strict=True)):
        if max(sides) > 0:
            places = np.pad(np.arange(x.shape[axis]), np.maximum(sides, 0), mode)  # type: ignore[call-overload]
            x = x.index_select(axis, torch.tensor(places.tolist(), device=x.device))
    return x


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


def _argmin(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    reverse = -x if x.is_floating_point() else ~x
    return _argmax(reverse, axis=axis, keepdims=keepdims, select_last_index=select_last_index)


def _top_k(
    x: Tensor, *, K: Ints = (), k: int = 0, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Tensor]:
    """Sorts always, and leaves ties in their order."""
    found = x.sort(dim=axis, descending=bool(largest), stable=True)
    return [each.narrow(axis, 0, K[0] if K else k) for each in found]


def _scatter(
    x: Tensor, at: Tensor, new: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    at = _from_start(at, x.shape[axis])
    if reduction == "none":
        return x.scatter(axis, at, new)
    how = {"add": "sum", "mul": "prod"}.get(reduction, f"a{reduction}")
    return x.scatter_reduce(axis, at, new, how)


def _scatter_nd(x: Tensor, at: Tensor, new: Tensor, *, reduction: str = "none") -> Tensor:
    places = _gather_nd(torch.arange(x.numel(), device=x.device).view(x.shape), at).flatten()
    return _scatter(x.flatten(), places, new.flatten(), reduction=reduction).view(x.shape)


def _one_hot(at: Tensor, *, depth: Any, values: Any, value_type: Any, axis: int = -1) -> Tensor:
    count = int(np.ravel(depth)[0])
    hits = _from_start(at, count)[..., None] == torch.arange(count, device=at.device)
    return torch.tensor(values, dtype=value_type, device=at.device)[hits.long()].movedim(-1, axis)


def _depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


def _space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    x = F.pixel_unshuffle(x, blocksize)
    return x.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2) if mode == "DCR" else x


def _eye_like(x: Tensor, *, dtype: int = 0, k: int = 0) -> Tensor:
    return torch.ones_like(x, dtype=TORCH_TYPES.get(dtype, x.dtype)).triu(k).tril(k)


def _reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    x = x.transpose(0, 1) if batch_axis else x
    times = torch.arange(x.shape[1], device=x.device)
    times = torch.where(times < lengths[:, None], lengths[:, None] - 1 - times, times)
    x = x[torch.arange(len(x), device=x.device)[:, None], times]
    return x.transpose(0, 1) if batch_axis else x


def _is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (x.isposinf() & bool(detect_positive)) | (x.isneginf() & bool(detect_negative))


def _shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return torch.where(x.abs() > lambd, x - bias * x.sign(), 0).to(x.dtype)


def _lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    return F.normalize(x, p, axis, torch.finfo(x.dtype).tiny)


def _compress(x: Tensor, *, condition: Sequence[bool], axis: int | None = None) -> Tensor:
    kept = torch.tensor(np.flatnonzero(condition).tolist(), dtype=torch.int64, device=x.device)
    return x.flatten()[kept] if axis is None else x.index_select(axis, kept)


def _cumsum(x: Tensor, *, axis: int, exclusive: int = 0, reverse: int = 0) -> Tensor:
    sums = (x.flip(axis) if reverse else x).cumsum(axis, dtype=x.dtype)
    if exclusive:
        zeros = torch.zeros_like(sums.narrow(axis, 0, 1))
        sums = torch.cat([zeros, sums.narrow(axis, 0, x.shape[axis] - 1)], axis)
    return sums.flip(axis) if reverse else sums


_AS_IN_TORCH = """Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Det Erf Exp Floor Greater
    IsNaN Less Log MatMul Mul Neg Reciprocal Relu Round Sigmoid Sign Sin Sinh Sqrt Sub Tan Tanh
    Where"""
ONNX_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in _AS_IN_TORCH.split()},
    **control_flow.OPERATORS,
    **recurrent.OPERATORS,
    "And": torch.logical_and,
    "ArgMax": _argmax,
    "ArgMin": _argmin,
    "AveragePool": layers.average_pool,
    "BatchNormalization": layers.batch_norm,
    "Cast": _cast,
    "CastLike": lambda x, like: x.to(like.dtype),
    "Celu": lambda x, *, alpha=1.0: F.celu(x, alpha),
    "Clip": _clip,
    "Compress": _compress,
    "Concat": lambda *tensors, axis: torch.cat(tensors, axis),
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Conv": layers.conv,
    "ConvTranspose": layers.conv_transpose,
    "CumSum": _cumsum,
    "DepthToSpace": _depth_to_space,
    "Div": _divide,
    "Dropout": layers.dropout,
    "Einsum": lambda *tensors, equation: torch.einsum(equation, *tensors),
    "Elu": lambda x, *, alpha=1.0: F.elu(x, alpha),
    "Equal": torch.eq,
    "Expand": lambda x, *, shape: x.expand(torch.broadcast_shapes(x.shape, tuple(shape))),
    "EyeLike": _eye_like,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Gelu": lambda x, *, approximate="none": F.gelu(x, approximate=approximate),
    "Gemm": layers.gemm,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "GreaterOrEqual": torch.ge,
    "Hardmax": layers.normalising(layers.first_greatest),
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": F.hardswish,
    "Identity": lambda x: x,
    "InstanceNormalization": layers.instance_norm,
    "IsInf": _is_inf,
    "LayerNormalization": layers.layer_norm,
    "LeakyRelu": lambda x, *, alpha=0.01: F.leaky_relu(x, alpha),
    "LessOrEqual": torch.le,
    "LogSoftmax": layers.normalising(torch.log_softmax),
    "LpNormalization": _lp_norm,
    "LpPool": layers.lp_pool,
    "LRN": layers.local_response_norm,
    "Max": _variadic(torch.maximum),
    "MaxPool": layers.max_pool,
    "MaxUnpool": layers.max_unpool,
    "Mean": lambda *tensors: functools.reduce(torch.add, tensors) / len(tensors),
    "MeanVarianceNormalization": layers.mean_variance_norm,
    "Min": _variadic(torch.minimum),
    "Mish": F.mish,
    "Mod": lambda a, b, *, fmod=0: a.fmod(b) if fmod else a.remainder(b),
    "NegativeLogLikelihoodLoss": functools.partial(layers.likelihood_loss, lambda x: x),
    "Not": torch.logical_not,
    "OneHot": _one_hot,
    "Or": torch.logical_or,
    "Pad": _pad,
    "Pow": lambda x, exponent: x.pow(exponent).to(x.dtype),
    "PRelu": lambda x, slope: torch.where(x > 0, x, slope * x),
    "Range": _range,
    "ReduceL1": _reduction(lambda x, *how: x.abs().sum(*how)),
    "ReduceL2": _reduction(_length),
    "ReduceLogSum": _reduction(lambda x, *how: x.sum(*how).log()),
    "ReduceLogSumExp": _reduction(torch.logsumexp),
    "ReduceMax": _reduction(_extreme(torch.amax, -math.inf)),
    "ReduceMean": _reduction(_mean),
    "ReduceMin": _reduction(_extreme(torch.amin, math.inf)),
    "ReduceProd": _reduction(_product),
    "ReduceSum": _reduction(torch.sum),
    "ReduceSumSquare": _reduction(lambda x, *how: x.square().sum(*how)),
    "Reshape": _reshape,
    "Resize": resampling.resize,
    "ReverseSequence": _reverse_sequence,
    "Scatter": _scatter,
    "ScatterElements": _scatter,
    "ScatterND": _scatter_nd,
    "Selu": lambda x, *, alpha=1.6732632, gamma=1.050701: gamma * F.elu(x, alpha),
    "Shape": _shape,
    "Shrink": _shrink,
    "Size": lambda x: torch.tensor(x.numel()),
    "Slice": _slice,
    "Softmax": layers.normalising(torch.softmax),
    "SoftmaxCrossEntropyLoss": functools.partial(
        layers.likelihood_loss, lambda x: x.log_softmax(1)
    ),
    "Softplus": F.softplus,
    "Softsign": F.softsign,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": lambda x, *, axes=None: x.squeeze() if axes is None else x.squeeze(axes),
    "Sum": _variadic(torch.add),
    "ThresholdedRelu": lambda x, *, alpha=1.0: torch.where(x > alpha, x, 0),
    "Tile": lambda x, *, repeats: x.repeat(repeats),
    "TopK": _top_k,
    "Transpose": lambda x, *, perm=(): x.permute(perm or list(range(x.ndim))[::-1]),
    "Trilu": lambda x, *, k=0, upper=1: x.triu(k) if upper else x.tril(k),
    "Unsqueeze": _unsqueeze,
    "Upsample": resampling.upsample,
    "Xor": torch.logical_xor,
}

GRAPHCORE_OPERATORS: dict[str, Callable[..., Any]] = {
    "Detach": torch.detach,
    "Gelu": lambda x: F.gelu(x, approximate="tanh"),
    "GroupNormalization": layers.group_norm,
    "IdentityLoss": layers.identity_loss,
    "L1": layers.l1_loss,
    "Nll": layers.nll_loss,
    "Scale": lambda x, *, scale: x * scale,
}

OPERATORS = {"": ONNX_OPERATORS, GRAPHCORE: GRAPHCORE_OPERATORS}
