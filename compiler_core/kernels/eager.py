"""Our kernels in the eager tier. They stand in for torch's below autograd, in both passes."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ipukeras.compiler_core.kernels import (
    activations,
    attention,
    eager_images,
    gemm,
    group_norm,
    products,
)
from ipukeras.compiler_core.kernels.passes import are_plain, current
from ipukeras.compiler_core.kernels.selection import Kernels
from ipukeras.compiler_core.utils import torch_private
from ipukeras.compiler_core.utils.attributes import assigned

_LEAST_WEIGHTS = 2**19
_LEAST_PRODUCTS = 2**23  # of the average linear layer
_OF_SEQUENCES = nn.GRU, nn.LSTM, nn.MultiheadAttention


def _product_kernel(left: Tensor, right: Tensor, *others: Tensor) -> Any:
    is_plain = left.ndim == right.ndim == 2 and are_plain(left, right, *others)
    return products.choose(current.kernels, left, right) if is_plain and current.kernels else None


def _mm(left: Tensor, right: Tensor) -> Tensor:
    kernel = _product_kernel(left, right) or torch.mm
    return (gemm.multiply if kernel is products.multiply_large else kernel)(left, right)


def _addmm(bias: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Tensor:
    is_row = bias.shape == right.shape[1:] and bias.stride() == (1,)
    if factors or not is_row or not (kernel := _product_kernel(left, right, bias)):
        return torch.addmm(bias, left, right, **factors)
    if kernel is products.multiply_large:
        return gemm.multiply(left, right, bias)
    return kernel(left, right).add_(bias)


def _addmm_(out: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Any:
    is_large = not factors and _product_kernel(left, right, out) is products.multiply_large
    if not (is_large and out.is_contiguous()):
        return NotImplemented
    is_apart = out.untyped_storage() not in (left.untyped_storage(), right.untyped_storage())
    fits = is_apart and out.shape == (len(left), right.shape[1])
    return gemm.multiply(left, right, out=out, adds=True) if fits else NotImplemented


def _addmm_activation(*factors: Tensor, use_gelu: bool = False, **options: Any) -> Tensor:
    """The fast path of `nn.TransformerEncoderLayer` calls it, and it would bypass our product."""
    result = _addmm(*factors, **options)
    return torch.ops.aten.gelu_(result) if use_gelu else result.relu_()


def _bmm(left: Tensor, right: Tensor) -> Tensor:
    is_plain = left.ndim == right.ndim == 3 and are_plain(left, right)
    is_ours = is_plain and current.kernels and products.suits_batch(current.kernels, left, right)
    return gemm.multiply(left, right) if is_ours else torch.bmm(left, right)


def _attention(*args: Any, **options: Any) -> Any:
    is_ours = _takes_attention(args, args, options)
    return attention.fused(*args, **options) if is_ours else NotImplemented


def _attention_backward(*args: Any, **options: Any) -> Any:
    is_ours = _takes_attention(args, args[1:4] + args[6:], options)
    return attention.fused_backward(*args, **options) if is_ours else NotImplemented


def _takes_attention(args: Any, of_forward: Any, options: dict[str, Any]) -> bool:
    tensors = (each for each in (*args, *options.values()) if isinstance(each, Tensor))
    kernels = current.kernels if are_plain(*tensors) else None
    return kernels is not None and attention.replaces_fused(kernels, *of_forward, **options)


_KERNELS: dict[str, Any] = {
    "mm": _mm,
    "addmm": _addmm,
    "addmm_": _addmm_,
    "_addmm_activation": _addmm_activation,
    "bmm": _bmm,
    "gelu": activations.gelu,
    "gelu_backward": activations.gelu_backward,
    "mish": activations.mish,
    "mish_backward": activations.mish_backward,
    torch_private.fused_attention.name(): _attention,
    torch_private.fused_attention_backward.name(): _attention_backward,
    **eager_images.KERNELS,
    **group_norm.KERNELS,
}


def repay_their_calls(module: nn.Module) -> bool:
    """With few weights, each used once a row, a call of Python costs what a product saves."""
    has_sequences = any(isinstance(layer, _OF_SEQUENCES) for layer in module.modules())
    return has_sequences or sum(weight.numel() for weight in module.parameters()) >= _LEAST_WEIGHTS


def least_rows(module: nn.Module, kernels: Kernels) -> float:
    """Returns the size of batch from which they repay their calls even with few weights."""
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
    weights = sum(layer.in_features * layer.out_features for layer in layers)
    is_behind = weights and kernels.has("slow BLAS")
    return _LEAST_PRODUCTS * len(layers) / weights if is_behind else math.inf


@contextlib.contextmanager
def using(kernels: Kernels, is_traced: bool = False) -> Iterator[None]:
    """A traced graph's views rely on the layouts of torch's results, so it gets only products."""
    overriding = torch_private.override_operators(_KERNELS, "kernels")[0]
    with assigned(current, kernels=kernels, is_traced=is_traced), overriding():
        yield
