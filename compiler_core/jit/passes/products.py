"""Gives a graph's matrix products to our kernels, where those are ahead."""

from torch import fx

from ipukeras.compiler_core.jit.passes.editing import add, aten, calls, replace, value
from ipukeras.compiler_core.kernels import products
from ipukeras.compiler_core.kernels.selection import Kernels


def run(graph: fx.Graph, kernels: Kernels) -> None:
    for node in calls(graph, aten.mm.default, aten.addmm.default):
        *bias, left, right = node.args
        if not node.kwargs and (kernel := products.choose(kernels, value(left), value(right))):
            with graph.inserting_before(node):
                result = add(graph, kernel, left, right)
                replace(node, add(graph, aten.add.Tensor, result, *bias) if bias else result)
