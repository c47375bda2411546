"""Images go through a convolutional network with their channels last, and the module never knows.

Functions that make no views and care nothing for layout pass such a tensor on. Before any other
function sees it, it is laid out in place as PyTorch would have had it. A result that needs no
gradient may be pending: it gets its values from fused.py when some other function needs them.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ipukeras.compiler_core.kernels import (
    activated_norm,
    activation_kinds,
    batch_norm,
    fused,
    gemm,
    group_norm,
    native,
    signals,
    sweeps,
)
from ipukeras.compiler_core.kernels.layouts import UsualGradient, averaged, copied_last, is_usual
from ipukeras.compiler_core.utils import threads, torch_private, trees
from ipukeras.compiler_core.utils.attributes import NO_CONTEXT

_LEAST_PRODUCTS = 2**22  # of a convolution that is worth changing the layout for
_METADATA = {"shape", "size", "dim", "ndim", "numel", "dtype", "device", "requires_grad", "len"}
_METADATA |= {"is_cpu", "is_cuda", "is_nested", "is_floating_point", "element_size"}
_OF_IMAGES = {"conv2d", "conv_transpose2d", "batch_norm", "interpolate", "max_pool2d", "avg_pool2d"}
_OF_IMAGES |= {"adaptive_avg_pool2d", "group_norm", "instance_norm"}
_INDIFFERENT = {
    *("pad", "cat", "concat", "mean", "dropout", "dropout1d", "dropout2d", "float"),
    *("relu", "relu6", "leaky_relu", "hardtanh", "hardswish", "hardsigmoid", "silu", "gelu"),
    *("mish", "elu", "sigmoid", "tanh"),
    *("add", "radd", "iadd", "sub", "mul", "rmul", "imul", "div", "truediv"),
}
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.ConvTranspose2d
_ENTRIES = {kind.forward for kind in _CONVOLUTIONS}
_CONSTANTS = {int, float, bool, str, type(None)}
_AVERAGES = ("mean", "adaptive_avg_pool1d", "adaptive_avg_pool2d")
_SUMS = {torch.add, Tensor.add, Tensor.__add__, Tensor.add_, Tensor.__iadd__}
_IN_PLACE = {torch.relu_, Tensor.relu_, Tensor.add_, Tensor.__iadd__}
_MOST_COPIED = 2**24  # bytes of the weights of pending convolutions
_NOWHERE = torch.empty(0, dtype=torch.float32, device="meta")
_ON_CPU = {"device": torch.device("cpu"), "is_cpu": True}
_CAN_WAIT = {*fused.CONVOLUTIONS, functional.batch_norm, *activation_kinds.OF_CALLS, *_SUMS}


class Marked:
    """The tensors of one pass. At its end they have their values, and their layout back."""

    def __init__(self) -> None:
        self.tensors: list[weakref.ref[Tensor]] = []
        self.has_entered = False
        self.pending: list[weakref.ref[Any]] = []
        self._needed: list[fused.Recipe] = []  # by other recipes
        self._copied = 0
        self._stand_ins: list[weakref.ref[Any]] = []
        self.lock = threading.RLock()

    def defer(self, recipe: fused.Recipe) -> Tensor:
        layout, filters = recipe.work.layout, recipe.work.filters
        # C++ that bypasses `__torch_function__` would take a CPU tensor's memory for granted.
        tensor = torch_private.without_memory(_Pending, layout.shape, _NOWHERE)
        tensor.recipe, tensor.marked, tensor.has_gradients = recipe, self, torch.is_grad_enabled()
        self.pending.append(weakref.ref(tensor))
        self._copied += 0 if recipe.work.parent else filters.nbytes
        return tensor

    def source(self, tensor: Any) -> fused.Recipe | None:
        """Returns the recipe by which another one can read `tensor`."""
        if self._copied > _MOST_COPIED:
            self.settle()
        if tensor.marked is not self or not _is_foreseen(tensor):
            return None
        if type(tensor) is not _Pending:
            return fused.recipe_of(tensor)
        if tensor.stands_for is not None:
            return None
        tensor.is_read = True
        self._needed.append(tensor.recipe)
        return tensor.recipe

    def settle(self) -> None:
        """Computes the pending tensors. Each result is let go as soon as nothing needs it."""
        with self.lock:
            self._settle()

    def _settle(self) -> None:
        alive = [tensor for each in self.pending if (tensor := each()) is not None]
        due = sorted({*self._needed, *(t.recipe for t in alive)}, key=lambda each: -each.number)
        self._needed = []
        with torch.inference_mode(False):
            while due:
                if (recipe := due.pop()).result is None:
                    recipe.carry_out()
        for tensor in alive:
            real = tensor.recipe.result
            del tensor.recipe
            if torch_private.take_place(tensor, real):
                tensor.__class__ = _ChannelsLast
                self.tensors.append(weakref.ref(tensor))
            else:
                tensor.stands_for = _mark(real, self)
                tensor.stands_for.has_gradients = tensor.has_gradients
                self._stand_ins.append(weakref.ref(tensor))
        self.pending, self._copied = [], 0

    def release(self) -> None:
        try:
            torch_private.without_overrides(self.settle)
        finally:
            while self.tensors:
                _restore(self.tensors.pop()())
            for tensor in (each() for each in self._stand_ins):
                if tensor is not None and torch_private.take_place(
                    tensor, tensor.stands_for.detach()
                ):
                    del tensor.has_gradients, tensor.marked, tensor.stands_for
                    tensor.__class__ = Tensor


class _ChannelsLast(Tensor):
    has_gradients: bool
    marked: Marked
    origin: activated_norm.Origin | None = None
    stands_for: Any = None  # set where a pending tensor could not become the real one

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return torch_private.without_overrides(_call, func, args, kwargs or {})


class _Pending(_ChannelsLast):
    """A result of fused.py. While C++ holds it, it cannot become the real one, and leads to it."""

    recipe: fused.Recipe
    is_read = False  # by another recipe

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def unmarked(tensor: Tensor) -> Tensor:
            if type(tensor) is _Pending:
                with tensor.marked.lock:
                    tensor.marked.settle()
                    _restore(tensor := _real(tensor))
            return tensor

        given = torch_private.without_overrides(trees.map_tensors, unmarked, (args, kwargs or {}))
        return func(*given[0], **given[1])


def _real(tensor: Any) -> Any:
    return tensor.stands_for if type(tensor) is _Pending else tensor


def _is_open(tensor: Any) -> bool:
    """Whether more can be added to its recipe."""
    is_waiting = type(tensor) is _Pending and tensor.stands_for is None and not tensor.is_read
    return is_waiting and _is_foreseen(tensor)


def _deferred(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """Returns a pending tensor for the call's result, if there can be one."""
    x, recipe = args[0], None
    is_in_place = kwargs.get("inplace") or func in _IN_PLACE
    if func in fused.CONVOLUTIONS:
        is_plain = len(args) > 2 and not kwargs and is_usual(args[1])
        if is_plain and (source := x.marked.source(x)):
            rest: Any = [tuple(each) if type(each) is list else each for each in args[1:]]
            recipe = fused.convolution(func, source, x.shape, *rest)
    elif func in _SUMS:
        if len(args) != 2 or kwargs or not isinstance(args[1], _ChannelsLast):
            return None
        x, other = args if is_in_place or _is_open(x) else args[::-1]
        if x.shape == other.shape and _is_open(x) and (source := x.marked.source(other)):
            recipe = fused.summed(x.recipe, source) if _is_open(x) else None
    elif func is functional.batch_norm:
        recipe = x.recipe if _is_open(x) else None
        if not kwargs.get("training", True) and (recipe is None or recipe.work.parent):
            source = x.marked.source(x)
            recipe = source and fused.unchanged(source, x.shape)
        recipe = recipe and fused.normalised(recipe, *args[1:], **kwargs)
    elif _is_open(x):
        recipe = fused.activated(x.recipe, activation_kinds.OF_CALLS[func](*args[1:], **kwargs))
    if recipe is None or not is_in_place:
        return x.marked.defer(recipe) if recipe else None
    x.recipe = recipe
    return x


