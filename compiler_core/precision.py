"""Half precision: where weights are 16-bit, how products are computed, how updates are rounded."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ipukeras.compiler_core.introspection import quantised
from ipukeras.compiler_core.introspection.forwards import Forward, forwards_replaced
from ipukeras.compiler_core.introspection.libraries import LIBRARIES
from ipukeras.compiler_core.introspection.tensors import ModuleTensors, Slot, filled
from ipukeras.compiler_core.plan import HALF_TYPES, Plan
from ipukeras.compiler_core.utils import mapped, trees
from ipukeras.compiler_core.utils.torch_private import TorchDispatchMode

aten = torch.ops.aten
_MOST_WIDENED = 2**29  # numbers
_ATTENTION = "aten::_scaled_dot_product_flash_attention_for_cpu"
_PRODUCTS = {
    *(f"aten::{name}" for name in ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot")),
    "aten::convolution",
    "aten::convolution_backward",
    "aten::mkldnn_rnn_layer",
    "aten::mkldnn_rnn_layer_backward",
    _ATTENTION,
    f"{_ATTENTION}_backward",
}
_DESCRIPTIVE = {
    *("shape", "size", "dim", "ndim", "numel", "device", "layout", "requires_grad", "grad", "data"),
    *("is_cpu", "is_cuda", "is_meta", "is_floating_point", "__len__", "__hash__", "__set__"),
}
_PRODUCT_LAYERS = (
    *(nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


def widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF_TYPES else tensor


def _is_real(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and not quantised.is_quantised(tensor)


def is_half(weight: Tensor) -> bool:
    return weight.dtype in HALF_TYPES and not quantised.is_quantised(weight)


def is_frozen_half(weight: Tensor) -> bool:
    return is_half(weight) and not weight.requires_grad


def _require_range(module: nn.Module, dtype: torch.dtype) -> None:
    largest = torch.finfo(dtype).max
    for name, weight in module.named_parameters():
        if _is_real(weight) and not nn.parameter.is_lazy(weight) and weight.numel():
            size = float(weight.detach().abs().nan_to_num(0, 0).max())
            if size > largest:
                raise ValueError(
                    f"precision='float16' cannot hold the weight {name!r}, which reaches {size:g}; "
                    f"the most is {largest:g}. Use 'mixed_float16' or 'bfloat16'."
                )


def place(module: nn.Module, plan: Plan) -> None:
    """Gives the weights their device and type, keeping the parameter objects and so their ties.

    Buffers hold statistics, so they stay float32. Under "float32" a float64 module is left alone.
    Where weights are float32, frozen ones of 16 bits stay so, and each pass widens what it reads.
    """
    if plan.weight_dtype is torch.float16:
        _require_range(module, torch.float16)
    # Some quantised models refuse `cuda`, even where they are on that GPU already.
    move = module.cuda if plan.device.type == "cuda" and not quantised.are_in(module) else module.to
    move(plan.device)
    quantised.settle(module)
    for tensor in (*module.buffers(), *(() if plan.is_divided else module.parameters())):
        mapped.recall(tensor)
    if plan.precision is None:
        return
    convertible = HALF_TYPES if plan.precision == "float32" else None
    kept: set[Tensor] = set()
    keeps_halves = plan.weight_dtype is torch.float32 and not plan.sharded_on
    for layer in module.modules() if keeps_halves else ():
        if not any(buffer.is_floating_point() for buffer in layer.buffers(recurse=False)):
            kept.update(filter(is_frozen_half, layer.parameters(recurse=False)))
    weights = [weight for weight in module.parameters() if weight not in kept]
    for tensors, dtype in ((weights, plan.weight_dtype), (module.buffers(), None)):
        for tensor in tensors:
            if _is_real(tensor) and (convertible is None or tensor.dtype in convertible):
                tensor.grad = None
                wanted = dtype or torch.float32
                stays_on_disk = tensor.dtype != wanted and mapped.is_mapped(tensor)
                tensor.data = (mapped.copy if stays_on_disk else Tensor.to)(tensor.data, wanted)


@contextlib.contextmanager
def autocast(plan: Plan) -> Iterator[None]:
    if plan.compute_dtype not in HALF_TYPES:
        yield
        return
    # The fused inference kernels of nn.Transformer's layers bypass autocast on a CPU.
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        # A cached cast would be missing from a recomputed block's second run.
        with torch.autocast(plan.device.type, plan.compute_dtype, cache_enabled=False):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def _is_multiplied(slot: Slot) -> bool:
    """Whether the weight is only read by a product or a look-up, which take it in 16 bits."""
    if isinstance(slot.owner, nn.MultiheadAttention):
        return slot.name.endswith("proj_weight")
    is_known = any(library.only_multiplies(slot.owner) for library in LIBRARIES)
    return slot.name == "weight" and (isinstance(slot.owner, _PRODUCT_LAYERS) or is_known)


class _LookUp(torch.autograd.Function):
    """On a CPU, torch adds up a 16-bit embedding's gradient in 16 bits, and so stalls at 256."""

    @staticmethod
    def forward(context: Any, weight: Tensor, ids: Tensor, layer: nn.Embedding) -> Tensor:
        context.save_for_backward(ids)
        padding = -1 if layer.padding_idx is None else layer.padding_idx
        context.options = (len(weight), padding, layer.scale_grad_by_freq)
        return nn.Embedding.forward(layer, ids)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        ids = context.saved_tensors[0]
        total = aten.embedding_dense_backward(gradient.float(), ids, *context.options)
        return total.to(gradient.dtype), None, None


