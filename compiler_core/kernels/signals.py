"""Functions of (N, C, L) signals, as those of images with a height of 1.

Only torch's functions of images keep the channels last. Each one here takes torch's arguments.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ipukeras.compiler_core.utils import torch_private


def _pair(across: Any, down: int) -> Any:
    if isinstance(across, str):
        return across
    (across,) = across if isinstance(across, list | tuple) else [across]
    return down, across


def _conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    pairs = _pair(stride, 1), _pair(padding, 0), _pair(dilation, 1)
    return torch.conv2d(input, weight.unsqueeze(2), bias, *pairs, groups)


def _conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    pairs = _pair(stride, 1), _pair(padding, 0), _pair(output_padding, 0)
    filters = weight.unsqueeze(2)
    return torch.conv_transpose2d(input, filters, bias, *pairs, groups, _pair(dilation, 1))


def _max_pool1d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,  # if it were true, torch would have named another function
) -> Tensor:
    stride = kernel_size if stride in (None, [], ()) else stride
    pairs = _pair(kernel_size, 1), _pair(stride, 1), _pair(padding, 0), _pair(dilation, 1)
    return torch.max_pool2d(input, *pairs, ceil_mode)


def _adaptive_avg_pool1d(input: Tensor, output_size: Any) -> Tensor:
    return functional.adaptive_avg_pool2d(input, _pair(output_size, 1))


def _on_images(function: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    result = function(input.unsqueeze(2), *args, **kwargs)
    return torch_private.untracked_view(result, (*result.shape[:2], result.shape[3]))


# By the function that each stands for.
PLANAR: dict[Any, Callable[..., Tensor]] = {
    theirs: functools.partial(_on_images, ours)
    for theirs, ours in (
        (functional.conv1d, _conv1d),
        (functional.conv_transpose1d, _conv_transpose1d),
        (functional.max_pool1d, _max_pool1d),
        (functional.adaptive_avg_pool1d, _adaptive_avg_pool1d),
        (functional.batch_norm, functional.batch_norm),
    )
}
