"""3x3 convolutions with a quarter of the multiplications, by Winograd's method.

Images are contiguous float32 (N, H, W, C). `tile` is the side of a tile of outputs, 2 or 4.
A result is None where the method cannot give what the direct sums would, and is left to torch.
"""

import array
import math

import torch
from torch import Tensor

from ipukeras.compiler_core.kernels import native
from ipukeras.compiler_core.kernels.operators import Shape

TILES = (2, 4)
_BLOCK = 128  # channels in and out whose gradients one thread sums


def applies(images: Shape, filters: Shape, padding: int) -> bool:
    """To a convolution with no stride, dilation or groups."""
    outputs, channels, *taps = filters
    fits = taps == [3, 3] and padding <= 1 and min(images[1:3]) + 2 * padding >= 6
    return fits and channels % 16 == 0 and outputs % 16 == 0


def _call(
    routine: str, tensors: tuple[Tensor, Tensor, Tensor, Tensor | None], *numbers: int
) -> bool:
    """`numbers` are the last three fields of the C++ `Convolution`, and the routine's own."""
    addresses = (0 if each is None else each.data_ptr() for each in tensors)
    job = array.array("q", (*addresses, *tensors[0].shape, *tensors[2].shape[1:], *numbers[:3]))
    given = job.buffer_info()[0], *numbers[3:], torch.get_num_threads()
    return bool(native.call("winograd", routine, *given))


def forward(
    images: Tensor, filters: Tensor, bias: Tensor | None, padding: int, tile: int
) -> Tensor | None:
    size = [side + 2 * padding - 2 for side in images.shape[1:3]]
    outputs = images.new_empty(len(images), *size, len(filters))
    tensors = images, filters.contiguous(), outputs, bias
    return outputs if _call("convolve_tiles", tensors, padding, tile, False) else None


def image_gradient(gradient: Tensor, filters: Tensor, padding: int, tile: int) -> Tensor | None:
    size = [side - 2 * padding + 2 for side in gradient.shape[1:3]]
    result = gradient.new_empty(len(gradient), *size, filters.shape[1])
    tensors = gradient, filters.contiguous(), result, None
    return result if _call("convolve_tiles", tensors, 2 - padding, tile, True) else None


def filter_gradient(gradient: Tensor, images: Tensor, padding: int, tile: int) -> Tensor | None:
    shape, threads = (gradient.shape[3], images.shape[3], 3, 3), torch.get_num_threads()
    blocks = math.prod(-(-count // _BLOCK) for count in shape[:2])
    tiles = len(images) * math.prod(-(-side // tile) for side in gradient.shape[1:3])
    slices = 1 if blocks >= 4 * threads else min(threads // math.gcd(blocks, threads), tiles)
    shares = images.new_empty((slices, *shape) if slices > 1 else shape)
    if not _call("correlate_tiles", (images, shares, gradient, None), padding, tile, False, slices):
        return None
    return shares.sum(0) if slices > 1 else shares
