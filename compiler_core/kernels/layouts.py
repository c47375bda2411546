"""Tells and changes where images, or signals of (N, C, L), have their channels in memory."""

from typing import Any

import torch
from torch import Tensor


def is_last(tensor: Tensor) -> bool:
    if tensor.ndim == 3:
        return tensor.mT.is_contiguous()
    return tensor.ndim == 4 and tensor.is_contiguous(memory_format=torch.channels_last)


def is_usual(tensor: Tensor) -> bool:
    """The strides of dimensions of size 1 count too: they decide the layout of some results."""
    if tensor.layout is not torch.strided or not tensor.is_contiguous():
        return False
    if len(shape := tensor.shape) == 3:
        return tensor.stride()[1:] == (shape[2], 1)
    return len(shape) != 4 or tensor.stride()[1:] == (shape[2] * shape[3], shape[3], 1)


def laid_out(tensor: Tensor, last: bool, copy: bool = False) -> Tensor:
    """A copy is no view, so that it may be changed in place, or be given other memory."""
    if not last:
        return tensor.contiguous()
    if tensor.ndim == 4:
        return tensor.to(memory_format=torch.channels_last, copy=copy)
    if tensor.mT.is_contiguous() and not copy:
        return tensor
    strides = tensor.shape[1] * tensor.shape[2], 1, tensor.shape[1]
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


class GradientLayout(torch.autograd.Function):
    """Passes the images on as they are, and their gradient back with its channels last or first."""

    @staticmethod
    def forward(context: Any, images: Tensor, last: bool) -> Tensor:
        context.last = last
        return images.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return laid_out(gradient, context.last), None
