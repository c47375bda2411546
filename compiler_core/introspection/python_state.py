"""The Python state that a trace bakes in: to tell when it has changed, and to undo changes."""

import copy
import enum
import functools
import random
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ipukeras.compiler_core.utils import torch_private

_PLAIN = (int, float, complex, str, bytes, type(None), enum.Enum, torch.dtype, torch.device)
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
# Their functions read no global that a user would change.
_LIBRARIES = ("torch", "torchvision", "transformers", "numpy")
_DEPTH = 5
_MOST_ITEMS = 1000


class Opaque:
    """A base for objects that a loss may refer to, but whose changes do not concern a trace."""


class Snapshot:
    """The attributes of `module` and `others`, with the globals and closures of their functions.

    Of the user's own classes and Python modules, it holds the attributes that those functions name.
    `entries` maps a readable name to a value that compares equal while nothing has changed.
    """

    def __init__(self, module: nn.Module, others: Iterable[Any], can_undo: bool = False) -> None:
        self.entries: dict[tuple[str, str], Any] = {}
        self._undo: list[Callable[[], Any]] | None = [] if can_undo else None
        submodules = list(module.named_modules())
        self._seen = {id(submodule): submodule for _, submodule in submodules}
        self._namespaces: dict[Any, set[str]] = {}  # each with the names read from it so far
        self._used = {"forward", "__call__"}
        for name, submodule in submodules:
            for attribute, value in self._module_items(submodule):
                self.entries[name, attribute] = value
        for number, other in enumerate(others):
            self.entries["", f"the state of loss or metric {number}"] = self._digest(other, _DEPTH)
        while self._read_namespaces():
            pass

    def differences(self, other: "Snapshot") -> list[str]:
        ours, theirs = self.entries, other.entries
        keys = [key for key in {**ours, **theirs} if ours.get(key, ...) != theirs.get(key, ...)]
        return [".".join(filter(None, key)) for key in keys]

    def undo(self) -> None:
        for step in self._undo or ():
            step()

    def _meet(self, namespace: type | types.ModuleType) -> None:
        for each in namespace.__mro__ if isinstance(namespace, type) else [namespace]:
            if _is_users(each.__module__ if isinstance(each, type) else each.__name__):
                self._namespaces.setdefault(each, set())

    def _read_namespaces(self) -> bool:
        """False once there is nothing new: a method that is read may name more attributes."""
        has_read = False
        for namespace, done in list(self._namespaces.items()):
            for name, value in list(vars(namespace).items()):
                if name in self._used and name not in done:
                    done.add(name)
                    has_read, key = True, (namespace.__name__, name)
                    self.entries[key] = self.entries.get(key), self._digest(value, _DEPTH)
                    if self._undo is not None:
                        self._undo.append(functools.partial(_put_back, namespace, name, value))
        return has_read

    def _module_items(self, module: nn.Module) -> Iterable[tuple[str, Any]]:
        if isinstance(module, torch.jit.ScriptModule):  # whose state is not in Python
            return
        self._meet(type(module))
        self._remember(vars(module))
        yield "class", (type(module), self._digest(type(module).forward, _DEPTH))
        yield "hooks", torch_private.has_hooks(module)
        for table in (torch_private.parameter_slots(module), torch_private.buffer_slots(module)):
            self._remember(table)
            for name, tensor in table.items():
                yield name, tensor is not None and _describe(tensor)
        for name, value in vars(module).items():
            if name not in _MODULE_INTERNALS:
                yield name, value if type(value) is int else self._digest(value, _DEPTH)

    def _remember(self, container: Any) -> None:
        if self._undo is None or isinstance(container, (tuple, frozenset)):
            return
        before = copy.copy(container)
        if isinstance(container, list):
            self._undo.append(lambda: container.__setitem__(slice(None), before))
        else:
            self._undo.append(lambda: (container.clear(), container.update(before)))

    def _digest(self, value: Any, depth: int) -> Any:
        if isinstance(value, _PLAIN):
            return type(value), value
        if isinstance(value, Tensor):  # a program reads it afresh at every call
            return id(value), _describe(value)
        if isinstance(value, (np.ndarray, np.generic)):
            return value.tobytes() if value.size <= _MOST_ITEMS * 100 else id(value)
        if isinstance(value, (type, types.ModuleType)):
            self._meet(value)
            return type(value)
        if depth == 0 or isinstance(value, Opaque):
            return type(value)
        if isinstance(value, (list, tuple, set, frozenset, dict)):
            return self._digest_container(value, depth - 1)
        if id(value) in self._seen:
            return type(value)
        self._seen[id(value)] = value
        return self._digest_object(value, depth - 1)

    def _digest_container(self, container: Any, depth: int) -> Any:
        self._remember(container)
        if len(container) > _MOST_ITEMS:
            return id(container), len(container)
        if isinstance(container, dict):
            return [(key, self._digest(item, depth)) for key, item in container.items()]
        if isinstance(container, (set, frozenset)):  # whose order may change by itself
            return frozenset(container)
        return [self._digest(item, depth) for item in container]

    def _digest_object(self, value: Any, depth: int) -> Any:
        if isinstance(value, types.FunctionType):
            return self._digest_function(value, depth)
        if isinstance(value, types.MethodType):
            return self._digest((value.__func__, value.__self__), depth + 1)
        if isinstance(value, (staticmethod, classmethod)):
            return self._digest(value.__func__, depth + 1)
        if isinstance(value, property):
            return self._digest(value.fget, depth + 1)
        if isinstance(value, functools.partial):
            return self._digest((value.func, value.args, value.keywords), depth + 1)
        if isinstance(value, (random.Random, np.random.Generator, np.random.RandomState)):
            return self._digest_generator(value)
        if isinstance(value, nn.Module):
            return [list(self._module_items(submodule)) for submodule in value.modules()]
        if isinstance(getattr(value, "__dict__", None), dict):
            self._meet(type(value))
            return type(value), self._digest(vars(value), min(depth, 2))
        return id(value)

    def _digest_function(self, function: types.FunctionType, depth: int) -> Any:
        if (function.__module__ or "").partition(".")[0] in _LIBRARIES:
            return function
        scope = function.__globals__
        self._used.update(_names(function.__code__))
        values = {name: scope[name] for name in _names(function.__code__) if name in scope}
        cells = [cell for cell in function.__closure__ or () if cell != types.CellType()]
        contents = [cell.cell_contents for cell in cells]
        if self._undo is not None:
            self._undo.append(functools.partial(scope.update, values))
            for cell, content in zip(cells, contents, strict=True):
                self._undo.append(functools.partial(setattr, cell, "cell_contents", content))
        read = [*values.values(), *contents]
        return function.__code__, [self._digest(value, depth) for value in read]

    def _digest_generator(self, generator: Any) -> Any:
        if isinstance(generator, random.SystemRandom):
            return id(generator)
        state: Any
        if isinstance(generator, random.Random):
            state, restore = generator.getstate(), generator.setstate
        elif isinstance(generator, np.random.RandomState):
            state, restore = generator.get_state(), generator.set_state
        else:
            bits = generator.bit_generator
            state, restore = bits.state, functools.partial(setattr, bits, "state")
        if self._undo is not None:
            self._undo.append(functools.partial(restore, state))
        return repr(state)


@functools.cache
def _is_users(module_name: str) -> bool:
    """Installed packages keep caches and counters, which do not change what they compute."""
    package = str(module_name).partition(".")[0]
    if package in (*_LIBRARIES, "ipukeras") or package in sys.stdlib_module_names - {"__main__"}:
        return False
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return "site-packages" not in file and "dist-packages" not in file


def _put_back(namespace: Any, name: str, value: Any) -> None:
    if vars(namespace).get(name, ...) is not value:
        setattr(namespace, name, value)


def _describe(tensor: Tensor) -> Any:
    if tensor.layout is not torch.strided:
        return tensor.layout
    hooked = torch_private.has_hooks(tensor)
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad, hooked


@functools.cache
def _names(code: types.CodeType) -> tuple[str, ...]:
    nested = [_names(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)]
    return tuple(dict.fromkeys(name for names in (code.co_names, *nested) for name in names))
