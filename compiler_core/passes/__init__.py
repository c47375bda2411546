"""Our passes over a graph, run after it is made functional and before Inductor lowers it."""

from typing import Any

import torch
from torch import fx


def kept_whole(device: torch.device) -> list[Any]:
    """Operators that must reach the passes undecomposed."""
    return []


def inductor_options(graph: fx.GraphModule) -> dict[str, Any]:
    return {}


def run(graph: fx.GraphModule, onednn_products: bool) -> None:
    graph.recompile()
