"""1x1 convolutions of contiguous float32 (N, H, W, C) images, as matrix products."""

import torch
from torch import Tensor

from ipukeras.compiler_core.kernels import gemm
from ipukeras.compiler_core.kernels.operators import Pairs


def applies(images: Tensor, filters: Tensor, pairs: Pairs) -> bool:
    fits = filters.shape[1:] == (images.shape[3], 1, 1) and not any(pairs[1])
    return fits and images.dtype is torch.float32


def _read(images: Tensor, pairs: Pairs) -> Tensor:
    return images[:, :: pairs[0][0], :: pairs[0][1]]


def forward(images: Tensor, filters: Tensor, pairs: Pairs) -> Tensor:
    read = _read(images, pairs)
    result = images.new_empty(*read.shape[:3], len(filters))
    gemm.multiply(read.flatten(0, 2), filters.flatten(1).T, out=result.flatten(0, 2))
    return result


def backward(
    gradient: Tensor, images: Tensor, filters: Tensor, pairs: Pairs, wanted: list[bool]
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of the images and of the filters, where they are `wanted`."""
    of_images = of_filters = None
    read, rows = _read(images, pairs), gradient.flatten(0, 2)
    if wanted[0]:
        of_images = gemm.multiply(rows, filters.flatten(1)).view(read.shape)
        if read.shape != images.shape:
            of_images, shares = torch.zeros_like(images), of_images
            _read(of_images, pairs).copy_(shares)
    if wanted[1]:
        of_filters = gemm.multiply(rows.T, read.flatten(0, 2)).view(filters.shape)
    return of_images, of_filters
