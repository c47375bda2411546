"""Counts the bytes that are alive and the work that is done, operator by operator."""

import math
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils import flop_counter

from ipukeras.compiler_core.introspection.libraries import LIBRARIES
from ipukeras.compiler_core.utils import trees
from ipukeras.compiler_core.utils.torch_private import TorchDispatchMode

aten = torch.ops.aten
# Balances arithmetic against memory traffic: CPUs and GPUs do some tens of FLOPs a byte.
FLOPS_PER_BYTE = 10
_CPU_ATTENTION = "aten::_scaled_dot_product_flash_attention_for_cpu"


def size_of(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def _dense(tree: Any) -> list[Tensor]:
    return [tensor for tensor in trees.flatten(tree)[0] if tensor.layout is torch.strided]


def _flops(op: Any, args: Any, kwargs: Any, result: Any) -> int:
    """Of products, convolutions and attention."""
    if op.name().startswith(_CPU_ATTENTION):
        is_backward = op.name().endswith("backward")
        query, key = args[is_backward], args[is_backward + 1]
        return 2 * query.numel() * key.shape[-2] * (5 if is_backward else 2)
    if op is aten.convolution_backward.default:  # torch's formula ignores groups
        gradient, images, filters = args[:3]
        uses = (images if args[7] else gradient).numel() * math.prod(filters.shape[1:])
        return 2 * uses * sum(args[-1][:2])
    formula = flop_counter.flop_registry.get(op.overloadpacket)
    if formula is None:
        return sum(library.flops(op.name(), args) for library in LIBRARIES)
    return formula(*args, **kwargs, out_val=result)


def _scratch(op: Any, args: Any, results: list[Tensor]) -> int:
    """What a CPU kernel holds only while it runs: oneDNN convolves copies in its own layout."""
    if op is aten.convolution.default:
        return max(size_of(args[:2]), size_of(results)) if args[0].is_cpu else 0
    if op is aten.convolution_backward.default and args[0].is_cpu:
        return size_of(args[:3])
    return 0


class Account:
    """The operators of one stretch of a step."""

    def __init__(self) -> None:
        self.alive = 0  # of the bytes allocated here
        self.levels: list[int] = []  # all bytes alive, at each of its operators
        self.flops = 0
        self.cost = 0.0


class OpCounter(TorchDispatchMode):
    """Books each operator to `account`. Tensors that existed before it began are not counted."""

    def __init__(self) -> None:
        super().__init__()
        self.alive = 0
        self.account = Account()
        self._storages: dict[int, Any] = {}

    def _add(self, storage: torch.UntypedStorage) -> None:
        key, size, account = id(storage), storage.nbytes(), self.account

        def release(_: Any) -> None:
            del self._storages[key]
            self.alive -= size
            account.alive -= size

        self._storages[key] = weakref.ref(storage, release)
        self.alive += size
        account.alive += size

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if op.namespace == "prim":
            return result
        inputs, results = _dense((args, kwargs)), _dense(result)
        known = {id(tensor.untyped_storage()) for tensor in inputs}
        fresh = [t for t in results if id(t.untyped_storage()) not in known]
        if op.is_view and not fresh:  # `to` and `reshape` are views that may copy
            return result
        for storage in (tensor.untyped_storage() for tensor in fresh):
            if id(storage) not in self._storages:
                self._add(storage)
        account, flops = self.account, _flops(op, args, kwargs, result)
        account.levels.append(self.alive + _scratch(op, args, results))
        account.flops += flops
        # A look-up reads no more of its table than it writes.
        written = size_of(results)
        read = sum(min(size_of([tensor]), math.inf if flops else 4 * written) for tensor in inputs)
        account.cost += flops + FLOPS_PER_BYTE * (read + written)
        return result
