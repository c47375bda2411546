"""These pickles hold data and the names of known classes. Reading one calls nothing else."""

import argparse
import collections
import dataclasses
import enum
import functools
import importlib
import io
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from ipukeras import integrations
from ipukeras.compiler_core import log
from ipukeras.saving import plain

_CONTAINERS = (
    *(bool, bytes, bytearray, complex, dict, float, frozenset, int, list, range, set, slice, str),
    *(tuple, collections.Counter, collections.OrderedDict, collections.defaultdict),
    *(collections.deque, functools.partial, types.SimpleNamespace, argparse.Namespace),
    *(torch.Size, torch.device, np.dtype),
)
_REBUILDERS = {
    *(f"torch._utils._rebuild_{kind}" for kind in ("tensor_v2", "tensor_v3", "parameter")),
    "torch._utils._rebuild_parameter_with_state",
    *(f"numpy.{core}.multiarray._reconstruct" for core in ("core", "_core")),
    *(f"numpy.{core}.multiarray.scalar" for core in ("core", "_core")),
    *(f"numpy.{core}.numeric._frombuffer" for core in ("core", "_core")),
}
_OURS = ("ipukeras.poptorch.", "ipukeras.compiler_core.marks")
# Importing runs code too, so any other module must have been imported by the script.
_IMPORTED = (
    *("torch.nn.", "torch.optim.", "ipukeras.applications.", "ipukeras.popart.options"),
    *integrations.LAYER_MODULES,
)
_MOVED_SINCE_VERSION_1 = {
    "ipukeras.poptorch._arguments": "ipukeras.poptorch.executor.arguments",
    "ipukeras.poptorch._option_groups": "ipukeras.poptorch.options.groups",
    "ipukeras.poptorch._session_options": "ipukeras.poptorch.options.session_options",
    "ipukeras.poptorch.strategies": "ipukeras.poptorch.options.strategies",
    "ipukeras.poptorch._observers": "ipukeras.poptorch.forward.observers",
    "ipukeras.poptorch._casting": "ipukeras.poptorch.forward.casting",
    "ipukeras.applications.yolo.mish": "ipukeras.applications.yolo.blocks",
}


