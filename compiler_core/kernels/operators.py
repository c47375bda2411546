"""Registers our kernels as torch operators, so that a graph can hold them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

# A convolution's stride, padding and dilation, each down and across.
Pairs = Sequence[Sequence[int]]
Shape = Sequence[int]


def define(name: str, schema: str, function: Callable[..., Any], *tags: torch.Tag) -> Any:
    """An operator that Inductor calls as it is. `function` also gets tensors without values."""
    torch.library.define(f"ipukeras::{name}", schema, tags=tags)
    torch.library.impl(f"ipukeras::{name}", "default", function)
    torch.library.register_fake(f"ipukeras::{name}", function)
    return getattr(torch.ops.ipukeras, name).default
