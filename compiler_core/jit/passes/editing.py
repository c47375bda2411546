"""What the passes share: reading a node's tensor, and adding nodes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

aten = torch.ops.aten


def value(node: Any) -> Tensor:
    """The node's result: a tensor with a shape and no contents."""
    return node.meta["val"]


def add(graph: fx.Graph, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
    node = graph.call_function(target, args, kwargs)
    values, keywords = fx.node.map_arg((args, kwargs), value)
    with value(graph.find_nodes(op="placeholder")[0]).fake_mode:  # type: ignore[attr-defined]
        node.meta["val"] = target(*values, **keywords)
    return node


def calls(graph: fx.Graph, *targets: Any) -> list[fx.Node]:
    return [node for node in graph.nodes if node.target in targets]


def replace(node: fx.Node, new: fx.Node) -> None:
    node.replace_all_uses_with(new)
    node.graph.erase_node(node)
