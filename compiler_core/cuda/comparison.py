"""Compares a graph's first replay with the eager pass. The two use the same memory in turn."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ipukeras.compiler_core.cuda.outcome import Outcome
from ipukeras.compiler_core.utils import trees

_SAMPLES = 1024  # of each tensor


class Fingerprint(NamedTuple):
    """Each tensor's root mean square, followed by values from all over it."""

    layout: Any
    numbers: list[Tensor]
    tensors: list[Tensor]
    gradients: list[Tensor]


def _summary(tensor: Tensor) -> Tensor:
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor.detach()
    count = math.ceil(_SAMPLES ** (1 / max(sum(size > 1 for size in tensor.shape), 1)))
    samples = tensor[tuple(slice(None, None, size // count + 1) for size in tensor.shape)]
    values = tensor if tensor.is_floating_point() and tensor.itemsize > 1 else samples.double()
    norm = torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32))
    return torch.cat(
        [norm.double()[None] / max(values.numel(), 1) ** 0.5, samples.double().ravel()]
    )


def fingerprint(outcome: Outcome, buffers: Sequence[Tensor]) -> Fingerprint:
    outputs, structure = trees.flatten(outcome.outputs)
    gradients, absences = trees.flatten(outcome.gradients)
    groups = [*outputs, *buffers], gradients
    shapes = [(each.shape, each.dtype) for group in groups for each in group]
    numbers = [] if outcome.vector is None else list(outcome.vector.clone().split(1))
    summaries = [[_summary(each) for each in group] for group in groups]
    return Fingerprint((outcome.layout, structure, absences, shapes), numbers, *summaries)


def _on_host(found: Fingerprint) -> list[list[Tensor]]:
    """Makes one copy, since each would be a wait."""
    parts = [each for group in found[1:] for each in group]
    device = next((each.device for each in parts if not each.is_cpu), None)
    joined = torch.cat([each.to(device) for each in parts]).cpu() if parts else torch.zeros(0)
    pieces = iter(joined.split([len(each) for each in parts]) if parts else ())
    return [[next(pieces) for _ in group] for group in found[1:]]


def _size(values: Tensor) -> float:
    return values.nan_to_num(0, 0, 0).abs().max().item()


def agree(replayed: Fingerprint, eager: Fingerprint, has_halves: bool) -> bool:
    """Allows for rounding, since many of a GPU's kernels add in no fixed order."""
    if replayed.layout != eager.layout:
        return False
    tolerance, ours, theirs = 3e-2 if has_halves else 1e-3, _on_host(replayed), _on_host(eager)
    # A gradient that is zero in theory, as that of a bias before a norm, is all rounding.
    floors = 1e-3, 0.0, tolerance * max(map(_size, theirs[2]), default=0.0)
    return all(
        torch.allclose(a, b, 0, tolerance * (_size(b) + floor), equal_nan=True)
        for first, second, floor in zip(ours, theirs, floors, strict=True)
        for a, b in zip(first, second, strict=True)
    )
