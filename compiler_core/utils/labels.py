"""Checks that class numbers are in range, before a kernel could be handed one that is not."""

import torch
from torch import Tensor

from ipukeras.compiler_core.utils import indices, torch_private, waits


def checked_labels(labels: Tensor, given: Tensor, classes: int, ignored: int | None) -> Tensor:
    """Returns `labels`, or raises with the value in `given` that is wrong.

    On a GPU the error comes later, so a wrong label is meanwhile replaced.
    """
    if not (torch_private.has_values(labels) and labels.numel()):
        return labels
    if labels.is_cpu:
        low, high = torch.aminmax(labels)
        if low.item() >= 0 and high.item() < classes:
            return labels
    allowed = indices.Range(0, classes - 1, ignored)
    clamped = allowed.clamp(labels)
    is_right = clamped == labels
    ending = "" if ignored is None else f", or {ignored} to be ignored"
    waits.require(
        is_right.all(),
        lambda: ValueError(
            f"The label {given[~is_right][0].item()} is out of range: the output has {classes} "
            f"classes, so labels are whole numbers from 0 to {classes - 1}{ending}."
        ),
    )
    indices.note_checked(clamped, allowed)
    return clamped
