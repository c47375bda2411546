"""Our two kernels for matrix products, and where each is ahead of the default BLAS."""

import functools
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


@functools.cache
def _has_registered() -> bool:
    return bool(native.call("products", "register_kernel"))


def _has_native_kernel() -> bool:
    return native.library("products") is not None and _has_registered()


def _first_call(left: Tensor, right: Tensor) -> Tensor:
    """The native kernel takes this function's place, so that a program never enters Python."""
    is_native = torch_private.has_values(left) and _has_native_kernel()
    return multiply_small(left, right) if is_native else left @ right


multiply_large = define("multiply_large", _SCHEMA, _large)
multiply_small = define("multiply_small", _SCHEMA, _first_call)


def choose(kernels: Kernels, left: Tensor, right: Tensor, is_traced: bool = False) -> Any:
    """Returns the operator for these two matrices, or None if they are left to torch.

    A program calls the small kernel directly, but must enter Python for the large one.
    """
    (rows, inner), (depth, columns) = left.shape, right.shape
    if (size := rows * inner * columns) < _LEAST_PRODUCTS or depth != inner:
        return None
    if not (left.is_cpu and right.is_cpu and left.dtype is right.dtype is torch.float32):
        return None
    is_behind = kernels.has("slow BLAS")
    repays_call = size >= _LARGE / (8 if is_traced else 32)
    large = multiply_large if is_behind and repays_call and gemm.is_available() else None
    repays_packing = not is_traced and (size >= _LARGE / 4 or (rows >= 64 and columns >= 8))
    if is_behind and inner <= 32 and min(rows, columns) >= 32:  # of low rank
        suits = True
    elif size >= _LARGE or (large and repays_packing):
        return large
    # The small one needs long vectors: the rows of `right`, or its columns with the rows of `left`.
    elif right.stride(1) == 1:
        suits = rows >= 4 and (columns >= 32 or 8 <= columns <= inner / 8)
    else:
        suits = left.stride(1) == right.stride(0) == 1 and inner >= min(256, 8 * columns)
    # Asked now, because while compiling torch remembers the first kernel that it finds.
    return multiply_small if suits and _has_native_kernel() else large


def suits_batch(kernels: Kernels, left: Tensor, right: Tensor) -> bool:
    fills_tiles = min(*left.shape[1:], right.shape[2]) >= 8
    is_large = left.numel() * right.shape[2] >= _LARGE / 8
    suits = fills_tiles and is_large and kernels.has("slow BLAS") and gemm.is_available()
    return suits and bool(checks.result_shape(torch.bmm, left, right, axis=1))
