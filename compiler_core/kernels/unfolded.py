"""Convolutions of small images by large filters, as matrix products over the images' patches.

torch's kernels repack the filters at every call, which in a network's last layers is much of their
time. Here they are used as they lie. Images are contiguous (N, H, W, C), and `pairs` are
the stride, the padding and the dilation, each down and across.
"""

import itertools
import math

import torch
from torch import Tensor

from ipukeras.compiler_core.kernels.operators import Pairs, Shape


def applies(images: Shape, filters: Shape, pairs: Pairs) -> bool:
    """Where the patches take no more memory than the filters."""
    positions = math.prod(images[:3]) / math.prod(pairs[0])
    return filters[1] == images[3] and positions <= filters[0]


def _frame(images: Tensor, pairs: Pairs, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Zeros for the padded images, and their inside as (N, H, W, C).

    The frame is (C, H, W, N), so that patches in the filters' order are copied in long runs.
    """
    (count, height, width, channels), (down, across) = images.shape, pairs[1]
    frame = images.new_zeros(channels, height + 2 * down, width + 2 * across, count, dtype=dtype)
    return frame, frame[:, down : down + height, across : across + width].permute(3, 1, 2, 0)


def _windows(frame: Tensor, filters: Tensor, pairs: Pairs) -> Tensor:
    """A view of (C, taps down, taps across, outputs down, outputs across, N)."""
    stride, _, dilation = pairs
    for axis, taps in enumerate(filters.shape[2:]):
        reach = (taps - 1) * dilation[axis] + 1
        frame = frame.unfold(1 + axis, reach, stride[axis])[..., :: dilation[axis]]
    return frame.permute(0, 4, 5, 1, 2, 3)


def _patches(images: Tensor, filters: Tensor, pairs: Pairs) -> Tensor:
    frame, inside = _frame(images, pairs, images.dtype)
    inside.copy_(images)
    return _windows(frame, filters, pairs).contiguous().flatten(0, 2)


def forward(images: Tensor, filters: Tensor, pairs: Pairs) -> Tensor:
    patches = _patches(images, filters, pairs)
    outputs = filters.flatten(1) @ patches.flatten(1)
    return outputs.unflatten(1, patches.shape[1:]).permute(3, 1, 2, 0).contiguous()


def backward(
    gradient: Tensor, images: Tensor, filters: Tensor, pairs: Pairs, wanted: list[bool]
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of the images and of the filters, where they are `wanted`."""
    of_images = of_filters = None
    by_position = gradient.permute(1, 2, 0, 3).flatten(0, 2)
    if wanted[0]:
        frame, inside = _frame(images, pairs, torch.float32)
        windows = _windows(frame, filters, pairs)
        shares = (filters.flatten(1).T @ by_position.T).view(windows.shape).float()
        for down, across in itertools.product(*map(range, filters.shape[2:])):  # they overlap
            windows[:, down, across] += shares[:, down, across]
        of_images = torch.empty_like(images).copy_(inside)
    if wanted[1]:
        patches = _patches(images, filters, pairs).flatten(1)
        of_filters = (by_position.T @ patches.T).view(filters.shape)
    return of_images, of_filters
