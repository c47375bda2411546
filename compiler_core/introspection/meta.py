"""Gives memory and first values to a module that was made on the meta device."""

import contextlib
import math

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ipukeras.compiler_core.introspection.libraries import LIBRARIES
from ipukeras.compiler_core.utils import mapped
from ipukeras.compiler_core.utils.text import listed

_INITIALISERS = ("initialize_weights", "init_weights", "reset_parameters", "_reset_parameters")
_unfilled = WeakIdKeyDictionary()  # tensors that may still hold their mark


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _mark(tensor: Tensor) -> float:
    """What stands for "no value yet". Booleans have none to spare, so they are not checked."""
    if tensor.is_floating_point() or tensor.is_complex():
        return math.nan
    return 0 if tensor.dtype is torch.bool else torch.iinfo(tensor.dtype).max


def _has_mark(tensor: Tensor) -> bool:
    found = tensor.isnan() if math.isnan(_mark(tensor)) else tensor == _mark(tensor)
    return tensor.dtype is not torch.bool and bool(found.any())


def is_meta(module: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in _tensors(module).values())


def fill(module: nn.Module, on_disk: bool) -> None:
    """The tensors stay the same objects, so ties and optimizers hold."""
    new = {tensor for tensor in _tensors(module).values() if tensor.is_meta}
    for tensor in new:
        if on_disk:
            real = mapped.empty(tensor.shape, tensor.dtype)
        else:
            real = torch.empty_like(tensor, device="cpu")
        real.fill_(_mark(tensor))
        if isinstance(tensor, nn.Parameter):
            real = nn.Parameter(real, tensor.requires_grad)
        vars(real).update(vars(tensor))
        torch.utils.swap_tensors(tensor, real)

    def initialise(layer: nn.Module) -> None:
        own = set(_tensors(layer).values())
        if not (own and own <= new) or any(each.initialise(layer) for each in LIBRARIES):
            return
        if name := next((name for name in _INITIALISERS if hasattr(layer, name)), None):
            with contextlib.suppress(TypeError):  # it takes arguments, so it is not one
                getattr(layer, name)()

    with torch.no_grad():
        if new:
            module.apply(initialise)
    _unfilled.update({tensor: True for tensor in new if _has_mark(tensor)})


def require_filled(module: nn.Module) -> None:
    tensors = _tensors(module) if _unfilled else {}
    if names := [n for n, tensor in tensors.items() if tensor in _unfilled and _has_mark(tensor)]:
        raise ValueError(
            f"The module was made on the meta device, and nothing has given values to "
            f"{listed(names)}. Call load_weights, or set them in a reset_parameters method."
        )
    for tensor in tensors.values():
        _unfilled.pop(tensor, None)
