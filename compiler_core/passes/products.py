"""Gives large matrix products to oneDNN, on processors where it is ahead of the default BLAS."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from ipukeras.compiler_core import torch_private
from ipukeras.compiler_core.machine import Kernels
from ipukeras.compiler_core.passes.editing import add, aten, calls, define, replace, sample, value

_LEAST_PRODUCTS = 2**24  # below this, the cost of the call decides


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    if not torch_private.has_values(left):
        return left.new_empty(len(left), right.shape[1])
    is_dense = right.is_contiguous() or right.T.is_contiguous()
    return torch_private.onednn_linear(left, right.T if is_dense else right.T.contiguous())


multiply = define("multiply", "(Tensor left, Tensor right) -> Tensor", _multiply)


def _prefers_onednn(kernels: Kernels, left: Tensor, right: Tensor) -> bool:
    is_large = left.numel() * right.shape[1] >= _LEAST_PRODUCTS
    if not (is_large and left.is_cpu and left.dtype is torch.float32):
        return False

    def trials() -> list[Callable[[], Any]]:
        factors = sample(left), sample(right)
        both = [lambda: torch.mm(*factors), lambda: _multiply(*factors)]
        return both if torch.backends.mkldnn.is_available() else both[:1]

    layouts = [(list(factor.shape), factor.stride()) for factor in (left, right)]
    return kernels.fastest(f"product of {layouts}", trials) == 1


def run(graph: fx.Graph, kernels: Kernels) -> None:
    for node in calls(graph, aten.mm.default, aten.addmm.default):
        *bias, left, right = node.args
        if node.kwargs or not _prefers_onednn(kernels, value(left), value(right)):
            continue
        with graph.inserting_before(node):
            result = add(graph, multiply, left, right)
            replace(node, add(graph, aten.add.Tensor, result, *bias) if bias else result)
