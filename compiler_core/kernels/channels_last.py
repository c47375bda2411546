"""Images go through a convolutional network with their channels last, and the module never knows.

Functions that make no views and care nothing for layout pass such a tensor on. Before any other
function sees it, it is laid out in place as PyTorch would have had it.
"""

import contextlib
import functools
import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ipukeras.compiler_core.kernels import batch_norm
from ipukeras.compiler_core.utils import threads, torch_private, trees

_LEAST_PRODUCTS = 2**22  # of a convolution that is worth changing the layout for
_METADATA = {"shape", "size", "dim", "ndim", "numel", "dtype", "device", "requires_grad", "len"}
_METADATA |= {"is_cpu", "is_cuda", "is_nested", "is_floating_point", "element_size"}
# Not group norm: with channels last, it loses most of its digits to a large mean.
_INDIFFERENT = {
    *("conv2d", "conv_transpose2d", "batch_norm", "interpolate", "pad", "cat", "concat", "mean"),
    *("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "dropout", "dropout2d", "float"),
    *("relu", "relu6", "leaky_relu", "hardtanh", "hardswish", "hardsigmoid", "silu", "gelu"),
    *("mish", "elu", "sigmoid", "tanh"),
    *("add", "radd", "iadd", "sub", "mul", "rmul", "imul", "div", "truediv"),
}
_AVERAGES = ("mean", "adaptive_avg_pool2d")
Marked = list[weakref.ref[Tensor]]  # of one pass, at whose end they get their layout back


class _ChannelsLast(Tensor):
    has_gradients: bool
    marked: Marked

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return torch_private.without_overrides(_call, func, args, kwargs or {})


def _is_usual(tensor: Tensor) -> bool:
    """The strides of dimensions of size 1 count too: they decide the layout of some results."""
    if tensor.layout is not torch.strided or not tensor.is_contiguous():
        return False
    return tensor.ndim != 4 or tensor.stride()[1:] == (
        math.prod(tensor.shape[2:]),
        tensor.shape[3],
        1,
    )


def _is_foreseen(tensor: Tensor) -> bool:
    """Whether PyTorch would have had it contiguous, and so would make contiguous results of it."""
    if isinstance(tensor, _ChannelsLast):  # a custom autograd function turns gradients off
        return tensor.has_gradients == torch.is_grad_enabled()
    return _is_usual(tensor)


def _call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__.strip("_")
    if name in _METADATA:
        return func(*args, **kwargs)
    tensors = trees.flatten((*args, *kwargs.values()))[0]
    ours = [each for each in tensors if isinstance(each, _ChannelsLast)]
    is_indifferent = name in _INDIFFERENT and not kwargs.keys() & {"out", "memory_format"}
    if ours and is_indifferent and all(map(_is_foreseen, tensors)):
        if name in _AVERAGES and args and args[0].requires_grad and args[0].ndim == 4:
            # The gradient would have its channels first, and kernels are slow on mixed layouts.
            args = (_GradientLayout.apply(args[0], torch.channels_last), *args[1:])
        result = func(*args, **kwargs)
        for each in trees.flatten(result)[0]:
            if type(each) is Tensor and not _is_usual(each):
                _mark(each, ours[0].marked)
        return result
    for each in tensors:
        _restore(each)
    return func(*args, **kwargs)


def _mark(tensor: Any, marked: Marked) -> Tensor:
    tensor.__class__, tensor.has_gradients = _ChannelsLast, torch.is_grad_enabled()
    tensor.marked = marked
    marked.append(weakref.ref(tensor))
    return tensor


def _restore(tensor: Any) -> None:
    if hasattr(tensor, "has_gradients"):
        tensor.__class__ = Tensor
        del tensor.has_gradients, tensor.marked
        tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)


class _GradientLayout(torch.autograd.Function):
    """Passes the images on as they are, and their gradient back in `layout`."""

    @staticmethod
    def forward(context: Any, images: Tensor, layout: torch.memory_format) -> Tensor:
        context.layout = layout
        return images.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.contiguous(memory_format=context.layout), None


def _enter(marked: Marked, layer: Any, args: Any) -> Any:
    images = args[0] if len(args) == 1 else None
    if type(images) is not Tensor or images.ndim != 4 or not torch_private.is_ordinary(images):
        return None
    is_large = images.numel() * layer.weight.numel() >= _LEAST_PRODUCTS * layer.in_channels
    is_usual = _is_usual(images) and _is_usual(layer.weight)
    if not (is_large and is_usual and batch_norm.is_available()):
        return None
    images = _GradientLayout.apply(images, torch.contiguous_format)  # as the images had it
    return _mark(images.clone(memory_format=torch.channels_last), marked)


def entries(module: nn.Module) -> list[nn.Module]:
    """The layers at which images change their layout."""
    layers = (layer for layer in module.modules() if isinstance(layer, nn.Conv2d))
    return [layer for layer in layers if type(layer).forward is nn.Conv2d.forward]


@contextlib.contextmanager
def from_entries(layers: Sequence[nn.Module]) -> Iterator[None]:
    """Spans both passes, since a recomputed block runs in the second."""
    marked: Marked = []
    enter = threads.in_this_thread(functools.partial(_enter, marked))
    try:
        with contextlib.ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(enter))
            yield
    finally:
        while marked:
            _restore(marked.pop()())
