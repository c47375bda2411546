"""Finds the work of a backward pass that can follow the sending of its result.

The stage before waits only for the gradient of this stage's input. Those of the weights, about half
of the arithmetic, can be worked out while it is already busy.
"""

import bisect
import itertools
import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ipukeras.compiler_core.jit.passes.aliases import is_view, memory_of, written

aten = torch.ops.aten
_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.convolution_backward.default)
_FREE_OF_EFFECTS = {
    *_PRODUCTS,
    *(aten.sum.dim_IntList, aten._to_copy.default, aten.clone.default, aten._unsafe_view.default),
    *(aten.add.Tensor, aten.mul.Tensor, operator.getitem),
}


def separate_convolutions(nodes: Sequence[Any]) -> list[fx.Node]:
    """One operator gives a convolution's gradients. Returns new ones, for those of the weights."""
    added = []
    for node in nodes:
        if node.target is not aten.convolution_backward.default:
            continue
        of_images, *of_weights = node.args[-1]
        if of_images and any(of_weights):
            with node.graph.inserting_after(node):
                twin = node.graph.node_copy(node)
            node.update_arg(len(node.args) - 1, [True, False, False])
            twin.update_arg(len(node.args) - 1, [False, *of_weights])
            for item in [item for item in node.users if item.args[1]]:
                item.update_arg(0, twin)
            added.append(twin)
    return added


def _movable(nodes: Sequence[Any], sent: Collection[fx.Node]) -> set[fx.Node]:
    """Those of `nodes` that give the same result after all the others."""
    changed = {memory_of(each) for node in nodes for each in written(node)}
    needed, movable = set(sent), set()
    for node in reversed(nodes):
        is_safe = changed.isdisjoint(map(memory_of, (node, *node.all_input_nodes)))
        if node not in needed and is_safe and (node.target in _FREE_OF_EFFECTS or is_view(node)):
            movable.add(node)
        else:
            needed.update(node.all_input_nodes)
    return movable


def _peak(order: Sequence[fx.Node], lasting: Collection[fx.Node]) -> int:
    """The most bytes alive at once. Inputs are alive at the start, and `lasting` at the end."""
    born = {node: at for at, node in enumerate(order)}
    ends = {memory_of(each): at for at, n in enumerate(order) for each in (n, *n.all_input_nodes)}
    ends |= {memory_of(node): len(order) for node in lasting}
    changes = [0] * (len(order) + 2)
    for memory, end in ends.items():
        if memory.op != "placeholder" and isinstance(value := memory.meta.get("val"), Tensor):
            size = value.numel() * value.element_size()
            changes[born.get(memory, 0)] += size
            changes[end + 1] -= size
    return max(itertools.accumulate(changes))


def postponed(
    nodes: Sequence[Any], sent: Collection[fx.Node], results: Collection[fx.Node]
) -> list[fx.Node]:
    """As many as can wait without a rise in memory, which would undo recomputation."""
    movable, lasting = _movable(nodes, sent), {*sent, *results}

    def from_position(start: int) -> list[fx.Node]:
        later: dict[fx.Node, None] = {}
        for node in nodes[start:]:
            # Only tensors pass between pieces, so an item stays with its tuple.
            if node in movable and (node.target is not operator.getitem or node.args[0] in later):
                later[node] = None
        return list(later)

    def fits(start: int) -> bool:
        later = from_position(start)
        moved = set(later)
        return _peak([*(n for n in nodes if n not in moved), *later], lasting) <= most

    most = _peak(nodes, lasting)
    found = from_position(bisect.bisect_left(range(len(nodes)), True, key=fits))
    return found if any(node.target in _PRODUCTS for node in found) else []
