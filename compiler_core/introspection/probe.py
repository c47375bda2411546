"""Forward passes that only look at a module."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ipukeras.compiler_core.introspection import rng
from ipukeras.compiler_core.introspection.tensors import ModuleTensors
from ipukeras.compiler_core.introspection.undo import Undo, restorer
from ipukeras.compiler_core.utils import torch_private, trees


class _Backup(torch_private.TorchDispatchMode):
    """Copies each of `tensors` just before an operator first writes to its memory."""

    supports_higher_order_operators = True

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()
        self._views = [(each, each.data) for each in tensors if _is_plain(each)]
        self._unwritten = {id(s := data.untyped_storage()): s for _, data in self._views}
        self._copies: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        names = torch_private.written_arguments(op)
        written = [args[at] if at < len(args) else kwargs.get(name) for at, name in names.items()]
        for tensor in filter(_is_plain, trees.flatten(written)[0] if written else ()):
            if (storage := self._unwritten.pop(id(tensor.untyped_storage()), None)) is not None:
                self._copies.append((storage, storage.clone()))
        return op(*args, **kwargs)

    def restore(self) -> None:
        for storage, before in self._copies:
            if storage.nbytes() != before.nbytes():
                storage.resize_(before.nbytes())
            storage.copy_(before)
        for tensor, data in self._views:
            if not tensor.is_set_to(data):
                tensor.data = data


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return is_dense and not (tensor.is_meta or tensor.is_nested)


class Rollback:
    """Undoes, when called, what passes have done to attributes, buffers and the global generators.

    Within `watching`, which is slow, that covers their writes to other tensors too.
    """

    def __init__(
        self, tensors: ModuleTensors, others: Iterable[Any], has_values: bool = True
    ) -> None:
        self._tensors, self._undo = tensors, Undo(tensors.module, others)
        self._buffers = tensors.copy_buffers() if has_values else []
        devices = {each.device for each in tensors.parameters} | {torch.device("cpu")}
        generators = [each for device in devices for each in rng.generators(device)]
        self._steps: list[Callable[[], Any]] = [
            *map(restorer, generators),
            functools.partial(rng.set_host_state, rng.host_state()),
        ]

    def watching(self) -> _Backup:
        backup = _Backup(
            {*self._tensors.parameters, *self._undo.tensors} - {*self._tensors.buffers}
        )
        self._steps.append(backup.restore)
        return backup

    def __call__(self) -> None:
        for step in self._steps:
            step()
        self._undo()
        if self._buffers:
            self._tensors.set_buffers(self._buffers)


@contextlib.contextmanager
def unchanged(
    module: nn.Module, others: Iterable[Any] = (), has_values: bool = True
) -> Iterator[None]:
    """Passes on tensors without values cannot change one, so they are spared the copies."""
    rollback = Rollback(ModuleTensors(module), others, has_values)
    try:
        with rollback.watching() if has_values else contextlib.nullcontext():
            yield
    finally:
        rollback()


def is_lazy(module: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, [*module.parameters(), *module.buffers()]))


def materialise(module: nn.Module, forward: Callable[[], Any]) -> None:
    """Gives lazy layers their weights, by a pass in eval mode, which keeps no statistics."""
    if not is_lazy(module):
        return
    modes = [(layer, layer.training) for layer in module.modules()]
    try:
        module.eval()
        with torch.no_grad():
            forward()
    finally:
        for layer, was_training in modes:
            layer.training = was_training
