"""Gives a matrix product to another kernel where that is ahead of the default BLAS.

On some processors oneDNN is far ahead for large products. For small ones, we have our own.
"""

import functools
from typing import Any

import torch
from torch import Tensor, fx

from ipukeras.compiler_core.jit.passes.editing import add, aten, calls, replace, value
from ipukeras.compiler_core.kernels import native
from ipukeras.compiler_core.kernels.operators import define
from ipukeras.compiler_core.kernels.selection import Kernels
from ipukeras.compiler_core.utils import torch_private

# Counts of multiplications. Below the first, the cost of the call decides.
_LEAST_PRODUCTS, _LARGE = 2**14, 2**24
_SCHEMA = "(Tensor left, Tensor right) -> Tensor"


def _through_onednn(left: Tensor, right: Tensor) -> Tensor:
    if not (torch_private.has_values(left) and torch.backends.mkldnn.is_available()):
        return left @ right
    is_dense = right.is_contiguous() or right.T.is_contiguous()
    return torch_private.onednn_linear(left, right.T if is_dense else right.T.contiguous())


@functools.cache
def _has_native_kernel() -> bool:
    return bool(native.library("products") and native.call("products", "register_kernel"))


def _first_call(left: Tensor, right: Tensor) -> Tensor:
    """The native kernel takes this function's place, so that a program never enters Python."""
    is_native = torch_private.has_values(left) and _has_native_kernel()
    return multiply_small(left, right) if is_native else left @ right


multiply_large = define("multiply_large", _SCHEMA, _through_onednn)
multiply_small = define("multiply_small", _SCHEMA, _first_call)


def _better_kernel(kernels: Kernels, left: Tensor, right: Tensor) -> Any:
    size = left.numel() * right.shape[1]
    if not (size and size >= _LEAST_PRODUCTS and left.is_cpu and left.dtype is torch.float32):
        return None
    if size >= _LARGE:
        return multiply_large if kernels.has("slow BLAS") else None
    (rows, inner), columns = left.shape, right.shape[1]
    # Ours needs long vectors: the rows of `right`, or its columns with the rows of `left`.
    if right.stride(1) == 1:
        suits = rows >= 4 and columns >= 8
    else:
        suits = left.stride(1) == right.stride(0) == 1 and inner >= min(256, 8 * columns)
    # Asked now, because while compiling torch remembers the first kernel that it finds.
    return multiply_small if suits and _has_native_kernel() else None


def run(graph: fx.Graph, kernels: Kernels) -> None:
    for node in calls(graph, aten.mm.default, aten.addmm.default):
        *bias, left, right = node.args
        if not node.kwargs and (kernel := _better_kernel(kernels, value(left), value(right))):
            with graph.inserting_before(node):
                result = add(graph, kernel, left, right)
                replace(node, add(graph, aten.add.Tensor, result, *bias) if bias else result)
