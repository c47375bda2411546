"""Gives a matrix product to another kernel where that is ahead of the default BLAS.

On some processors oneDNN is far ahead for large products. For small ones, we have our own.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from ipukeras.compiler_core.jit.passes.editing import add, aten, calls, replace, sample, value
from ipukeras.compiler_core.kernels import native
from ipukeras.compiler_core.kernels.autotune import Kernels
from ipukeras.compiler_core.kernels.operators import define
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
    challenger = multiply_large if size >= _LARGE else multiply_small

    def trials() -> list[Callable[[], Any]]:
        if challenger is multiply_small:
            _has_native_kernel()  # now: while compiling, torch remembers the first kernel it finds
        factors = sample(left), sample(right)
        return [functools.partial(kernel, *factors) for kernel in (aten.mm.default, challenger)]

    layouts = [(list(factor.shape), factor.stride()) for factor in (left, right)]
    return challenger if kernels.fastest(f"product of {layouts}", trials) else None


def run(graph: fx.Graph, kernels: Kernels) -> None:
    for node in calls(graph, aten.mm.default, aten.addmm.default):
        *bias, left, right = node.args
        if not node.kwargs and (kernel := _better_kernel(kernels, value(left), value(right))):
            with graph.inserting_before(node):
                result = add(graph, kernel, left, right)
                replace(node, add(graph, aten.add.Tensor, result, *bias) if bias else result)
