"""Arithmetic on the list of a step's gradients, in which None stands for an unused weight."""

import torch
from torch import Tensor

from ipukeras.compiler_core.objective import Number
from ipukeras.compiler_core.utils import torch_private

Gradients = list[Tensor | None]


def added(total: Gradients, gradients: Gradients) -> Gradients:
    """Adds to `total` in place."""
    pairs = list(zip(total, gradients, strict=True))
    both = [(ours, new) for ours, new in pairs if ours is not None and new is not None]
    torch_private.add_to_each([ours for ours, _ in both], [new for _, new in both])
    return [new if ours is None else ours for ours, new in pairs]


def scaled(gradients: Gradients, factor: Number) -> Gradients:
    """In place, except in a trace."""
    if isinstance(factor, Tensor) and not torch_private.has_values(factor):
        return [None if g is None else g * factor.to(g.dtype) for g in gradients]
    present = [g for g in gradients if g is not None]
    if isinstance(factor, Tensor) and present:
        is_narrow = all(g.dtype is torch.float32 for g in present)  # then one kernel does them all
        torch_private.scale_each(present, factor.float() if is_narrow else factor)
    elif present and factor != 1:
        torch_private.scale_each(present, factor)
    return gradients


def copied(gradients: Gradients) -> Gradients:
    copies = iter(torch_private.clone_each([g for g in gradients if g is not None]))
    return [None if g is None else next(copies) for g in gradients]


def clipped(gradients: Gradients, norm: Number, most: float) -> Gradients:
    factor = most / (norm + 1e-6)
    return scaled(gradients, factor.clamp(max=1) if isinstance(factor, Tensor) else min(factor, 1))
