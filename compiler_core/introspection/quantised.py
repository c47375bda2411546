"""Weights that a library holds as codes. Whatever their type, their values are no numbers."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ipukeras.compiler_core.introspection.libraries import LIBRARIES, Library


def library_of(weight: Any) -> Library | None:
    """Returns the library that has quantised `weight`, if one has."""
    has_attributes = isinstance(weight, nn.Parameter) and vars(weight)
    return next((e for e in LIBRARIES if e.is_quantised(weight)), None) if has_attributes else None


def is_quantised(weight: Any) -> bool:
    return library_of(weight) is not None


def holds_floats(tensor: Tensor) -> bool:
    """Returns whether it may be converted, averaged and trained. Codes may have a float's type."""
    return (tensor.is_floating_point() or tensor.is_complex()) and not is_quantised(tensor)


def layers_in(module: nn.Module) -> Iterator[tuple[nn.Module, Tensor, Library]]:
    """Yields each quantised weight, between its layer and its library."""
    for layer in module.modules():
        for weight in layer.parameters(recurse=False):
            if library := library_of(weight):
                yield layer, weight, library


def are_in(module: nn.Module) -> bool:
    return any(map(is_quantised, module.parameters()))


def count(weight: Tensor) -> int:
    """Returns how many numbers any weight stands for."""
    return library.count(weight) if (library := library_of(weight)) else weight.numel()


def settle(module: nn.Module) -> None:
    """Puts its quantised layers in the state in which they are loaded, on their weights' device."""
    for layer, _, library in layers_in(module):
        library.settle(layer)
