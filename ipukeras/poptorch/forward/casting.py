"""PopTorch has rules for operations whose tensors differ in type, which stock PyTorch refuses."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional as F

from ipukeras.compiler_core import trees

Function = Callable[..., Any]
_CONTAINERS = tuple, list, dict


def functions_named(names: str) -> frozenset[Function]:
    owners = (F, torch, torch.Tensor)
    return frozenset(
        getattr(owner, name) for name in names.split() for owner in owners if hasattr(owner, name)
    )


LOSSES = functions_named(
    """l1_loss mse_loss cross_entropy nll_loss binary_cross_entropy kl_div poisson_nll_loss
    binary_cross_entropy_with_logits hinge_embedding_loss smooth_l1_loss soft_margin_loss ctc_loss
    cosine_embedding_loss margin_ranking_loss triplet_margin_loss"""
)
CONVOLUTIONS = functions_named(
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution"
)
_LINEAR = functions_named("linear bilinear")
_PRODUCTS = functions_named(
    "matmul __matmul__ __rmatmul__ mm bmm mv dot addmm baddbmm addmv einsum tensordot"
)
PRODUCTS = CONVOLUTIONS | _LINEAR | _PRODUCTS
# Their first argument is the activation, whose type the weights take.
_LAYERS = (
    CONVOLUTIONS
    | _LINEAR
    | functions_named(
        """prelu multi_head_attention_forward scaled_dot_product_attention lstm gru rnn_tanh
        rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell"""
    )
)
MASKING = functions_named(
    "__setitem__ __getitem__ masked_fill masked_fill_ masked_select index_put index_put_"
)
TRACKING = frozenset([F.batch_norm, F.instance_norm])
_STATISTICS = ("running_mean", "running_var")  # their second and third arguments
_NORMS = functions_named("batch_norm instance_norm layer_norm group_norm rms_norm")
# The position and name of an argument that an IPU takes as int32, and PyTorch only as int64.
_INDICES = {F.cross_entropy: (1, "target"), F.nll_loss: (1, "target"), F.one_hot: (0, "input")}
CASTING = LOSSES | _LAYERS | _NORMS | _PRODUCTS | frozenset(_INDICES)


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    found = []
    if isinstance(value, _CONTAINERS):
        for item in value.values() if isinstance(value, dict) else value:
            if isinstance(item, torch.Tensor):
                found.append(item)
            elif isinstance(item, _CONTAINERS) and item:
                found += tensors_in(item)
    return found


def _cast(value: Any, dtype: torch.dtype) -> Any:
    return trees.map_tensors(
        lambda item: item.to(dtype) if item.is_floating_point() else item, value
    )


def _long(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.long() if tensor.dtype == torch.int32 else tensor


def _common_type(floats: list[torch.Tensor]) -> torch.dtype:
    return max((tensor.dtype for tensor in floats), key=lambda dtype: dtype.itemsize)


def call_with_casts(func: Function, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Calls one of the `CASTING` functions."""
    if func in _INDICES:
        position, name = _INDICES[func]
        args = tuple(
            trees.map_tensors(_long, arg) if i == position else arg for i, arg in enumerate(args)
        )
        kwargs = {key: _long(arg) if key == name else arg for key, arg in kwargs.items()}
    floats = [tensor for tensor in tensors_in((args, kwargs)) if tensor.is_floating_point()]
    if len({tensor.dtype for tensor in floats}) <= 1:
        return call_in_half_or_float(func, args, kwargs)
    if func in _NORMS:
        return _normalise(func, args, kwargs, floats)
    if func in _LAYERS:
        dtype = floats[0].dtype
    elif func in _PRODUCTS:
        activations = [tensor for tensor in floats if not isinstance(tensor, torch.nn.Parameter)]
        dtype = _common_type(activations or floats)
    else:
        dtype = _common_type(floats)
    return call_in_half_or_float(func, _cast(args, dtype), _cast(kwargs, dtype))


def _normalise(func: Function, args: tuple, kwargs: dict, floats: list[torch.Tensor]) -> Any:
    """Normalises in the widest type, and keeps the types of the activation and the statistics."""
    wide_args, wide_kwargs = _cast((args, kwargs), _common_type(floats))
    result = func(*wide_args, **wide_kwargs)
    if func in TRACKING:
        given = [*args[1:3], *map(kwargs.get, _STATISTICS)]
        widened = [*wide_args[1:3], *map(wide_kwargs.get, _STATISTICS)]
        for statistic, wide in zip(given, widened, strict=True):
            if statistic is not None and statistic is not wide:
                statistic.copy_(wide)
    return result.to(floats[0].dtype)


def call_in_half_or_float(func: Function, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Calls `func`, by way of float32 if it has no kernel for float16, or for a mix of the two."""
    try:
        return func(*args, **kwargs)
    except RuntimeError as error:
        types = {tensor.dtype for tensor in tensors_in((args, kwargs))}
        is_mixed = torch.float32 in types
        words = ("Half", "type") if is_mixed else ("Half",)
        is_about_types = torch.float16 in types and any(word in str(error) for word in words)
        if "out" in kwargs or not is_about_types:
            raise
    wide_args = _cast(args, torch.float32)
    result = func(*wide_args, **_cast(kwargs, torch.float32))
    name = getattr(func, "__name__", "")
    if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
        return args[0] if args[0] is wide_args[0] else args[0].copy_(wide_args[0])
    return result if is_mixed else _cast(result, torch.float16)


def with_bool_masks(args: tuple) -> tuple:
    """Converts the mask of one of `MASKING` to bool, since torch 2.0 took masks of uint8."""
    mask = trees.map_tensors(
        lambda item: item.bool() if item.dtype is torch.uint8 else item, args[1:2]
    )
    return args[0], *mask, *args[2:]


def without_statistics(args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """Gives one of `TRACKING` copies of its running statistics, so that they do not move."""
    kept = {name: kwargs[name] for name in _STATISTICS if name in kwargs}
    copies, by_name = trees.map_tensors(torch.clone, (args[1:3], kept))
    return (args[0], *copies, *args[3:]), kwargs | by_name


def strided_group_norm(
    input: torch.Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> torch.Tensor:
    """Normalises by groups, with channel c in group c % num_groups."""
    order = torch.arange(input.shape[1], device=input.device).view(-1, num_groups).T.flatten()
    scales = trees.map_tensors(lambda each: each[order], (weight, bias))
    result = call_with_casts(F.group_norm, (input[:, order], num_groups, *scales, eps), {})
    return result[:, order.argsort()]


def check_recurrent_input(layer: torch.nn.RNNBase, input: torch.Tensor, batch_sizes: Any) -> None:
    """Makes the layer's own check of shapes, without its demand for input of the weights' type."""
    dtype = next(layer.parameters()).dtype
    type(layer).check_input(layer, _cast(input, dtype), batch_sizes)


_TO_IPU = torch.Tensor.ipu  # type: ignore[attr-defined]


def _is_ipu(value: Any) -> bool:
    return isinstance(value, str | torch.device) and str(value).startswith("ipu")


def without_ipu(
    func: Function, args: tuple, kwargs: dict[str, Any], device: torch.device
) -> tuple[Function, tuple, dict[str, Any]]:
    """Returns the same call, with `device` in place of the "ipu" that PopTorch's tensors are on."""
    if func is _TO_IPU:
        return torch.Tensor.to, (args[0], device), {}
    if func is torch.Tensor.to:
        args = tuple(device if _is_ipu(arg) else arg for arg in args)
    is_named = "device" in kwargs and _is_ipu(kwargs["device"])
    return func, args, kwargs | {"device": device} if is_named else kwargs
