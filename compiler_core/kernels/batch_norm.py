"""Batch norm in training, on float32 images that have their channels last.

For that layout torch's sums are a hundred times less exact, and its gradient several times slower.
"""

import torch
from torch import Tensor

from ipukeras.compiler_core.kernels import native


def is_available() -> bool:
    return native.library("batch_norm") is not None


def _call(function: str, images: Tensor, *tensors: Tensor) -> None:
    sizes = images.numel() // images.shape[1], images.shape[1], torch.get_num_threads()
    native.call("batch_norm", function, *map(Tensor.data_ptr, tensors), *sizes)


def _each_channel(given: Tensor | None, images: Tensor, default: int) -> Tensor:
    return images.new_full(images.shape[1:2], default) if given is None else given.contiguous()


def forward(
    images: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    """The result, the mean, the inverse of the deviation, and the unbiased variance."""
    results = torch.empty_like(images), *(images.new_empty(images.shape[1]) for _ in range(3))
    affine = _each_channel(weight, images, 1), _each_channel(bias, images, 0)
    _call("forward", images, images, *affine, torch.tensor(eps, dtype=torch.float64), *results)
    return results


def backward(
    gradient: Tensor, images: Tensor, weight: Tensor | None, mean: Tensor, inverse: Tensor
) -> tuple[Tensor, ...]:
    """The gradients of the images, the weight and the bias."""
    gradient = gradient.contiguous(memory_format=torch.channels_last)
    results = torch.empty_like(images), torch.empty_like(mean), torch.empty_like(mean)
    weight = _each_channel(weight, images, 1)
    mean, inverse = mean.contiguous(), inverse.contiguous()
    _call("backward", images, gradient, images, weight, mean, inverse, *results)
    return results
