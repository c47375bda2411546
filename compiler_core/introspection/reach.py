"""Finds the Python state that the code of some objects can reach.

Copies, snapshots and outlines of the user's objects are all made from this one walk.
"""

import argparse
import collections
import contextlib
import enum
import functools
import gc
import itertools
import logging
import operator
import random
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

MOST_STEPS = 16  # from a layer or a root to the furthest object that is looked into
_IMMUTABLE_TYPE = 1 << 8  # CPython's flag
MOST_MEMBERS = 2000  # of one container, beyond which they are taken for data
CONTAINERS = (collections.OrderedDict, dict, list, set, collections.deque)
Generator = random.Random | np.random.Generator | np.random.RandomState | torch.Generator
CachedFunction = type(functools.cache(len))
ABSENT = object()
SCALARS = (str, int, float, bool, bytes, type(None))
_PLAIN_STANDARD = (types.SimpleNamespace, argparse.Namespace)  # they hold only the user's values
_PLAIN_STANDARD += (collections.UserDict, collections.UserList)  # type: ignore[assignment]
_CODE = types.FunctionType, functools.partial
_ENTRY_POINTS = ("forward", "backward", "train", "__call__", "__getattr__", "loss_denominators")


class Opaque:
    """A base for our own objects, which the user's code may refer to but no pass changes."""

    _holds_users_state = False  # if it does, the walk enters it all the same

    def _for_replicas(self) -> tuple[type, dict[str, Any]]:
        """Returns the class and the attributes of what stands for it in another process."""
        kinds = (nn.Module, Tensor, int, float, str)  # a loss may read `model.module`, or a number
        return types.SimpleNamespace, {k: v for k, v in vars(self).items() if isinstance(v, kinds)}


class Binding(NamedTuple):
    """A name in something that is not copied: a global, a class attribute, a cell or a default."""

    owner: Any  # a dict of globals, or an object that has the attribute
    name: str

    def get(self) -> Any:
        if isinstance(self.owner, dict):
            return self.owner.get(self.name, ABSENT)
        if isinstance(self.owner, type):
            return vars(self.owner).get(self.name, ABSENT)
        with contextlib.suppress(AttributeError, ValueError):  # an empty slot or cell
            return getattr(self.owner, self.name)
        return ABSENT

    def reader(self) -> Callable[[], Any]:
        """Returns a `get` that runs no Python. For an empty cell it raises `ValueError`."""
        if isinstance(self.owner, dict | type):
            names = self.owner if isinstance(self.owner, dict) else vars(self.owner)
            return functools.partial(names.get, self.name, ABSENT)
        return functools.partial(getattr, self.owner, self.name, ABSENT)

    def set(self, value: Any) -> None:
        if isinstance(self.owner, type) and self.owner.__flags__ & _IMMUTABLE_TYPE:
            return  # a class of C code, which no pass can change either
        if value is self.get():
            return
        if isinstance(self.owner, dict):
            self.owner[self.name] = value
        elif value is not ABSENT:
            assign = setattr if isinstance(self.owner, type) else object.__setattr__
            assign(self.owner, self.name, value)


def names_in(code: types.CodeType) -> list[str]:
    """Returns the globals and attributes that `code` and the functions inside it mention."""
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return [*code.co_names, *(name for each in inner for name in names_in(each))]


def closure_of(function: types.FunctionType) -> list[Any]:
    """Returns the values that `function` has captured from the functions round it."""
    values = (Binding(cell, "cell_contents").get() for cell in function.__closure__ or ())
    return [value for value in values if value is not ABSENT]


def slots_of(value: Any) -> list[str]:
    """Returns the names of the attributes that `value` keeps outside its `__dict__`."""
    return [
        name
        for kind in type(value).__mro__
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if isinstance(member, types.MemberDescriptorType)
    ]


def _base_of(container: Any) -> Any:
    own = type(container)
    return own if own in CONTAINERS else next(kind for kind in CONTAINERS if issubclass(own, kind))


def is_empty(value: Any) -> bool:
    """Each layer has a dozen empty tables of hooks, which are passed by without further calls."""
    return type(value) in CONTAINERS and not value


def _is_bare_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and not hasattr(value, "__dict__")


def members_of(container: Any) -> list[Any]:
    """Returns a container's items, as pairs for a dict. No method of a subclass is called."""
    base = _base_of(container)
    return list(base.items(container) if isinstance(container, dict) else base.__iter__(container))


