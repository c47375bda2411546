"""Our passes over a graph, run after it is made functional and before Inductor lowers it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from ipukeras.compiler_core.jit.passes import convolutions, dead_positions, group_norm
from ipukeras.compiler_core.jit.passes.editing import add, aten, calls, replace, value
from ipukeras.compiler_core.kernels import attention, hashing, products
from ipukeras.compiler_core.kernels.selection import Kernels
from ipukeras.compiler_core.utils import torch_private

_STRIDED = (aten.as_strided.default, aten.as_strided_scatter.default)


def decompositions(device: torch.device) -> dict[Any, Callable[..., Any] | None]:
    """Changes to Inductor's table. An operator with None reaches the passes whole."""
    ours: dict[Any, Any] = {hashing.hashed_bits: hashing.spelled_out}
    if device.type == "cpu":
        ours |= group_norm.DECOMPOSITIONS | dict.fromkeys(convolutions.POOLING)
    return ours


def _store_broadcasts(graph: fx.Graph) -> None:
    """Inductor would work these out again for every element that they are broadcast to.

    They are scalars, such as the update's flag, and choices, such as an attention mask.
    """

    def size(node: fx.Node) -> int:
        result = node.meta.get("val")
        return result.numel() if isinstance(result, Tensor) else 0

    for node in list(graph.nodes):
        large_users = [user for user in node.users if size(user) > size(node)]
        is_computed = torch.Tag.pointwise in getattr(node.target, "tags", ())
        if is_computed and large_users and (size(node) == 1 or node.target is aten.where.self):
            with graph.inserting_after(node):
                stored = add(graph, torch_private.storing_operator(), node, value(node).stride())
            for user in large_users:
                user.replace_input_with(node, stored)


def _name_reshapes(graph: fx.Graph) -> None:
    """Global pooling of a module with channels last spells its reshapes as strided views."""
    node: Any
    for node in calls(graph, *_STRIDED):
        # The first argument gives the memory. A scatter's second is what it writes there.
        at = int(node.target is aten.as_strided_scatter.default)
        source, shape, strides, *offset = node.args[at:]
        view, whole = torch.empty_strided(shape, strides, device="meta"), value(node.args[0])
        is_dense = view.is_contiguous() and whole.is_contiguous()
        is_shifted = any(offset) or whole.storage_offset() or node.kwargs
        if is_dense and view.numel() == whole.numel() and not is_shifted:
            node.target, node.args = aten.reshape.default, (source, list(value(node).shape))


def _choose_products(graph: fx.Graph, kernels: Kernels) -> None:
    """Gives matrix products to our kernels, where those are ahead."""
    for node in calls(graph, aten.mm.default, aten.addmm.default):
        *bias, left, right = node.args
        kernel = products.choose(kernels, value(left), value(right), is_traced=True)
        if kernel and not node.kwargs:
            with graph.inserting_before(node):
                result = add(graph, kernel, left, right)
                replace(node, add(graph, aten.add.Tensor, result, *bias) if bias else result)


def _choose_attention(graph: fx.Graph, kernels: Kernels) -> None:
    node: Any
    for node in calls(graph, *attention.OPERATORS):
        args = node.args
        given = args if node.target is torch_private.fused_attention else args[1:4] + args[6:]
        values, options = fx.node.map_arg((given, node.kwargs), value)
        if attention.replaces_fused(kernels, *values, **options):
            with graph.inserting_before(node):
                replace(node, add(graph, attention.OPERATORS[node.target], *args, **node.kwargs))


def run(module: fx.GraphModule, kernels: Kernels) -> None:
    graph = module.graph
    _name_reshapes(graph)
    # Strided views name positions in memory, which a new layout or shape would move.
    if not calls(graph, *_STRIDED):
        for node in calls(graph, aten.view.default):
            node.target = aten.reshape.default
        dead_positions.run(graph)
        convolutions.run(graph)
    _choose_products(graph, kernels)
    _choose_attention(graph, kernels)
    _store_broadcasts(graph)
    graph.eliminate_dead_code()
    module.recompile()
