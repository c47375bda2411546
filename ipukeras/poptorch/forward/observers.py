"""Observers learn from the torch calls of a forward pass, or check them."""

import math
from typing import Any

import torch

from ipukeras.compiler_core import rng
from ipukeras.poptorch._errors import Error
from ipukeras.poptorch.forward.casting import PRODUCTS, functions_named, tensors_in
from ipukeras.poptorch.forward.forward_pass import Observer

_COMPARISONS = functions_named(
    "gt ge lt le __gt__ __ge__ __lt__ __le__ gt_ ge_ lt_ le_ greater greater_equal less less_equal"
)
_RUNTIME_ERROR = "poplar_application_runtime_error"  # the `type` of an IPU's own faults
_UNINITIALISED = functions_named("empty_like new_empty new_empty_strided")


class CompilationObserver(Observer):
    """Finds which tensors are constants, and whether any product is in float16."""

    def __init__(self, device: torch.device) -> None:
        self.has_half_products = False
        self._generators = rng.generators(device)
        self._constants: dict[int, torch.Tensor] = {}

    def is_constant(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._constants

    def _random_state(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in self._generators]

    def before(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        has_constant_inputs = all(map(self.is_constant, tensors_in((args, kwargs))))
        may_be_constant = has_constant_inputs and kwargs.get("generator") is None
        self._state_before = self._random_state() if may_be_constant else None

    def after(self, func: Any, inputs: list[torch.Tensor], result: Any) -> None:
        results = tensors_in(result)
        if func in PRODUCTS and results and results[0].dtype is torch.float16:
            self.has_half_products = True
        if self._state_before and all(map(torch.equal, self._state_before, self._random_state())):
            self._constants |= {id(tensor): tensor for tensor in results}
            return
        written = inputs[:1] if func is torch.Tensor.__setitem__ else results
        if any(map(self.is_constant, written)):  # changed in place, and so are its views
            self._constants = {}


def _specials(tensors: list[torch.Tensor]) -> tuple[bool, bool]:
    """Says whether the tensors hold a NaN, and whether they hold an infinity."""
    floats = [tensor for tensor in tensors if tensor.is_floating_point()]
    return any(t.isnan().any() for t in floats), any(t.isinf().any() for t in floats)


class FloatingPointCheck(Observer):
    """Raises where an operation makes a NaN or an infinity that its arguments did not have."""

    def before(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        numbers = [value for value in (*args, *kwargs.values()) if isinstance(value, float)]
        has_nan, has_infinity = _specials(tensors_in((args, kwargs)))
        self._had_nan = has_nan or any(map(math.isnan, numbers))
        self._had_infinity = has_infinity or any(map(math.isinf, numbers))

    def after(self, func: Any, inputs: list[torch.Tensor], result: Any) -> None:
        if self._had_nan and func in _COMPARISONS:
            raise Error("Floating point exception: a comparison with NaN.", _RUNTIME_ERROR)
        if not inputs or self._had_nan or func in _UNINITIALISED:
            return
        has_nan, has_infinity = _specials(tensors_in(result))
        if has_nan or (has_infinity and not self._had_infinity):
            name, value = getattr(func, "__name__", func), "NaN" if has_nan else "infinity"
            raise Error(f"Floating point exception: {name} gave {value}.", _RUNTIME_ERROR)
