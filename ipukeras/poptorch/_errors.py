"""Holds PopTorch's exceptions, and the argument checks that PopTorch makes with `assert`."""

import numbers
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


class Error(RuntimeError):
    """It reports a model or an option that cannot be compiled or run."""

    def __init__(self, message: str = "", type: str = "poptorch_py_error", location: str = ""):
        super().__init__(message)
        self.message = message
        self.type = type
        self.location = location


class RecoverableError(Error):
    """A reset would clear this IPU fault. Scripts may catch it; nothing here raises it."""

    recovery_action = ""


class UnrecoverableError(Error):
    """This IPU fault needs an operator. Scripts may catch it; nothing here raises it."""


def require(condition: object, message: str) -> None:
    """Raises `AssertionError`, which PopTorch scripts expect, also under `python -O`."""
    if not condition:
        raise AssertionError(message)


def require_type(name: str, value: Any, kind: type[T]) -> T:
    require(isinstance(value, kind), f"{name} must be of type {kind.__name__}, got {value!r}.")
    return value


def require_int(name: str, value: Any, minimum: int = 1) -> int:
    is_int = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    require(
        is_int and value >= minimum,
        f"{name} must be an integer of at least {minimum}, got {value!r}.",
    )
    return int(value)


def require_bool(name: str, value: Any) -> bool:
    is_flag = isinstance(value, numbers.Integral | np.bool_) and value in (0, 1)
    require(is_flag, f"{name} must be True or False, got {value!r}.")
    return bool(value)


def require_proportion(name: str, value: Any) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    require(is_number and 0 <= value <= 1, f"{name} must be a number from 0 to 1, got {value!r}.")
    return float(value)
