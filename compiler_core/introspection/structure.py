"""Tells within microseconds whether some modules have changed, in anything but their values."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ipukeras.compiler_core.utils import torch_private

_methods = operator.attrgetter("forward", "train", "eval")
_traits = operator.attrgetter("dtype", "device", "requires_grad", "shape")
_is_present: Any = functools.partial(operator.is_not, None)
_joined = itertools.chain.from_iterable


class Structure:
    """Notes the layers' classes, attributes, modes and hooks, and their tensors' types and shapes.

    It knows attributes and tensors by their `id`, so that it keeps none alive that was replaced.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self.layers = [layer for module in modules for layer in module.modules()]
        self._kinds = list(set(map(type, self.layers)))
        self._tensors = self._gather(*torch_private.TENSOR_TABLES)
        self._tables = self._gather(torch_private.LAYER_TABLE) + self._tensors
        self._hooks = self._gather(*torch_private.HOOKS)
        # TorchScript keeps its tables where they cannot be looked at so quickly.
        is_plain = all(isinstance(table, dict) for table in (*self._tables, *self._hooks))
        self._marks = self._now() if is_plain else None

    def _gather(self, *names: str) -> list[Any]:
        return [vars(layer).get(name) for layer in self.layers for name in names]

    def _now(self) -> list[Any] | None:
        dicts = [*map(vars, self.layers), *self._tables]
        tensors: list[Tensor] = list(filter(_is_present, _joined(map(dict.values, self._tensors))))
        try:
            layouts = [*map(_traits, tensors), *map(Tensor.stride, tensors)]
        except (RuntimeError, ValueError):  # one is lazy, sparse or nested
            return None
        return [
            *map(id, _joined(map(dict.values, dicts))),
            *_joined(self._tables),
            *map(len, self._hooks),
            *map(type, self.layers),
            *map(_methods, self._kinds),
            *layouts,
            torch_private.has_global_hooks(),
        ]

    def holds(self) -> bool:
        return self._marks is not None and self._now() == self._marks
