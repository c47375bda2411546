"""Stops a capture at what a graph would leave out or freeze, before CUDA itself has to."""

import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ipukeras.compiler_core.utils import torch_private, trees
from ipukeras.compiler_core.utils.attributes import assigned
from ipukeras.compiler_core.utils.errors import CompileError

aten = torch.ops.aten
_STATISTICS = ("running_mean", "running_var")  # batch norm does not declare that it changes them
# A dispatch mode misses these where other operators, or `torch.tensor`, call them.
_WAITING = (
    *(aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten.bincount),
    *(aten._unique2, aten.unique_dim, aten.unique_consecutive),
)


def address_of(tensor: Tensor) -> int:
    """Returns what all views of a tensor have in common."""
    return tensor.untyped_storage().data_ptr()


class CaptureChecks(torch_private.TorchDispatchMode):
    """`known` are the tensors whose addresses are compared before each replay."""

    def __init__(self, known: Iterable[Tensor], device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._allowed = {0, *(address_of(each) for each in known if each.device == device)}
        self.written: set[int] = set()  # addresses
        self._reason: str | None = None

    def trip(self, reason: str) -> NoReturn:
        self._reason = self._reason or reason
        raise CompileError(reason)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with assigned(_active, checks=self), _refusing_waits()(), self:
            yield
        if self._reason:  # the module has caught the error, and taken another path
            raise CompileError(self._reason)

    def _require_plain(self, tensor: Tensor) -> None:
        if tensor.layout is not torch.strided or tensor.is_nested:
            self.trip("it uses sparse or nested tensors")
        if not (tensor.is_cpu or tensor.device == self._device):
            self.trip("it uses several devices")

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # A subclass turns this into operators on plain tensors, which come here too.
        if set(types) - {Tensor, nn.Parameter}:
            return NotImplemented
        if op.namespace not in ("aten", "prim", "prims", "profiler"):
            self.trip(f"the guards cannot see what the operator {op.name()} reads")
        for tensor in () if op is aten.lift_fresh.default else trees.flatten((args, kwargs))[0]:
            self._require_plain(tensor)
            if address_of(tensor) not in self._allowed:
                where = "on the host" if tensor.is_cpu else "that TorchDynamo does not see"
                self.trip(f"it reads a tensor {where}")
        for at, name in torch_private.written_arguments(op, _STATISTICS).items():
            given = args[at] if at < len(args) else kwargs.get(name)
            self.written.update(map(address_of, trees.flatten(given)[0]))
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        if is_random and kwargs.get("generator") is not None:
            self.trip("it draws from a torch.Generator of its own")
        result = op(*args, **kwargs)
        made = trees.flatten(result)[0]
        if is_random and all(each.is_cpu for each in made):
            self.trip("it draws random numbers on the host")
        for tensor in made:
            self._require_plain(tensor)
            self._allowed.add(address_of(tensor))
        return result


class _Active(threading.local):
    checks: Any = None


_active = _Active()


def _unless_waiting(op: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not tensor.is_cpu:
        _active.checks.trip("its control flow or shapes depend on the data")
    return op(tensor, *args, **kwargs)


def _copy(target: Tensor, source: Any, *args: Any, **kwargs: Any) -> Tensor:
    if isinstance(source, Tensor) and target.device != source.device:
        _active.checks.trip("it copies a tensor between the host and the GPU")
    return aten.copy_.default(target, source, *args, **kwargs)


@functools.cache
def _refusing_waits() -> Any:
    kernels: dict[str, Any] = {"aten::copy_": _copy}
    kernels |= {
        op.default.name(): functools.partial(_unless_waiting, op.default) for op in _WAITING
    }
    return torch_private.override_operators(kernels, "transfers")[0]
