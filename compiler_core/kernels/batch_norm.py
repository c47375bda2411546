"""Batch norm in training, on float32 tables of (N, C), or images with their channels last.

For that layout torch's sums are a hundred times less exact, and its gradient several times slower.
"""

import array
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from ipukeras.compiler_core.kernels import native
from ipukeras.compiler_core.kernels.activation_kinds import NO_ACTIVATION, Activation


def is_available() -> bool:
    return native.library("batch_norm") is not None


def _call(
    function: str, images: Tensor, *tensors: Tensor | None, numbers: Sequence[int] = ()
) -> bool:
    addresses = [0 if each is None else each.data_ptr() for each in tensors]
    sizes = images.numel() // images.shape[1], images.shape[1], torch.get_num_threads()
    return bool(native.call("batch_norm", function, *addresses, *numbers, *sizes))


def each_channel(given: Tensor | None, images: Tensor, default: int) -> Tensor:
    return images.new_full(images.shape[1:2], default) if given is None else given.contiguous()


def forward(
    images: Tensor, vectors: Sequence[Tensor | None], momentum: float, eps: float
) -> tuple[Tensor, ...] | None:
    """Returns the result, the mean and the inverse of the deviation, or None if a sum overflows.

    `vectors` are the contiguous weight, bias, running mean and running variance.
    """
    channels, numbers = images.shape[1], array.array("d", (eps, momentum))
    results = torch.empty_like(images), images.new_empty(channels), images.new_empty(channels)
    affine = each_channel(vectors[0], images, 1), each_channel(vectors[1], images, 0)
    tensors = images, *affine, *vectors[2:], *results
    return (
        results if _call("forward", images, *tensors, numbers=numbers.buffer_info()[:1]) else None
    )


def backward(
    gradient: Tensor,
    images: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    inverse: Tensor,
    then: tuple[Activation, Tensor | None] = (NO_ACTIVATION, None),
) -> tuple[Tensor, ...] | None:
    """Returns the gradients of the images, the weight and the bias, or None if a sum overflows.

    `then` is an activation that has followed, and the forward pass's mean, inverse, weight and
    bias, joined.
    """
    results = torch.empty_like(images), torch.empty_like(mean), torch.empty_like(mean)
    if gradient.stride() != images.stride():
        gradient = results[0].copy_(gradient)
    activation = array.array("b", struct.pack("i2f", *then[0]))
    tensors = gradient, images, each_channel(weight, images, 1), mean, inverse, *results, then[1]
    is_done = _call("backward", images, *tensors, numbers=activation.buffer_info()[:1])
    return results if is_done else None
