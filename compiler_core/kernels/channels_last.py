"""Images go through a convolutional network with their channels last, and the module never knows.

Functions that make no views and care nothing for layout pass such a tensor on. Before any other
function sees it, it is laid out in place as PyTorch would have had it.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ipukeras.compiler_core.kernels import batch_norm, signals
from ipukeras.compiler_core.utils import threads, torch_private, trees

_LEAST_PRODUCTS = 2**22  # of a convolution that is worth changing the layout for
_METADATA = {"shape", "size", "dim", "ndim", "numel", "dtype", "device", "requires_grad", "len"}
_METADATA |= {"is_cpu", "is_cuda", "is_nested", "is_floating_point", "element_size"}
# Not group norm: with channels last, it loses most of its digits to a large mean.
_OF_IMAGES = {"conv2d", "conv_transpose2d", "batch_norm", "interpolate", "max_pool2d", "avg_pool2d"}
_OF_IMAGES |= {"adaptive_avg_pool2d"}
_INDIFFERENT = {
    *("pad", "cat", "concat", "mean", "dropout", "dropout1d", "dropout2d", "float"),
    *("relu", "relu6", "leaky_relu", "hardtanh", "hardswish", "hardsigmoid", "silu", "gelu"),
    *("mish", "elu", "sigmoid", "tanh"),
    *("add", "radd", "iadd", "sub", "mul", "rmul", "imul", "div", "truediv"),
}
_ENTRIES = {kind.forward for kind in (nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.ConvTranspose2d)}
_CONSTANTS = {int, float, bool, str, type(None)}
_AVERAGES = ("mean", "adaptive_avg_pool1d", "adaptive_avg_pool2d")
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
    if len(shape := tensor.shape) == 3:
        return tensor.stride()[1:] == (shape[2], 1)
    return len(shape) != 4 or tensor.stride()[1:] == (shape[2] * shape[3], shape[3], 1)


def _laid_out(tensor: Tensor, is_last: bool, copy: bool = False) -> Tensor:
    """A copy is no view, so that it may be changed in place, or be given other memory."""
    if not is_last:
        return tensor.contiguous()
    if tensor.ndim == 4:
        return tensor.to(memory_format=torch.channels_last, copy=copy)
    if tensor.mT.is_contiguous() and not copy:
        return tensor
    strides = tensor.shape[1] * tensor.shape[2], 1, tensor.shape[1]
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _is_foreseen(tensor: Tensor) -> bool:
    """Whether PyTorch would have had it contiguous, and so would make contiguous results of it."""
    if type(tensor) is _ChannelsLast:  # a custom autograd function turns gradients off
        return tensor.has_gradients == torch.is_grad_enabled()
    return _is_usual(tensor)


def _tensors_among(values: Iterable[Any]) -> list[Tensor]:
    """This runs for every function, so numbers are passed by without a call."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif type(value) in (tuple, list):
            tensors += _tensors_among(value)
        elif type(value) not in _CONSTANTS:
            tensors += trees.flatten(value)[0]
    return tensors


def _call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__.strip("_")
    if name in _METADATA:
        return func(*args, **kwargs)
    tensors = _tensors_among((*args, *kwargs.values()))
    ours = [each for each in tensors if type(each) is _ChannelsLast]
    apply = func if name in _INDIFFERENT else None
    if apply is None and args and type(args[0]) is _ChannelsLast:
        if args[0].ndim == 3:
            apply = signals.PLANAR.get(func)
        elif name in _OF_IMAGES:
            apply = func
    is_plain = "out" not in kwargs and "memory_format" not in kwargs
    if ours and apply and is_plain and all(map(_is_foreseen, tensors)):
        if name in _AVERAGES and args and args[0].requires_grad and args[0].ndim in (3, 4):
            # The gradient would have its channels first, and kernels are slow on mixed layouts.
            args = (_GradientLayout.apply(args[0], True), *args[1:])
        try:
            result = apply(*args, **kwargs)
        except (RuntimeError, TypeError, ValueError):
            if apply is func:
                raise
            result = func(*args, **kwargs)  # for a message in the terms of the module's own call
        for each in _tensors_among([result]):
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
    """Passes the images on as they are, and their gradient back with its channels last or first."""

    @staticmethod
    def forward(context: Any, images: Tensor, is_last: bool) -> Tensor:
        context.is_last = is_last
        return images.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _laid_out(gradient, context.is_last), None


def _enter(marked: Marked, layer: Any, args: Any) -> Any:
    images = args[0] if len(args) == 1 else None
    if type(images) is not Tensor or images.ndim != 2 + len(layer.kernel_size):
        return None
    if not torch_private.is_ordinary(images):
        return None
    is_large = images.numel() * layer.weight.numel() >= _LEAST_PRODUCTS * layer.in_channels
    # However a signal lies, torch's result has its channels first.
    is_usual = (images.ndim == 3 or _is_usual(images)) and _is_usual(layer.weight)
    if not (is_large and is_usual and batch_norm.is_available()):
        return None
    images = _GradientLayout.apply(images, False)  # as the images had it
    return _mark(_laid_out(images, True, copy=True), marked)


def entries(module: nn.Module) -> list[nn.Module]:
    """The layers at which images change their layout."""
    return [layer for layer in module.modules() if type(layer).forward in _ENTRIES]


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