def set_members(container: Any, members: Iterable[Any]) -> None:
    """Replaces what `members_of` gives. It works on read-only subclasses too."""
    base = _base_of(container)
    base.clear(container)
    if isinstance(container, dict):
        for key, value in members:
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, members)


@functools.cache
def is_framework(name: str | None) -> bool:
    """Returns whether the module is a part of Python itself, torch, NumPy or ipukeras."""
    package = str(name).partition(".")[0]
    return package in {"torch", "numpy", "ipukeras", *sys.stdlib_module_names} - {"__main__"}


def _is_resource(value: Any) -> bool:
    """Whether it stands for something outside Python, such as a file, a queue or a thread."""
    if isinstance(value, logging.Logger | threading.Thread | enum.Enum | torch.jit.ScriptModule):
        return True
    if isinstance(value, Opaque):
        return not value._holds_users_state
    package = str(type(value).__module__).partition(".")[0]
    is_standard = package in sys.stdlib_module_names and package != "__main__"
    is_closed_by_framework = hasattr(type(value), "__del__") and is_framework(package)
    return (is_standard and not isinstance(value, _PLAIN_STANDARD)) or is_closed_by_framework


def _has_attributes(value: Any) -> bool:
    """Whether a pass might set one. A framework's empty object is a marker, and must stay."""
    attributes = getattr(value, "__dict__", None)
    is_users = isinstance(value, _PLAIN_STANDARD) or not is_framework(type(value).__module__)
    return bool(attributes or slots_of(value)) or (attributes is not None and is_users)


def forget_if_grown(cached: Any, misses: int) -> None:
    """Clears an `lru_cache` that has taken in anything since it had so many misses."""
    if cached.cache_info().misses != misses:
        cached.cache_clear()


