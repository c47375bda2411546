"""A channel makes named spans in PyTorch's profiler, through PopTorch's interface."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

__all__ = ["Channel"]


class Channel:
    """Makes spans named `<channel>.<name>`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def tracepoint(self, name: str) -> AbstractContextManager[Any]:
        return torch.profiler.record_function(f"{self._name}.{name}")

    def instrument(self, obj: Any, *methods: str) -> Any:
        """Puts a span around each call of the named methods of `obj`, and returns `obj`."""
        for name in methods:
            setattr(obj, name, self._traced(name, getattr(obj, name)))
        return obj

    def _traced(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def traced(*args: Any, **kwargs: Any) -> Any:
            with self.tracepoint(name):
                return method(*args, **kwargs)

        return traced
