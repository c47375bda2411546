"""Group norm in terms of channels, so that it suits any layout and fuses with its neighbours.

torch's own spelling reshapes the images by group, and has a strided view, with which no pass may
change a layout. Here the groups only appear in small tables of (rows, channels).
"""

from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core.jit.passes.editing import aten
from ipukeras.compiler_core.precision import widen
from ipukeras.compiler_core.utils import torch_private


def _with_positions(tensor: Tensor) -> tuple[Tensor, list[int]]:
    """In at least float32, with the axes that follow the channels."""
    wide = widen(tensor if tensor.ndim > 2 else tensor[:, :, None])
    return wide, list(range(2, wide.ndim))


def _spread(table: Tensor, like: Tensor) -> Tensor:
    """A table of (rows, groups, 1 or the channels of a group), ready to broadcast over `like`."""
    rows, channels = like.shape[:2]
    whole = table.expand(-1, -1, channels // table.shape[1]).reshape(rows, channels)
    # Stored, or every loop over the images would divide to find a channel's group.
    stored = torch_private.storing_operator()(whole, (channels, 1))
    return stored.reshape(rows, channels, *[1] * (like.ndim - 2))


def _grouped(table: Tensor, groups: int) -> Tensor:
    return widen(table).reshape(*table.shape[:-1], groups, table.shape[-1] // groups)


def _forward(
    images: Tensor, weight: Tensor | None, bias: Tensor | None, *numbers: Any
) -> tuple[Tensor, Tensor, Tensor]:
    groups, epsilon = numbers[3:]
    wide, positions = _with_positions(images)
    variances, means = (_grouped(t, groups) for t in torch.var_mean(wide, positions, correction=0))
    mean = means.mean(2, keepdim=True)
    inverse = ((variances + (means - mean).square()).mean(2, keepdim=True) + epsilon).rsqrt()
    scale = inverse if weight is None else inverse * _grouped(weight, groups)
    result = (wide - _spread(mean, wide)) * _spread(scale, wide)
    if bias is not None:
        result = result + bias.reshape(-1, *[1] * len(positions))
    kept = next(t.dtype for t in (weight, bias, images) if t is not None)
    result = result.reshape(images.shape).to(images.dtype)
    return result, mean[..., 0].to(kept), inverse[..., 0].to(kept)


def _backward(
    gradient: Tensor,
    images: Tensor,
    mean: Tensor,
    inverse: Tensor,
    weight: Tensor | None,
    *rest: Any,
) -> tuple[Tensor | None, ...]:
    _, channels, area, groups, wanted = rest
    (wide, positions), (incoming, _) = _with_positions(images), _with_positions(gradient)
    centred, inverse = wide - _spread(widen(mean)[..., None], wide), widen(inverse)[..., None]
    of_bias = _grouped(incoming.sum(positions), groups)
    of_weight = _grouped((incoming * centred).sum(positions), groups) * inverse
    scale = inverse if weight is None else inverse * _grouped(weight, groups)
    shift, tilt = (
        (table * scale).sum(2, keepdim=True) / (area * channels // groups)
        for table in (of_bias, of_weight)
    )
    of_images = (
        incoming * _spread(scale, wide)
        - centred * _spread(tilt * inverse, wide)
        - _spread(shift, wide)
    )
    results = (
        of_images.reshape(images.shape).to(images.dtype),
        *(table.sum(0).reshape(channels).to(mean.dtype) for table in (of_weight, of_bias)),
    )
    return tuple(
        each if is_wanted else None for each, is_wanted in zip(results, wanted, strict=True)
    )


DECOMPOSITIONS = {
    aten.native_group_norm.default: _forward,
    aten.native_group_norm_backward.default: _backward,
}