class Unknown(nn.Module):
    """Stands for whatever the reader does not admit. In a module's place, it keeps the weights."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.stands_for = name

    def __setstate__(self, state: Any) -> None:
        for key in ("_parameters", "_buffers", "_modules"):
            if isinstance(state, dict) and key in state:
                vars(self)[key] = state[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def append(self, value: Any) -> None:
        pass


def _storage(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def _tensor_with_attributes(rebuild: Any, kind: Any, arguments: tuple, state: dict) -> Any:
    tensor = _call(rebuild, arguments)
    vars(tensor).update(state)
    return tensor


def _operator(owner: Any, name: str) -> Any:
    """`torch.relu` and its like are pickled as calls of `getattr`."""
    is_torchs = isinstance(owner, Unknown) and owner.stands_for.endswith("_VariableFunctionsClass")
    found = getattr(torch, name, None) if is_torchs else None
    return found if _is_arithmetic(found) else Unknown(name)


_SUBSTITUTES: dict[str, Callable[..., Any]] = {
    "torch.storage._load_from_bytes": _storage,
    "torch._tensor._rebuild_from_type_v2": _tensor_with_attributes,
    "builtins.getattr": _operator,
}


def _name(value: Any) -> str:
    return f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', '')}"


def _is_arithmetic(value: Any) -> bool:
    overridable = torch.overrides.get_overridable_functions()
    spaces = (torch, torch.nn.functional, torch.special, torch.linalg)
    return any(value is function for space in spaces for function in overridable[space])


def _is_known_class(value: Any) -> bool:
    if not isinstance(value, type):
        return False
    name = _name(value)
    if name.startswith("torch.") and not name.startswith(_IMPORTED):
        return value in (Tensor, torch.Size, torch.device)  # torch.fx and torch.jit hold code
    return (
        value in (*_CONTAINERS, np.ndarray)
        or issubclass(value, (nn.Module, torch.optim.Optimizer, enum.Enum, tuple, np.dtype))
        or (dataclasses.is_dataclass(value) and not hasattr(value, "__del__"))
        or name.startswith((*_OURS, "__main__."))
    )


def _call(function: Any, arguments: tuple) -> Any:
    """Only containers and tensors are made by a call. Other objects never see a constructor."""
    if isinstance(function, type):
        is_safe = function in _CONTAINERS or issubclass(function, enum.Enum) or function is Unknown
    else:
        is_safe = _name(function) in _REBUILDERS or function in _SUBSTITUTES.values()
    return function(*arguments) if is_safe else _unknown(function)


def _unknown(value: Any) -> Unknown:
    return Unknown(value.stands_for if isinstance(value, Unknown) else _name(value))


class Reader(pickle._Unpickler):
    """The unpickler in C would call any class that `find_class` gives it."""

    stack: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        module = _MOVED_SINCE_VERSION_1.get(module, module)
        if (full_name := f"{module}.{name}") in _SUBSTITUTES:
            return _SUBSTITUTES[full_name]
        found: Any = sys.modules.get(module)
        if found is None and module.startswith(_IMPORTED) and "__" not in module:
            try:
                found = importlib.import_module(module)
            except ImportError:
                log.logger.debug(
                    "A file names %s, which cannot be imported.", module, exc_info=True
                )
                return Unknown(full_name)
        for part in name.split("."):
            found = getattr(found, "__dict__", {}).get(part)
        is_known = _is_known_class(found) or isinstance(found, torch.dtype) or _is_arithmetic(found)
        return found if is_known or _name(found) in _REBUILDERS else Unknown(full_name)

    def _reduce(self) -> None:
        arguments = self.stack.pop()
        self.stack[-1] = _call(self.stack[-1], arguments)

    def _new_object(self) -> None:
        arguments, kind = self.stack.pop(), self.stack.pop()
        if not isinstance(kind, type) or kind is np.ndarray:
            self.stack.append(_unknown(kind))
        elif issubclass(kind, tuple):
            self.stack.append(tuple.__new__(kind, arguments))
        else:
            base: Any = next(each for each in kind.__mro__ if each in (*_CONTAINERS, object))
            self.stack.append(base.__new__(kind))

    def _build(self) -> None:
        target, state = self.stack[-2:]
        if isinstance(target, type | enum.Enum) or not _is_known_class(type(target)):
            raise pickle.UnpicklingError("it tries to change a class or a function")
        if integrations.names_a_download(state):
            raise pickle.UnpicklingError("it names an attention kernel to download")
        pickle._Unpickler.load_build(self)  # type: ignore[attr-defined]

    def _refuse(self) -> None:
        raise pickle.UnpicklingError("it asks for a call")

    dispatch: ClassVar[dict[int, Any]] = {
        **pickle._Unpickler.dispatch,
        **dict.fromkeys(pickle.INST + pickle.OBJ + pickle.NEWOBJ_EX, _refuse),
        pickle.REDUCE[0]: _reduce,
        pickle.NEWOBJ[0]: _new_object,
        pickle.BUILD[0]: _build,
    }


def _is_local(value: Any) -> bool:
    """Says whether it is a class or function that no name leads to."""
    if not isinstance(value, type | types.FunctionType) or value.__module__ == "builtins":
        return False
    found = sys.modules.get(value.__module__)
    for part in value.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is not value


class Writer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if _is_local(value):
            return Unknown, (value.__qualname__,)
        if not isinstance(value, type) and _is_local(type(value)):
            state = vars(value) if isinstance(value, nn.Module) else None
            return Unknown, (type(value).__qualname__,), state
        if type(value) is Tensor and (own := plain.compact(value)) is not value:
            return own.detach().requires_grad_(value.requires_grad).__reduce_ex__(4)
        return NotImplemented


def unknown_names(value: Any) -> list[str]:
    """Returns the names of what the reader left out of `value`."""
    names = set()

    class Finder(pickle.Pickler):
        def persistent_id(self, item: Any) -> Any:
            if isinstance(item, Unknown):
                names.add(item.stands_for)
            return 0 if isinstance(item, Unknown | Tensor | type) else None

    Finder(io.BytesIO()).dump(value)
    return sorted(names)
