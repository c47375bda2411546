"""Weights that a library holds as codes. Whatever their type, their values are no numbers."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ipukeras.compiler_core.introspection.libraries import LIBRARIES, Library


def library_of(weight: Any) -> Library | None:
    """Returns the library that has quantised `weight`, if one has."""
    if not (isinstance(weight, nn.Parameter) and vars(weight)) or weight.is_meta:
        return None
    return next((library for library in LIBRARIES if library.is_quantised(weight)), None)


def is_quantised(weight: Any) -> bool:
    return library_of(weight) is not None


def holds_floats(tensor: Tensor) -> bool:
    """Returns whether it may be converted, averaged and trained. Codes may have a float's type."""
    return (tensor.is_floating_point() or tensor.is_complex()) and not is_quantised(tensor)


def layers_in(module: nn.Module) -> Iterator[tuple[nn.Module, Library]]:
    """Yields each layer whose `weight` is quantised, with its library."""
    for layer in module.modules():
        if library := library_of(dict(layer.named_parameters(recurse=False)).get("weight")):
            yield layer, library


def are_in(module: nn.Module) -> bool:
    return any(map(is_quantised, module.parameters()))


def count(weight: Tensor) -> int:
    """Returns how many numbers any weight stands for."""
    return library.count(weight) if (library := library_of(weight)) else weight.numel()


def settle(module: nn.Module) -> None:
    """Puts its quantised layers in the state in which they are loaded, on their weights' device."""
    for layer, library in layers_in(module):
        library.settle(layer)