def _is_foreseen(tensor: Tensor) -> bool:
    """Whether PyTorch would have had it contiguous, and so would make contiguous results of it."""
    if isinstance(tensor, _ChannelsLast):  # a custom autograd function turns gradients off
        return tensor.has_gradients == torch.is_grad_enabled()
    return is_usual(tensor)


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


@functools.lru_cache(maxsize=1024)
def _name_of(func: Any) -> str:
    return func.__self__.__name__ if func.__name__ == "__get__" else func.__name__.strip("_")


def _metadata(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if args and type(first := args[0]) is _Pending:
        if (real := vars(first).get("stands_for")) is not None:
            args = (real, *args[1:])
        elif name in _ON_CPU:
            return _ON_CPU[name]
    return func(*args, **kwargs)


def _by_shortcut(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """Returns the result of a function for which we have a shorter way."""
    x = args[0]
    if name in _AVERAGES:
        return averaged(func, *args, **kwargs)
    if func is functional.instance_norm and len(args) == 1:
        return group_norm.of_instances(x, **kwargs)
    if func is functional.batch_norm and (found := activated_norm.normalised(*args, **kwargs)):
        result = _mark(found[0], x.marked)
        result.origin = found[1]
        return result
    if x.origin and func in activation_kinds.OF_CALLS:
        activation = activation_kinds.OF_CALLS[func](*args[1:], **kwargs)
        return activated_norm.activated(x, x.origin, activation, lambda: func(*args, **kwargs))
    return None


def _lock_of(args: Any, kwargs: dict[str, Any]) -> Any:
    """The module may use a tensor in several threads, and one of them may change its layout."""
    if args and type(marked := getattr(args[0], "marked", None)) is Marked:
        return marked.lock
    marks = (vars(each).get("marked") for each in _tensors_among((*args, *kwargs.values())))
    return next((each.lock for each in marks if type(each) is Marked), NO_CONTEXT)


def _call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if (name := _name_of(func)) in _METADATA:
        return _metadata(func, name, args, kwargs)
    with _lock_of(args, kwargs):
        first: Any = args[0] if args else None
        can_wait = (
            func in _CAN_WAIT and isinstance(first, _ChannelsLast) and not first.requires_grad
        )
        if can_wait and (result := _deferred(func, args, kwargs)) is not None:
            return result
        tensors: list[Any] = _tensors_among((*args, *kwargs.values()))
        for each in tensors:
            if isinstance(each, _ChannelsLast) and each.marked.pending:
                each.marked.settle()  # the call may change what they need
        if _Pending in map(type, tensors):
            args, kwargs = trees.map_tensors(_real, (args, kwargs))
            tensors = list(map(_real, tensors))
        if (result := _in_our_layout(func, name, args, kwargs, tensors)) is not None:
            return result
        for each in tensors:
            _restore(each)
    return func(*args, **kwargs)


def _in_our_layout(
    func: Any, name: str, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]
) -> Any:
    """Returns None if the function could tell the layout, and so has not been called."""
    ours: list[Any] = [each for each in tensors if isinstance(each, _ChannelsLast)]
    is_first = bool(args) and type(args[0]) is _ChannelsLast
    apply = func if name in _INDIFFERENT else None
    if apply is None and is_first:
        if args[0].ndim == 3:
            apply = signals.PLANAR.get(func)
        elif name in _OF_IMAGES:
            apply = func
    is_plain = "out" not in kwargs and "memory_format" not in kwargs
    if not (ours and apply and is_plain and all(map(_is_foreseen, tensors))):
        return None
    try:
        result = _by_shortcut(func, name, args, kwargs) if is_first else None
        result = apply(*args, **kwargs) if result is None else result
    except (RuntimeError, TypeError, ValueError):
        if apply is func:
            raise
        result = func(*args, **kwargs)  # for a message in the terms of the module's own call
    for each in ours:
        if each.origin:
            each.origin.inputs = ()
    for each in (result,) if isinstance(result, Tensor) else _tensors_among([result]):
        if type(each) is Tensor and not is_usual(each):
            _mark(each, ours[0].marked)
    return result


def _mark(tensor: Any, marked: Marked) -> Any:
    tensor.__class__, tensor.has_gradients = _ChannelsLast, torch.is_grad_enabled()
    tensor.marked = marked
    marked.tensors.append(weakref.ref(tensor))
    return tensor


def _restore(tensor: Any) -> None:
    if type(tensor) is _ChannelsLast:
        if origin := vars(tensor).pop("origin", None):
            origin.inputs, origin.is_exposed = (), True
        # The class goes last, since another thread would use a plain tensor without the lock.
        torch_private.without_overrides(_put_channels_first, tensor)
        tensor.__class__ = Tensor  # type: ignore[assignment]
        del tensor.has_gradients, tensor.marked


def _put_channels_first(tensor: Tensor) -> None:
    tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)


