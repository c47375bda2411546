"""Our two kernels for matrix products, and where each is ahead of the default BLAS."""

from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core.kernels import checks, gemm, native
from ipukeras.compiler_core.kernels.operators import define
from ipukeras.compiler_core.kernels.selection import Kernels
from ipukeras.compiler_core.utils import torch_private

# Counts of multiplications. Below the first, the cost of the call decides.
_LEAST_PRODUCTS, _LARGE = 2**14, 2**24
_SCHEMA = "(Tensor left, Tensor right) -> Tensor"


def _large(left: Tensor, right: Tensor) -> Tensor:
    is_native = torch_private.has_values(left) and gemm.is_available()
    return gemm.multiply(left, right) if is_native else left @ right


def _has_native_kernel() -> bool:
    return bool(native.library("products") and native.call("products", "register_kernel"))


def _first_call(left: Tensor, right: Tensor) -> Tensor:
    """The native kernel takes this function's place, so that a program never enters Python."""
    is_native = torch_private.has_values(left) and _has_native_kernel()
    return multiply_small(left, right) if is_native else left @ right


multiply_large = define("multiply_large", _SCHEMA, _large)
multiply_small = define("multiply_small", _SCHEMA, _first_call)


def _suits_gemm(kernels: Kernels, size: int) -> bool:
    return size >= _LARGE / 8 and kernels.has("slow BLAS") and gemm.is_available()


def choose(kernels: Kernels, left: Tensor, right: Tensor) -> Any:
    size = left.numel() * right.shape[1]
    if not (size and size >= _LEAST_PRODUCTS and left.is_cpu and left.dtype is torch.float32):
        return None
    if not checks.result_shape(torch.mm, left, right):
        return None
    large = multiply_large if _suits_gemm(kernels, size) else None
    (rows, inner), columns = left.shape, right.shape[1]
    if inner <= 16 and min(rows, columns) >= 32 and kernels.has("slow BLAS"):  # of low rank
        suits = True
    elif size >= _LARGE:
        return large
    # Ours needs long vectors: the rows of `right`, or its columns with the rows of `left`.
    elif right.stride(1) == 1:
        suits = rows >= 4 and columns >= 8
    elif large and rows >= 64 and columns >= 16:  # which repay transposing `right`
        return large
    else:
        suits = left.stride(1) == right.stride(0) == 1 and inner >= min(256, 8 * columns)
    # Asked now, because while compiling torch remembers the first kernel that it finds.
    return multiply_small if suits and _has_native_kernel() else large


def suits_batch(kernels: Kernels, left: Tensor, right: Tensor) -> bool:
    fills_tiles = min(*left.shape[1:], right.shape[2]) >= 8
    suits = fills_tiles and _suits_gemm(kernels, left.numel() * right.shape[2])
    return suits and bool(checks.result_shape(torch.bmm, left, right, axis=1))
