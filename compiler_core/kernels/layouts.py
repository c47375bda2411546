"""Tells and changes where images, or signals of (N, C, L), have their channels in memory."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_POOLED = {(functional.adaptive_avg_pool1d, 3): (2,), (functional.adaptive_avg_pool2d, 4): (2, 3)}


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


def copied_last(tensor: Tensor) -> Tensor:
    """A copy is no view, so that it may be changed in place, or be given other memory."""
    if tensor.ndim == 4:
        return tensor.to(memory_format=torch.channels_last, copy=True)
    strides = tensor.shape[1] * tensor.shape[2], 1, tensor.shape[1]
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _written_out(gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
    return tuple(None if each is None else copied_last(each) for each in gradients)


def averaged(func: Any, images: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    """Computes a mean or a global pool as torch does, by a sum, and with its channels last.

    torch's gradient would have its channels first, and kernels are slow on mixed layouts.
    """
    if images.dtype is not torch.float32 or not images.numel() or "dtype" in kwargs:
        return None
    if (axes := _POOLED.get((func, images.ndim))) is not None:
        if kwargs or args[0] not in (1, (1,) * len(axes), [1] * len(axes)):
            return None
        args = axes, True
    elif func not in (torch.mean, Tensor.mean):
        return None
    total = images.sum(*args, **kwargs)
    if total.grad_fn:  # its gradient only repeats one value, but the module may write to it
        total.grad_fn.register_hook(_written_out)
    mean = total / (images.numel() // total.numel())
    return copied_last(mean) if mean.shape[2:] == (1, 1) else mean


class UsualGradient(torch.autograd.Function):
    """Passes the images on as they are, and their gradient back with its channels first."""

    @staticmethod
    def forward(context: Any, images: Tensor) -> Tensor:
        return images.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient.contiguous()
