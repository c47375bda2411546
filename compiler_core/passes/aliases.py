"""Which nodes share memory, in a graph that still changes tensors in place."""

import operator
from typing import Any

from torch import fx

from ipukeras.compiler_core.passes.editing import aten


def is_view(node: fx.Node) -> bool:
    return getattr(node.target, "is_view", False)


def written(node: fx.Node) -> list[fx.Node]:
    """The arguments that `node` changes in place."""
    if node.op != "call_function" or node.target is operator.getitem:
        return []
    changes_first = str(node.target).split(".")[1].endswith("_")
    found: list[fx.Node] = []
    fx.node.map_arg((node.args[0] if changes_first else None, node.kwargs.get("out")), found.append)
    return found


def memory_of(node: Any) -> fx.Node:
    """The node that first made the memory which `node` uses."""
    while True:
        is_item_of_view = node.target is operator.getitem and is_view(node.args[0])
        if is_view(node) or is_item_of_view:
            node = node.args[0]
        elif len(changed := written(node)) == 1:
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