def _look_up(layer: nn.Embedding, input: Tensor) -> Tensor:
    return _LookUp.apply(layer.weight, input, layer)


def _sums_in_16_bits(layer: nn.Module) -> bool:
    is_plain = type(layer).forward is nn.Embedding.forward and "forward" not in vars(layer)
    return is_plain and not layer.sparse and layer.max_norm is None


@contextlib.contextmanager
def float32_views(slots: ModuleTensors) -> Iterator[None]:
    """Shows 16-bit weights as float32 to all layers but products.

    Norms then meet their float32 statistics, and any layer works as it does under autocast.
    """
    halves = [s for s in slots.parameter_slots if is_half(slots.parameters[s.position])]
    chosen = [slot for slot in halves if not _is_multiplied(slot)]
    views = {slot.position: slots.parameters[slot.position].float() for slot in chosen}
    look_ups: dict[nn.Module, Forward] = {
        slot.owner: functools.partial(_look_up, slot.owner)  # type: ignore[arg-type]
        for slot in halves
        if slots.parameters[slot.position].is_cpu and _sums_in_16_bits(slot.owner)
    }
    with filled(chosen, views), forwards_replaced(look_ups):
        yield


class _FrozenProduct(torch.autograd.Function):
    """Keeps the 16-bit weight for the backward pass, where autograd would keep its wide copy."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(weight)
        return x @ weight.to(x.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ context.saved_tensors[0].to(gradient.dtype).T, None


class WidenedWeights(TorchFunctionMode):
    """Shows these frozen 16-bit weights as float32, each only for the function that reads it."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self._ids = set(map(id, weights))

    def _wide(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._wide, value))
        return value.float() if id(value) in self._ids else value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, ids = kwargs or {}, getattr(func, "__name__", ""), self._ids
        name = func.__self__.__name__ if name == "__get__" else name
        if name.endswith("_") and not name.endswith("__"):  # a change must reach the weight itself
            return func(*args[:1], *self._wide(args[1:]), **kwargs)
        if name in _DESCRIPTIVE:
            return func(*args, **kwargs)
        if name == "dtype" and id(args[0]) in ids:
            return torch.float32
        is_product = name in ("linear", "addmm") and len(args) == 3 and not kwargs
        if is_product and not set(types) - {Tensor, nn.Parameter}:
            x, weight, bias = args if name == "linear" else (*args[1:], args[0])
            if id(weight) in ids:
                product = _FrozenProduct.apply(x, weight.T if name == "linear" else weight)
                return product if bias is None else product + self._wide(bias)
        if name == "embedding" and id(args[1]) in ids:
            return func(*args, **kwargs).float()
        return func(*self._wide(args), **{key: self._wide(each) for key, each in kwargs.items()})


@contextlib.contextmanager
def widened_ahead(module: nn.Module, plan: Plan) -> Iterator[None]:
    """Widens frozen 16-bit weights once for many small passes, where the host has room for that."""
    is_wanted = plan.precision == "float32" and plan.device.type == "cpu"
    halves = {w: w.data for w in module.parameters() if is_wanted and is_frozen_half(w)}
    # A subclass may hold packed integers in such a type.
    halves = {weight: data for weight, data in halves.items() if type(weight) is nn.Parameter}
    try:
        for weight in halves if sum(map(torch.numel, halves)) <= _MOST_WIDENED else ():
            weight.data = weight.data.float()
        yield
    finally:
        for weight, data in halves.items():
            weight.data = data


class Float32Products(TorchDispatchMode):
    """Computes products of `dtypes` in float32 and rounds the result, as the IPU does by default.

    This is for processors without 16-bit kernels, where torch's own can be 60 times slower.
    """

    def __init__(self, dtypes: tuple[torch.dtype, ...]) -> None:
        super().__init__()
        self.dtypes = dtypes

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.name() not in _PRODUCTS or (dtype := args[0].dtype) not in self.dtypes:
            return op(*args, **kwargs)
        result = op(*trees.map_tensors(widen, args), **trees.map_tensors(widen, kwargs))
        if op.name() == _ATTENTION:  # its second result is float32 for any input
            return result[0].to(dtype), result[1]
        return trees.map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, result)


def round_stochastically(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds float32 to either neighbour in `dtype`, with odds that make the mean exact."""
    limits = torch.finfo(dtype)
    # In place wherever possible: eagerly, each new tensor costs more than the arithmetic.
    spacing = (values.view(torch.int32) & 0x7F800000).view(torch.float32).mul_(limits.eps)
    spacing.clamp_(max(limits.tiny * limits.eps, 2.0**-126), 2.0**127)
    steps = values / spacing
    lower = steps.floor()
    # An infinity's remainder is NaN, which compares as false and leaves it as it is.
    rises = torch.rand_like(values).lt_(steps.sub_(lower))
    return lower.add_(rises).mul_(spacing).to(dtype)


def narrow(values: Tensor, dtype: torch.dtype, stochastic: bool) -> Tensor:
    if stochastic and dtype in HALF_TYPES:
        return round_stochastically(values.float(), dtype)
    return values.to(dtype)
