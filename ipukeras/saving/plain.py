"""Turns state into what `torch.load(weights_only=True)` accepts, and back."""

import collections
import contextlib
import io
import itertools
import json
import numbers
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ipukeras.compiler_core import mapped

DEEPEST = 50
_PACKED, _MOST_UNPACKED = "ipukeras.packed", 2**28  # bytes of one value
_ARRAY, _NO_BYTES = "ipukeras.ndarray", "ipukeras.no_bytes"
_SIMPLE = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)


def fills_its_storage(tensor: Tensor) -> bool:
    if tensor.layout is not torch.strided:
        return False
    in_memory_order = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return in_memory_order.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes


def compact(tensor: Tensor) -> Tensor:
    """torch stores a view with all of the tensor behind it, which may be training data."""
    if tensor.is_quantized or fills_its_storage(tensor):
        return tensor
    return mapped.copy(tensor) if mapped.is_mapped(tensor) else tensor.clone()


def storable(value: Any, place: str, lenient: bool = False, depth: int = 0) -> Any:
    """Raises for an object that would need code to load, or if `lenient` stores its `repr`."""
    if depth > DEEPEST:
        raise ValueError(f"Cannot save {place[:80]}: it is nested more than {DEEPEST} deep.")

    def inner(item: Any, key: Any) -> Any:
        return storable(item, f"{place}[{key!r}]", lenient, depth + 1)

    if type(value) is bytes and not value:  # pickled as a call, which torch refuses
        return {_NO_BYTES: None}
    if type(value) in _SIMPLE:
        return value
    if isinstance(value, Tensor):
        return compact(value.detach().cpu())
    if isinstance(value, (np.number, np.bool_)):
        return value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {_ARRAY: torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))}
    if isinstance(value, Mapping):
        items = {inner(key, key): inner(item, key) for key, item in value.items()}
        return collections.Counter(items) if isinstance(value, collections.Counter) else items
    if type(value) in (list, tuple) and set(map(type, value)) <= {int, float}:  # such as a history
        return value[:]
    for sequence in (list, tuple, set):
        if isinstance(value, sequence):
            return sequence(inner(item, number) for number, item in enumerate(value))
    if isinstance(value, str):
        return str.__str__(value)  # an enum's own would give its name
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if lenient:
        return repr(value)
    raise TypeError(
        f"Cannot save {place}, a {type(value).__name__}: loading it would need code. State must be "
        "tensors, arrays, numbers and strings, in lists, tuples, sets and dicts."
    )


def pack(value: Any) -> bytes:
    """Compresses what `storable` gave. Bytes are far quicker to store again and again."""
    with contextlib.suppress(TypeError):
        if json.loads(text := json.dumps(value)) == value:  # which is much the smaller
            return zlib.compress(text.encode())
    data = io.BytesIO()
    torch.save(value, data)
    return zlib.compress(data.getbuffer())


def unpack(data: bytes) -> Any:
    whole = zlib.decompressobj().decompress(data, _MOST_UNPACKED)
    is_zip = whole.startswith(b"PK")
    return torch.load(io.BytesIO(whole), weights_only=True) if is_zip else json.loads(whole)


def packed_list(items: list[bytes]) -> dict[str, Any]:
    """Joins results of `pack`. `restored` makes a list of their values."""
    joined = torch.frombuffer(bytearray().join(items), dtype=torch.uint8)
    return {_PACKED: [joined, [0, *itertools.accumulate(map(len, items))]]}


def restored(value: Any) -> Any:
    """A copy of stored state that shares nothing with it."""
    if isinstance(value, Tensor):
        return value.clone()
    if isinstance(value, dict):
        if value.keys() == {_ARRAY}:
            return value[_ARRAY].numpy().copy()
        if value.keys() == {_PACKED}:
            joined, ends = value[_PACKED]
            spans = itertools.pairwise(ends)
            return [restored(unpack(joined[start:stop].numpy().data)) for start, stop in spans]
        if value.keys() == {_NO_BYTES}:
            return b""
        return type(value)({key: restored(item) for key, item in value.items()})
    return type(value)(map(restored, value)) if type(value) in (list, tuple, set) else value
