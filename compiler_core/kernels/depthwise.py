"""Convolutions with one filter for each channel, as in MobileNet, EfficientNet and ConvNeXt.

Images are contiguous float32 (N, H, W, C). `pairs` are the stride, the padding and the dilation,
each down and across. The zeros around and between pixels would turn an infinite factor into NaN,
so such results are None, and left to torch.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ipukeras.compiler_core.kernels import native
from ipukeras.compiler_core.kernels.operators import Pairs, Shape

_LEAST_CHANNELS = 16
_MOST_STRIDE = 3  # the backward pass works on all the positions that a stride skips
_DENSE = (1, 1)


def _reach(filters: Shape, dilation: Sequence[int]) -> np.ndarray:
    """From a filter's first tap to its last."""
    return (np.array(filters[2:]) - 1) * dilation


def applies(images: Shape, filters: Shape, pairs: Pairs) -> bool:
    channels, (stride, padding, dilation) = images[3], pairs
    if tuple(filters[:2]) != (channels, 1) or channels < _LEAST_CHANNELS:
        return False
    return bool((_reach(filters, dilation) >= padding).all()) and max(stride) <= _MOST_STRIDE


def _call(
    function: str, tensors: Sequence[Tensor], result: Tensor, filters: Tensor, *pairs: Sequence[int]
) -> None:
    """`pairs` are the stride, the dilation, the border and the spacing of the C++ `Job`."""
    source = tensors[0]
    sizes = source.shape[::3], source.shape[1:3], result.shape[1:3], filters.shape[2:]
    job = np.array([*sizes, *pairs], np.int64)
    addresses = [tensor.data_ptr() for tensor in tensors]
    # Each thread has a plane of its own, even if it has no work.
    threads = min(torch.get_num_threads(), len(source) * -(-len(filters) // _LEAST_CHANNELS))
    native.call("depthwise", function, job.ctypes.data, *addresses, threads)


def _by_tap(filters: Tensor) -> Tensor:
    return filters[:, 0].permute(1, 2, 0).contiguous()


def forward(images: Tensor, filters: Tensor, pairs: Pairs) -> Tensor | None:
    if not math.isfinite(filters.sum()):
        return None
    stride, padding, dilation = pairs
    spare = (
        np.array(images.shape[1:3]) + 2 * np.array(padding) - _reach(filters.shape, dilation) - 1
    )
    result = images.new_empty(len(images), *(spare // stride + 1).tolist(), len(filters))
    tensors = images, _by_tap(filters), result
    _call("convolve", tensors, result, filters, stride, dilation, padding, _DENSE)
    return result


def backward(
    gradient: Tensor, images: Tensor, filters: Tensor, pairs: Pairs, wanted: list[bool]
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of the images and of the filters, where they are `wanted`."""
    stride, padding, dilation = pairs
    of_images = of_filters = None
    if wanted[0] and math.isfinite(filters.sum()):
        # The gradient, spaced out by the stride, is convolved with the mirrored filters.
        of_images, border = (
            torch.empty_like(images),
            (_reach(filters.shape, dilation) - padding).tolist(),
        )
        tensors = gradient, _by_tap(filters.flip(2, 3)), of_images
        _call("convolve", tensors, of_images, filters, _DENSE, dilation, border, stride)
    if wanted[1]:
        shares = images.new_empty(len(images), *filters.shape[2:], len(filters))
        tensors = images, gradient, shares
        _call("filter_gradients", tensors, gradient, filters, stride, dilation, padding, _DENSE)
        of_filters = shares.sum(0).permute(2, 0, 1)[:, None]
        of_filters = of_filters if math.isfinite(of_filters.sum()) else None
    return of_images, of_filters
