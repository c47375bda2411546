"""Our kernels in the eager tier. They stand in for torch's below autograd, in both passes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ipukeras.compiler_core.kernels import eager_images, gemm, products
from ipukeras.compiler_core.kernels.passes import are_plain, current
from ipukeras.compiler_core.kernels.selection import Kernels
from ipukeras.compiler_core.utils import torch_private
from ipukeras.compiler_core.utils.attributes import assigned

_LEAST_WEIGHTS = 2**19


def _product_kernel(left: Tensor, right: Tensor) -> Any:
    is_plain = left.ndim == right.ndim == 2 and are_plain(left, right)
    return products.choose(current.kernels, left, right) if is_plain and current.kernels else None


def _mm(left: Tensor, right: Tensor) -> Tensor:
    return (_product_kernel(left, right) or torch.mm)(left, right)


def _addmm(bias: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Tensor:
    is_row = bias.shape == right.shape[1:] and bias.stride() == (1,) and are_plain(bias)
    if factors or not is_row or not (kernel := _product_kernel(left, right)):
        return torch.addmm(bias, left, right, **factors)
    if kernel is products.multiply_large:
        return gemm.multiply(left, right, bias)
    return kernel(left, right).add_(bias)


def _bmm(left: Tensor, right: Tensor) -> Tensor:
    is_plain = left.ndim == right.ndim == 3 and are_plain(left, right)
    is_ours = is_plain and current.kernels and products.suits_batch(current.kernels, left, right)
    return gemm.multiply(left, right) if is_ours else torch.bmm(left, right)


_KERNELS: dict[str, Any] = {
    "mm": _mm,
    "addmm": _addmm,
    "bmm": _bmm,
    **eager_images.KERNELS,
}


def repay_their_calls(module: nn.Module) -> bool:
    """With fewer weights, a call of Python for each product costs what it saves."""
    return sum(weight.numel() for weight in module.parameters()) >= _LEAST_WEIGHTS


@contextlib.contextmanager
def using(kernels: Kernels, is_traced: bool = False) -> Iterator[None]:
    """A traced graph's views rely on the layouts of torch's results, so it gets only products."""
    overriding = torch_private.override_operators(_KERNELS, "kernels")[0]
    with assigned(current, kernels=kernels, is_traced=is_traced), overriding():
        yield
