"""Convolutions of any geometry, as matrix products that read the pixels where they lie.

Images are contiguous float32 (N, H, W, C). `pairs` are the stride, the padding and the dilation,
each down and across. A result that is not finite is None, and left to torch.
"""

import array
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ipukeras.compiler_core.kernels import native
from ipukeras.compiler_core.kernels.operators import Pairs


def _job(
    inputs: Sequence[int], results: Sequence[int], filters: Tensor, pairs: Pairs
) -> "array.array[int]":
    groups = inputs[3] // filters.shape[1]
    sizes = inputs[0], groups, filters.shape[1], results[3] // groups, *inputs[1:3], *results[1:3]
    return array.array("q", (*sizes, *filters.shape[2:], *pairs[0], *pairs[1], *pairs[2]))


def sweep(
    source: Tensor,
    filters: Tensor,
    bias: Tensor | None,
    shape: Sequence[int],
    pairs: Pairs,
    is_backward: bool = False,
) -> Tensor | None:
    """Convolves `source` into a result of `shape`. Going backward is a transposed convolution."""
    inputs, results = (shape, source.shape) if is_backward else (source.shape, shape)
    filters = filters.contiguous()
    job, result = _job(inputs, results, filters, pairs), source.new_empty(shape)
    is_finite = native.call(
        *("direct", "sweep_filters", job.buffer_info()[0], source.data_ptr(), filters.data_ptr()),
        *(0 if bias is None else bias.data_ptr(), result.data_ptr()),
        *(is_backward, torch.get_num_threads()),
    )
    return result if is_finite else None


def filter_gradient(
    gradient: Tensor, images: Tensor, filters: Tensor, pairs: Pairs
) -> Tensor | None:
    result, threads = filters.new_empty(filters.shape), torch.get_num_threads()
    # A thread with positions of its own needs sums of its own, which many positions repay.
    positions, weights = math.prod(gradient.shape[:3]), math.prod(filters.shape[1:])
    slices = min(max(positions // (2 * weights), 1), threads)
    job, sums = (
        _job(images.shape, gradient.shape, filters, pairs),
        result.new_empty(slices, result.numel()),
    )
    addresses = job.buffer_info()[0], *map(Tensor.data_ptr, (images, gradient, sums, result))
    return (
        result if native.call("direct", "correlate_pixels", *addresses, slices, threads) else None
    )
