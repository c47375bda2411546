"""What an executor learns, or checks, from the torch calls of a forward pass."""

import math
from typing import Any

import torch

from ipukeras.poptorch._errors import Error
from ipukeras.poptorch.forward.casting import PRODUCTS, tensors_in
from ipukeras.poptorch.forward.forward_pass import Observer

_CREATORS = {"tensor", "as_tensor", "zeros", "ones", "full", "arange", "linspace", "eye"}
_RANDOM = ("rand", "normal", "uniform", "bernoulli", "dropout", "multinomial", "exponential")


def _name(func: Any) -> str:
    return getattr(func, "__name__", "")


class Survey(Observer):
    """The trial pass's findings: which tensors are constants, and where float16 is used."""

    def __init__(self) -> None:
        self.has_half_products = False
        self._constants: dict[int, torch.Tensor] = {}

    def is_constant(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._constants

    def after(self, func: Any, inputs: list[torch.Tensor], result: Any) -> None:
        name, results = _name(func), tensors_in(result)
        if func in PRODUCTS and results and results[0].dtype is torch.float16:
            self.has_half_products = True
        is_fixed = all(map(self.is_constant, inputs)) if inputs else name in _CREATORS
        if is_fixed and not any(word in name for word in _RANDOM):
            self._constants |= {id(tensor): tensor for tensor in results}
            return
        written = inputs[:1] if name == "__setitem__" else results
        if any(map(self.is_constant, written)):  # changed in place, and so are its views
            self._constants = {}


def _specials(tensors: list[torch.Tensor]) -> tuple[bool, bool]:
    """Whether the tensors hold a NaN, and whether they hold an infinity."""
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
        if self._had_nan and _name(func).strip("_") in ("gt", "ge", "lt", "le", "greater", "less"):
            raise Error(
                "Floating point exception: a comparison with NaN.",
                type="poplar_application_runtime_error",
            )
        if not inputs or self._had_nan or "empty" in _name(func):
            return
        has_nan, has_infinity = _specials(tensors_in(result))
        if has_nan or (has_infinity and not self._had_infinity):
            raise Error(
                f"Floating point exception: {_name(func)} gave {'NaN' if has_nan else 'infinity'}.",
                type="poplar_application_runtime_error",
            )
