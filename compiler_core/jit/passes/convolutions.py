"""Runs a graph's 1-D and 2-D convolutions and max pooling with channels last."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ipukeras.compiler_core.jit.passes.editing import add, aten, calls, replace, value
from ipukeras.compiler_core.kernels import convolutions
from ipukeras.compiler_core.kernels.convolutions import TO_FIRST, TO_LAST, Geometry
from ipukeras.compiler_core.utils import torch_private

POOLING = (aten.max_pool2d_with_indices.default, aten.max_pool2d_with_indices_backward.default)


def _is_on_images(node: fx.Node) -> bool:
    first = value(node.args[0])
    dims = (4,) if node.target in POOLING else (3, 4)
    return first.is_cpu and first.ndim in dims and first.is_floating_point() and first.numel() > 0


def _planar(node: Any) -> fx.Node:
    return node if value(node).ndim == 4 else add(node.graph, aten.unsqueeze.default, node, 2)


def _shaped_like(node: fx.Node, given: Any) -> fx.Node:
    return node if value(given).ndim == 4 else add(node.graph, aten.squeeze.dim, node, 2)


def _last(node: Any) -> fx.Node:
    graph = node.graph
    permuted = add(graph, aten.permute.default, _planar(node), TO_LAST)
    if value(permuted).is_contiguous():
        return permuted
    return add(graph, aten.clone.default, permuted, memory_format=torch.contiguous_format)


def _first(node: fx.Node) -> fx.Node:
    return add(node.graph, aten.permute.default, node, TO_FIRST)


def _geometry(images: Any, filters: Any, bias: Any, settings: Any, gradient: Any) -> Geometry:
    images, filters, bias, gradient = fx.node.map_arg((images, filters, bias, gradient), value)
    if geometry := convolutions.geometry_of(images, filters, bias, settings, gradient):
        return geometry
    raise ValueError("torch refuses the arguments of a convolution")  # an eager step says why


def _rewrite_forward(node: Any) -> None:
    images, filters, bias, *settings = node.args
    geometry, images = _geometry(images, filters, bias, settings, None), _last(images)
    result = add(node.graph, convolutions.convolve, images, _planar(filters), *geometry)
    if bias is not None:  # on its own, it fuses with what follows
        result = add(node.graph, aten.add.Tensor, result, bias)
    replace(node, _shaped_like(_first(result), filters))


def _rewrite_backward(node: Any) -> None:
    gradient, images, filters, _, *settings, wanted = node.args
    graph, geometry = node.graph, _geometry(images, filters, None, settings, gradient)
    gradient, images = _last(gradient), _last(images)
    results = {2: add(graph, aten.sum.dim_IntList, gradient, [0, 1, 2])}
    if any(wanted[:2]):
        arguments = gradient, images, _planar(filters), *geometry, *wanted[:2]
        both = add(graph, convolutions.convolve_backward, *arguments)
        results.update({at: add(graph, operator.getitem, both, at) for at in (0, 1)})
    for user in list(node.users):
        if user.users:
            result = _first(results[0]) if user.args[1] == 0 else results[user.args[1]]
            replace(user, result if user.args[1] == 2 else _shaped_like(result, filters))
        else:
            graph.erase_node(user)
    graph.erase_node(node)


def _rewrite_pooling(node: fx.Node) -> None:
    """torch's kernels are well ahead of the loops that Inductor writes for pooling."""
    for position in range(2 if node.target is POOLING[1] else 1):
        node.update_arg(position, _first(_last(node.args[position])))
    torch_private.leave_to_torch(node)


_REWRITES: dict[Any, Callable[[Any], None]] = {
    aten.convolution.default: _rewrite_forward,
    aten.convolution_backward.default: _rewrite_backward,
    **dict.fromkeys(POOLING, _rewrite_pooling),
}


def run(graph: fx.Graph) -> None:
    for node in filter(_is_on_images, calls(graph, *_REWRITES)):
        with graph.inserting_before(node):
            _REWRITES[node.target](node)
