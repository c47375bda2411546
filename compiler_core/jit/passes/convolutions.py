"""Runs 2-D convolutions and max pooling with channels last, each by a kernel that suits it.

The two operators here take and return contiguous (N, H, W, C) tensors. Their layout is thus
beyond doubt, and Inductor lays out everything between them to match.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ipukeras.compiler_core.jit.passes import depthwise, unfolded, winograd
from ipukeras.compiler_core.jit.passes.editing import add, aten, calls, replace, value
from ipukeras.compiler_core.kernels import native
from ipukeras.compiler_core.kernels.operators import define
from ipukeras.compiler_core.utils import torch_private

POOLING = (aten.max_pool2d_with_indices.default, aten.max_pool2d_with_indices_backward.default)
_TO_LAST, _TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]
_LEAST_PRODUCTS = 2**24  # below this, the cost of the calls decides
_LEAST_TILES = 64
_TORCH, _DEPTHWISE, _UNFOLDED = 0, 1, 3
_BY_PAIRS: dict[int, Any] = {_DEPTHWISE: depthwise, _UNFOLDED: unfolded}


class Geometry(NamedTuple):
    """Plain numbers: lists in an operator's signature would add seconds to every build."""

    stride_down: int
    stride_across: int
    padding_down: int
    padding_across: int
    dilation_down: int
    dilation_across: int
    groups: int
    kernel: int = _TORCH  # or a key of `_BY_PAIRS`, or the side of Winograd's tile

    @classmethod
    def of(cls, groups: int, *pairs: list[int]) -> "Geometry":
        return cls._make([*(n for pair in pairs for n in (pair[0], pair[-1])), groups, _TORCH])

    @property
    def pairs(self) -> tuple[Any, ...]:
        return self[0:2], self[2:4], self[4:6]


def _forward(images: Tensor, filters: Tensor, *numbers: int) -> Tensor:
    geometry = Geometry(*numbers)
    kernel = geometry.kernel if torch_private.has_values(images) else _TORCH
    if kernel in _BY_PAIRS:
        return _BY_PAIRS[kernel].forward(images.contiguous(), filters, geometry.pairs)
    if kernel in winograd.TILES:
        return winograd.forward(images.contiguous(), filters, geometry.padding_down, kernel)
    stride, padding, dilation = geometry.pairs
    first = images.permute(_TO_FIRST)
    result = torch.conv2d(first, filters, None, stride, padding, dilation, geometry.groups)
    return result.permute(_TO_LAST).contiguous()


def _backward(gradient: Tensor, images: Tensor, filters: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    geometry, wanted = Geometry(*rest[:-2]), list(rest[-2:])
    if geometry.kernel != _TORCH and torch_private.has_values(images):
        tensors = gradient.contiguous(), images.contiguous(), filters
        if geometry.kernel in _BY_PAIRS:
            results = _BY_PAIRS[geometry.kernel].backward(*tensors, geometry.pairs, wanted)
        else:
            results = winograd.backward(*tensors, geometry.padding_down, geometry.kernel, wanted)
    else:
        of_images, of_filters, _ = aten.convolution_backward.default(
            *(gradient.permute(_TO_FIRST), images.permute(_TO_FIRST), filters, None),
            *(*geometry.pairs, False, [0, 0], geometry.groups, [*wanted, False]),
        )
        results = (
            of_images.permute(_TO_LAST) if wanted[0] else None,
            of_filters if wanted[1] else None,
        )
    return tuple(images.new_empty(0) if each is None else each.contiguous() for each in results)


_DENSE = torch.Tag.needs_contiguous_strides
_GEOMETRY = ", ".join(f"int {name}" for name in Geometry._fields)
convolve = define(
    "convolve", f"(Tensor images, Tensor filters, {_GEOMETRY}) -> Tensor", _forward, _DENSE
)
convolve_backward = define(
    "convolve_backward",
    f"(Tensor gradient, Tensor images, Tensor filters, {_GEOMETRY}, bool of_images, "
    "bool of_filters) -> (Tensor, Tensor)",
    _backward,
    _DENSE,
)


def _kernel(geometry: Geometry, images: Tensor, filters: Tensor, is_backward: bool) -> int:
    """Ours where `benchmarks/kernels.py` shows it ahead of oneDNN's."""
    padding, products = geometry.padding_down, math.prod(images.shape[:3]) * filters.numel()
    # Its arithmetic is little beside its traffic, so it is slow at a smaller count.
    if products >= _LEAST_PRODUCTS / 16 and depthwise.applies(images, filters, geometry.pairs):
        is_ahead = filters.shape[-1] >= 5 and (is_backward or min(images.shape[1:3]) >= 14)
        return _DEPTHWISE if is_ahead and native.library("depthwise") else _TORCH
    if products < _LEAST_PRODUCTS:
        return _TORCH
    is_plain = geometry == Geometry.of(1, [1], [padding], [1])
    if is_plain and winograd.applies(images, filters, padding) and native.library("winograd"):
        # Transforming the images must be repaid by many channels, and the filters by many tiles.
        tiles = len(images) * math.prod(-(-side // 4) for side in images.shape[1:3])
        if tiles >= _LEAST_TILES and len(filters) >= (64 if is_backward else 128):
            return 4
        if is_backward and len(filters) >= 256:
            return 2
    # oneDNN lays out 16-bit filters afresh at each call, which few positions do not repay.
    is_half = images.dtype is not torch.float32
    return _UNFOLDED if is_half and unfolded.applies(images, filters, geometry.pairs) else _TORCH


def _is_on_images(node: fx.Node) -> bool:
    first = value(node.args[0])
    return first.is_cpu and first.ndim == 4 and first.is_floating_point() and first.numel() > 0


def _last(node: Any) -> fx.Node:
    graph = node.graph
    permuted = add(graph, aten.permute.default, node, _TO_LAST)
    if value(permuted).is_contiguous():
        return permuted
    return add(graph, aten.clone.default, permuted, memory_format=torch.contiguous_format)


def _first(node: fx.Node) -> fx.Node:
    return add(node.graph, aten.permute.default, node, _TO_FIRST)


def _rewrite_forward(node: Any) -> None:
    images, filters, bias, stride, padding, dilation, is_transposed, _, groups = node.args
    if is_transposed:
        return
    images, geometry = _last(images), Geometry.of(groups, stride, padding, dilation)
    geometry = geometry._replace(kernel=_kernel(geometry, value(images), value(filters), False))
    result = add(node.graph, convolve, images, filters, *geometry)
    if bias is not None:  # on its own, it fuses with what follows
        result = add(node.graph, aten.add.Tensor, result, bias)
    replace(node, _first(result))


def _rewrite_backward(node: Any) -> None:
    gradient, images, filters, _, stride, padding, dilation, is_transposed, *rest = node.args
    if is_transposed:
        return
    graph, (_, groups, wanted) = node.graph, rest
    geometry = Geometry.of(groups, stride, padding, dilation)
    gradient, images = _last(gradient), _last(images)
    results = {2: add(graph, aten.sum.dim_IntList, gradient, [0, 1, 2])}
    if any(wanted[:2]):
        geometry = geometry._replace(kernel=_kernel(geometry, value(images), value(filters), True))
        both = add(graph, convolve_backward, gradient, images, filters, *geometry, *wanted[:2])
        results.update({at: add(graph, operator.getitem, both, at) for at in (0, 1)})
    for user in list(node.users):
        if user.users:
            replace(user, _first(results[0]) if user.args[1] == 0 else results[user.args[1]])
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
