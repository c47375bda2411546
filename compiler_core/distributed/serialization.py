"""Turns objects and tensors into the form in which they pass between ranks, and back."""

import contextlib
import functools
import io
import math
import pickle
import pkgutil
import sys
import types
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ipukeras.compiler_core.introspection.reach import Opaque
from ipukeras.compiler_core.utils import log, torch_private
from ipukeras.compiler_core.utils.tensor_layout import TensorLayout, as_bytes

MOST_DATA_BYTES = 2**28  # of a data set or a value, of which every rank would get a copy
_MOST_BYTES_INLINE = 2**16  # a larger tensor is a message of its own, which spares two copies


def _tensor(
    data: Any, layout: TensorLayout, device: str, is_parameter: bool, trains: bool
) -> Tensor:
    tensor = layout.empty("cpu")
    if tensor.numel():
        raw = torch.frombuffer(data, dtype=torch.uint8)
        if isinstance(data, bytearray):
            as_bytes(tensor).copy_(raw)
        else:
            tensor = layout.unflatten(raw.view(layout.dtype)).detach()
    tensor = tensor.to(device)  # "cuda" is the receiver's own GPU
    return nn.Parameter(tensor, trains) if is_parameter else tensor.requires_grad_(trains)


def _set_attributes(target: Any, attributes: dict[str, Any]) -> None:
    vars(target).update(attributes)


@functools.cache
def is_importable(name: str) -> bool:
    """Returns False for the script, and for a module that was loaded from a file by its path."""
    package = name.partition(".")[0]
    return name != "__main__" and any(each.find_spec(package, None) for each in sys.meta_path)


@functools.cache
def _copy_unless_importable(name: str) -> None:
    module = sys.modules.get(name)
    if not is_importable(name) and name != "__main__" and getattr(module, "__name__", 0) == name:
        cloudpickle.register_pickle_by_value(module)


def _public_name(value: Any) -> str | None:
    """Returns the name by which another process finds this Python module or operator of torch's."""
    name = f"torch.ops.{value}" if torch_private.is_operator(value) else value.__name__
    with contextlib.suppress(ImportError, AttributeError, ValueError):
        if is_importable(name) and pkgutil.resolve_name(name) is value:
            return name
    return None


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        is_plain = type(value) in (Tensor, nn.Parameter)
        if is_plain and value.layout is torch.strided and not value.is_meta:
            data = pickle.PickleBuffer(as_bytes(value).cpu().numpy().data)
            kind = (value.device.type, type(value) is nn.Parameter, value.requires_grad)
            arguments = data, TensorLayout.of(value), *kind
            return _tensor, arguments, vars(value) or None, None, None, _set_attributes
        if isinstance(value, torch.device):
            return torch.device, (value.type,)
        if isinstance(value, Opaque):
            made_of, attributes = value._for_replicas()
            return made_of.__new__, (made_of,), attributes, None, None, _set_attributes
        if isinstance(value, nn.Module) and parametrize.is_parametrized(value):
            return object.__new__, (type(value),), vars(value), None, None, _set_attributes
        if isinstance(value, (type, types.FunctionType)):
            _copy_unless_importable(str(value.__module__))
        elif type(value) is types.ModuleType:
            _copy_unless_importable(value.__name__)
        # Cloudpickle knows a module only by its exact type.
        elif isinstance(value, types.ModuleType) or torch_private.is_operator(value):
            if name := _public_name(value):
                return pkgutil.resolve_name, (name,)
            if isinstance(value, types.ModuleType):
                members = {k: v for k, v in vars(value).items() if k != "__builtins__"}
                new = types.ModuleType.__new__
                return new, (type(value),), members, None, None, _set_attributes
        return super().reducer_override(value)


class Packet(NamedTuple):
    header: bytes
    large: list[Tensor]  # of bytes


def pack(value: Any) -> Packet:
    large: list[Tensor] = []

    def is_inline(buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if view.nbytes <= _MOST_BYTES_INLINE or view.readonly:
            return True
        large.append(torch.frombuffer(view, dtype=torch.uint8))
        return False

    header = io.BytesIO()
    _Pickler(header, 5, is_inline).dump(value)
    return Packet(header.getvalue(), large)


def unpack(packet: Packet) -> Any:
    return pickle.loads(packet.header, buffers=[tensor.numpy() for tensor in packet.large])


def dumps(value: Any, held: Mapping[int, Hashable], most_bytes: float = math.inf) -> bytes:
    """Pickles `value`, but for the objects whose ids are in `held`: the receiver has its own."""
    is_limited = most_bytes < math.inf

    class Pickler(_Pickler):
        def persistent_id(self, value: Any) -> Hashable:
            # Checked in advance, since a memory-mapped array would be read whole.
            is_counted = is_limited and id(value) not in held
            size = value.nbytes if is_counted and isinstance(value, Tensor | np.ndarray) else 0
            if is_counted and data.tell() + size > most_bytes:
                raise OverflowError(f"it holds more than {most_bytes} bytes")
            return held.get(id(value))

    data = io.BytesIO()
    Pickler(data, 5).dump(value)
    return data.getvalue()


def sendable(
    value: Any, held: Mapping[int, Hashable] | None = None, most_bytes: float = MOST_DATA_BYTES
) -> bytes | None:
    """Pickles `value` as `dumps` does. Returns None if that fails, or if it is too large."""
    with log.tolerating(f"a {type(value).__name__} cannot be sent to the other ranks"):
        return dumps(value, held or {}, most_bytes)
    return None


def loads(data: bytes, find: Callable[[Any], Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: Any) -> Any:
            return find(key)

    return Unpickler(io.BytesIO(data)).load()


def copier(value: Any, held: Mapping[int, Hashable]) -> Callable[[Callable[[Any], Any]], Any]:
    """Returns a `loads` for this process, where unpickling a class would rebind its methods."""
    classes: dict[int, type] = {}

    class Pickler(_Pickler):
        def persistent_id(self, value: Any) -> Hashable:
            if isinstance(value, type):
                classes[id(value)] = value
                return (id(value),)
            return held.get(id(value))

    data = io.BytesIO()
    Pickler(data, 5).dump(value)
    return lambda find: loads(
        data.getvalue(), lambda key: classes[key[0]] if isinstance(key, tuple) else find(key)
    )
