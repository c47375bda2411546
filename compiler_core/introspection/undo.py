"""Puts back the Python state that a trial pass has changed: counters, caches and generators."""

import copy
import functools
import random
import types
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ipukeras.compiler_core.utils.modules import is_users

_DEPTH = 6
_MOST_ITEMS = 1000  # that are looked into, of one container
_ABSENT = object()
Generator = random.Random | np.random.Generator | np.random.RandomState | torch.Generator


class Opaque:
    """A base for our own objects, which a loss may refer to but no pass changes."""

    def _for_replicas(self) -> tuple[type, dict[str, Any]]:
        """The class and the attributes of what stands for it in another process."""
        kinds = (nn.Module, Tensor, int, float, str)  # a loss may read `model.module`, or a number
        return types.SimpleNamespace, {k: v for k, v in vars(self).items() if isinstance(v, kinds)}


# A lazy layer changes its class in its first pass, so its hooks must not come back.
_LEAVES = (str, int, float, type(None), Opaque, nn.modules.lazy.LazyModuleMixin)


def restorer(owner: Any, name: str | None = None) -> Callable[[], Any]:
    """A function that gives an attribute, a container or a generator its present state again."""
    if name is not None:
        return functools.partial(_put_back, owner, name, getattr(owner, name, _ABSENT))
    if isinstance(owner, random.Random) and not isinstance(owner, random.SystemRandom):
        return functools.partial(owner.setstate, owner.getstate())
    if isinstance(owner, np.random.RandomState | torch.Generator):
        return functools.partial(owner.set_state, owner.get_state())  # type: ignore[arg-type]
    if isinstance(owner, np.random.Generator):
        return restorer(owner.bit_generator, "state")
    if not isinstance(owner, dict | set | list | deque):
        return lambda: None
    before, refill = copy.copy(owner), getattr(owner, "update", None) or owner.extend  # type: ignore[union-attr]
    return lambda: (owner.clear(), refill(before))


def _put_back(owner: Any, name: str, value: Any) -> None:
    if value is _ABSENT:
        if hasattr(owner, name):
            delattr(owner, name)
    elif getattr(owner, name, _ABSENT) is not value:
        setattr(owner, name, value)


class Undo:
    """Remembers what can be reached from `module` and `others`, up to a few objects away."""

    def __init__(self, module: nn.Module, others: Iterable[Any] = ()) -> None:
        self._steps: list[Callable[[], Any]] = []
        self._seen: dict[int, Any] = {}
        self.tensors: list[Tensor] = []  # that were met; their values are not remembered
        pending = deque((each, _DEPTH) for each in (*module.modules(), *others))
        while pending:
            value, depth = pending.popleft()
            if isinstance(value, Tensor):
                self.tensors.append(value)
            elif depth and not isinstance(value, _LEAVES) and id(value) not in self._seen:
                self._seen[id(value)] = value
                pending.extend((each, depth - 1) for each in self._remember(value))

    def __call__(self) -> None:
        for step in self._steps:
            step()

    def _remember(self, value: Any) -> Iterable[Any]:
        """Returns what to look into next."""
        if isinstance(value, dict | set | list | deque | Generator):
            self._steps.append(restorer(value))
        if isinstance(value, dict | list | tuple | deque):
            items = value.values() if isinstance(value, dict) else value
            return list(items) if len(value) <= _MOST_ITEMS else ()
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if isinstance(value, types.FunctionType):
            return self._remember_scope(value) if is_users(value.__module__) else ()
        if isinstance(value, type | types.ModuleType):
            home = value.__module__ if isinstance(value, type) else value.__name__
            return self._remember_namespace(value) if is_users(home) else ()
        if isinstance(value, torch.jit.ScriptModule):  # whose state is not in Python
            return ()
        return getattr(value, "__dict__", None), *type(value).__mro__[:-1]

    def _remember_namespace(self, namespace: Any) -> Iterable[Any]:
        items = {n: v for n, v in vars(namespace).items() if n == "__call__" or n[:2] != "__"}
        self._steps += [restorer(namespace, n) for n, v in items.items() if type(v) in (int, float)]
        return items.values() if isinstance(namespace, type) else ()

    def _remember_scope(self, function: types.FunctionType) -> Iterable[Any]:
        scope, names = function.__globals__, function.__code__.co_names
        values = {name: scope[name] for name in names if name in scope}
        cells = [cell for cell in function.__closure__ or () if cell != types.CellType()]
        self._steps.append(functools.partial(scope.update, values))
        self._steps += [restorer(cell, "cell_contents") for cell in cells]
        return *values.values(), *(cell.cell_contents for cell in cells)