class Reach:
    """The objects and the names that a call of `roots` could read or change.

    Code is followed by the names that it mentions, wherever it is installed. That of Python,
    torch, NumPy and ipukeras is not, since it keeps nothing that belongs to a run.
    """

    def __init__(self, *roots: Any) -> None:
        self.containers: list[Any] = []  # the `__dict__` of each instance and tensor among them
        self.instances: list[Any] = []
        self.tensors: list[Tensor] = []
        self.others: list[Any] = []  # that were not looked into: arrays, generators, resources
        self.bindings: list[Binding] = []
        self._seen: dict[int, Any] = {}
        self._bound: set[tuple[int, str]] = set()
        self._names = set(_ENTRY_POINTS)
        # The classes and Python modules that have an attribute which no code has mentioned yet.
        self._unmentioned: dict[str, list[Any]] = collections.defaultdict(list)
        pending = collections.deque((root, MOST_STEPS) for root in roots)
        too_far = {}
        while pending:
            value, steps = pending.popleft()
            if not steps:
                too_far[id(value)] = value
            elif type(value) not in SCALARS and id(value) not in self._seen:
                self._seen[id(value)] = value
                if is_empty(value):
                    self.containers.append(value)
                    continue
                steps = MOST_STEPS if isinstance(value, nn.Module) else steps - 1
                pending.extend(zip(self._open(value), itertools.repeat(steps)))
        self._seen |= too_far

    @functools.cached_property
    def _readers(self) -> list[Callable[[], Any]]:
        return [each.get if each.get() is ABSENT else each.reader() for each in self.bindings]

    def bound_values(self) -> list[Any]:
        """Returns what `bindings` name now. A library's model has thousands of them."""
        try:
            return list(map(operator.call, self._readers))
        except ValueError:
            return list(map(Binding.get, self.bindings))

    def covers(self, values: Sequence[Any]) -> bool:
        """Whether the walk has met them all. Code is left out, since each pass has new hooks."""
        are_seen = map(self._seen.__contains__, map(id, values))
        others = itertools.compress(values, map(operator.not_, are_seen))
        return all(
            self.covers(each) if _is_bare_tuple(each) else isinstance(each, _CODE)
            for each in others
            if type(each) not in SCALARS
        )

    def _open(self, value: Any) -> Iterator[Any]:
        """Notes `value`, and yields what it refers to."""
        kind = type(value)
        if issubclass(kind, (tuple, *CONTAINERS)):
            yield from self._open_container(value)
        elif issubclass(kind, Tensor):
            self.tensors.append(value)
            yield vars(value)
        elif kind is types.FunctionType:
            yield from self._open_function(value)
        elif issubclass(kind, type | types.ModuleType):
            yield from self._open_namespace(value)
        elif kind in (types.MethodType, types.BuiltinMethodType, staticmethod, classmethod):
            yield from (getattr(value, name, None) for name in ("__func__", "__self__"))
        elif issubclass(kind, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif issubclass(kind, property):
            yield from (value.fget, value.fset)
        elif kind is functools.cached_property:
            yield value.func
        elif issubclass(kind, Generator) or _is_resource(value):
            self.others.append(value)
            yield value.__wrapped__ if kind is CachedFunction else None
        elif hasattr(kind, "__del__"):  # a copy would close what the two share
            yield from (self._bind(Binding(value, "__dict__")), kind)
        elif _has_attributes(value):
            self.instances.append(value)
            yield from (getattr(value, "__dict__", None), kind)
            yield from (Binding(value, name).get() for name in slots_of(value))
        else:
            self.others.append(value)
            yield kind

    def _open_container(self, container: Any) -> Iterator[Any]:
        if isinstance(container, tuple):
            yield from container[:MOST_MEMBERS]
            return
        self.containers.append(container)
        members = members_of(container)
        members = [value for _, value in members] if isinstance(container, dict) else members
        if len(members) <= MOST_MEMBERS or isinstance(members[0], nn.Module | nn.Parameter):
            yield from members
        if type(container) not in CONTAINERS:
            yield from (getattr(container, "__dict__", None), type(container))

    def _open_function(self, function: types.FunctionType) -> Iterator[Any]:
        is_ours = is_framework(function.__globals__.get("__name__"))
        for cell in function.__closure__ or ():
            binding = Binding(cell, "cell_contents")
            # A decorator of torch's holds the user's function or layer, beside state of its own.
            wrapped = types.FunctionType, types.MethodType, nn.Module
            if not is_ours or isinstance(binding.get(), wrapped):
                yield self._bind(binding)
        if is_ours:
            return
        for name in ("__defaults__", "__kwdefaults__", "__dict__"):
            if getattr(function, name):
                yield self._bind(Binding(function, name))
        for name in names_in(function.__code__):
            yield from self._mention(name, function)

    def _mention(self, name: str, function: types.FunctionType) -> Iterator[Any]:
        if name in function.__globals__:
            yield self._bind(Binding(function.__globals__, name))
        if not name.startswith("__"):  # such as `__dict__`, which no pass rebinds
            self._names.add(name)
            yield from (self._bind(Binding(o, name)) for o in self._unmentioned.pop(name, ()))

    def _open_namespace(self, namespace: type | types.ModuleType) -> Iterator[Any]:
        is_class = isinstance(namespace, type)
        if is_framework(namespace.__module__ if is_class else vars(namespace).get("__name__")):
            return
        yield from namespace.__bases__ if isinstance(namespace, type) else ()
        owner = namespace if is_class else vars(namespace)
        for name in list(vars(namespace)):
            if name in self._names:
                yield self._bind(Binding(owner, name))
            else:
                self._unmentioned[name].append(owner)

    def _bind(self, binding: Binding) -> Any:
        if (key := (id(binding.owner), binding.name)) not in self._bound:
            self._bound.add(key)
            self.bindings.append(binding)
        return binding.get()


class WideReach(Reach):
    """Goes further than a copy could, for callers that only read what it finds.

    It enters objects that own a resource or keep their state in C, and a sample of the members of
    long containers. It also follows names in strings, and the methods that Python or torch call.
    """

    def __init__(self, *roots: Any) -> None:
        self.foreign: list[Any] = []  # the objects whose class is no framework's
        self.code: list[Any] = []  # the functions and classes
        super().__init__(*roots)

    def _open(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        if issubclass(kind, type | types.FunctionType):
            self.code.append(value)
        if issubclass(kind, type):
            bases = [base for base in value.__mro__ if is_framework(base.__module__)]
            inherited = {name for base in bases for name in vars(base)}
            self._names.update(n for n in vars(value) if n in inherited or n.startswith("__"))
        yield from super()._open(value)
        if kind is types.FunctionType and not is_framework(value.__globals__.get("__name__")):
            for text in value.__code__.co_consts:
                yield from self._mention(text, value) if isinstance(text, str) else ()
        elif issubclass(kind, (tuple, *CONTAINERS)):
            members = value if issubclass(kind, tuple) else members_of(value)
            yield from members[:: len(members) // 64] if len(members) > MOST_MEMBERS else ()
        elif not (issubclass(kind, type | types.ModuleType) or is_framework(kind.__module__)):
            self.foreign.append(value)
            yield from (getattr(value, "__dict__", None), *gc.get_referents(value))