def _enter(marked: Marked, layer: Any, args: Any) -> Any:
    images = args[0] if len(args) == 1 else None
    if type(images) is not Tensor or images.ndim != 2 + len(layer.kernel_size):
        return None
    if not torch_private.is_ordinary(images):
        return None
    is_large = images.numel() * layer.weight.numel() >= _LEAST_PRODUCTS * layer.in_channels
    # However a signal lies, torch's result has its channels first.
    is_plain = (images.ndim == 3 or is_usual(images)) and is_usual(layer.weight)
    # Once our kernels are at work, they are ahead even on the smallest call without gradients.
    is_large = is_large or (marked.has_entered and not torch.is_grad_enabled())
    if not (is_large and is_plain):
        return None
    if not marked.has_entered:
        native.prepare(
            "batch_norm", *("gemm", *sweeps.SOURCES.values()) if gemm.is_suited() else ()
        )
    if not batch_norm.is_available():
        return None
    marked.has_entered = True
    if images.requires_grad:
        images = UsualGradient.apply(images)
    return _mark(copied_last(images), marked)


def entries(module: nn.Module) -> list[nn.Module]:
    """The layers at which images change their layout."""
    layers = (layer for layer in module.modules() if isinstance(layer, _CONVOLUTIONS))
    return [layer for layer in layers if type(layer).forward in _ENTRIES]


@contextlib.contextmanager
def from_entries(layers: Sequence[nn.Module]) -> Iterator[Marked]:
    """Spans both passes, since a recomputed block runs in the second."""
    marked = Marked()
    enter = threads.in_this_thread(functools.partial(_enter, marked))
    try:
        with contextlib.ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(enter))
            yield marked
    finally:
        marked.release()
