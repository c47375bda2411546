"""Which nodes share memory, in a graph that still changes tensors in place."""

import operator
from typing import Any

from torch import fx

from ipukeras.compiler_core.jit.passes.editing import aten
from ipukeras.compiler_core.utils import torch_private


def is_view(node: fx.Node) -> bool:
    return getattr(node.target, "is_view", False)


def written(node: fx.Node) -> list[fx.Node]:
    """The arguments that `node` changes in place."""
    found: list[fx.Node] = []
    for at, name in torch_private.written_arguments(node.target).items():
        fx.node.map_arg(
            node.args[at] if at < len(node.args) else node.kwargs.get(name), found.append
        )
    return found


def memory_of(node: Any) -> fx.Node:
    """The node that first made the memory which `node` uses."""
    while True:
        is_item_of_view = node.target is operator.getitem and is_view(node.args[0])
        if is_view(node) or is_item_of_view:
            node = node.args[0]
        elif torch_private.returns_written(node.target) and len(changed := written(node)) == 1:
            node = changed[0]
        else:
            return node


def relax_views(module: fx.GraphModule) -> None:
    """Lets a view be a copy where nothing can tell: Inductor's trace may find other strides."""
    changed_later: set[fx.Node] = set()
    for node in reversed(module.graph.nodes):
        changed_later.update(map(memory_of, written(node)))
        if node.target is aten.view.default and memory_of(node) not in changed_later:
            node.target = aten.reshape.default
    module.recompile()
