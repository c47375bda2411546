"""A module's parameters and buffers as explicit state that can be swapped, saved and restored."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ipukeras.compiler_core.utils import torch_private
from ipukeras.compiler_core.utils.attributes import assigned


class Slot(NamedTuple):
    owner: nn.Module
    table: dict[str, Any]
    name: str
    position: int  # of its tensor among the distinct ones: tied weights share a position

    @property
    def tensor(self) -> Any:
        # The tables of TorchScript have no `get`.
        return self.table[self.name] if self.name in self.table else None  # noqa: SIM401


def _gather(module: nn.Module, table_name: str) -> tuple[list[Slot], list[Tensor], list[str]]:
    slots, names = [], []
    tensors: list[Tensor] = []
    positions: dict[int, int] = {}
    for prefix, owner in module.named_modules():
        table = getattr(owner, table_name)
        for name, tensor in table.items():
            if tensor is None:
                continue
            if id(tensor) not in positions:
                positions[id(tensor)] = len(tensors)
                tensors.append(tensor)
                names.append(f"{prefix}.{name}" if prefix else name)
            slots.append(Slot(owner, table, name, positions[id(tensor)]))
    return slots, tensors, names


@contextlib.contextmanager
def filled(slots: Sequence[Slot], tensors: list[Tensor] | dict[int, Tensor]) -> Iterator[None]:
    """Puts in each slot, for a while, the tensor at its position."""
    before = [slot.table[slot.name] for slot in slots]
    try:
        for slot in slots:
            slot.table[slot.name] = tensors[slot.position]
        yield
    finally:
        for slot, tensor in zip(slots, before, strict=True):
            slot.table[slot.name] = tensor


class ModuleTensors:
    """The distinct parameters and buffers of `module`, as they stand now."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        parameters, buffers = torch_private.TENSOR_TABLES
        self.parameter_slots, self.parameters, self.parameter_names = _gather(module, parameters)
        self.buffer_slots, self.buffers, self.buffer_names = _gather(module, buffers)
        self._spare: list[Tensor] = []

    @contextlib.contextmanager
    def substituted(self, parameters: list[Tensor], buffers: list[Tensor]) -> Iterator[None]:
        with (
            assigned(self, parameters=parameters, buffers=buffers),
            filled(self.parameter_slots, parameters),
            filled(self.buffer_slots, buffers),
        ):
            yield

    def _rebound(self) -> list[Slot]:
        slots = self.buffer_slots
        return [s for s in slots if s.tensor is not self.buffers[s.position]]

    def leave_buffers_rebound(self) -> bool:
        """Lets a pass's `self.buffer = value` stand, as torch does, but without its graph.

        Returns whether there was one, which puts this object out of date.
        """
        detached: dict[int, Tensor] = {}
        for slot in (rebound := self._rebound()):
            if (value := slot.tensor) is not None and value.requires_grad:
                slot.table[slot.name] = detached.setdefault(id(value), value.detach())
        return bool(rebound)

    def write_back_buffers(self) -> bool:
        """Turns a pass's `self.buffer = value` into a change in place, as a program needs.

        Returns False, and leaves them rebound, if a shape or a type has changed, or which buffers
        are one tensor.
        """
        if not self._rebound():
            return True
        now = [(slot.position, slot.tensor) for slot in self.buffer_slots]
        values, pairs = dict(now), {(position, id(value)) for position, value in now}
        kinds = [None if each is None else (each.shape, each.dtype) for each in values.values()]
        keeps_ties = len(pairs) == len(values) == len({id(value) for _, value in now})
        if not keeps_ties or kinds != [(each.shape, each.dtype) for each in self.buffers]:
            self.leave_buffers_rebound()
            return False
        with torch.no_grad():  # all are read first, since two may have changed places
            new = {at: v.clone() for at, v in values.items() if v is not self.buffers[at]}
            for position, value in new.items():
                self.buffers[position].copy_(value)
        for slot in self.buffer_slots:
            slot.table[slot.name] = self.buffers[slot.position]
        return True

    def copy_buffers(self) -> list[Tensor]:
        return [buffer.detach().clone() for buffer in self.buffers]

    def set_buffers(self, values: Sequence[Tensor]) -> None:
        for slot in self.buffer_slots:
            slot.table[slot.name] = self.buffers[slot.position]
        for buffer, value in zip(self.buffers, values, strict=True):
            if buffer.shape != value.shape:  # a quantisation observer resizes its own in place
                buffer.data = value.clone()
        with torch.no_grad():
            torch_private.copy_each(self.buffers, values)

    def save_buffers(self, for_long: bool = False) -> list[Tensor]:
        """As `copy_buffers`, but faster. Without `for_long`, each call reuses the same memory."""
        if for_long:
            return torch_private.clone_each(self.buffers)
        if [spare.shape for spare in self._spare] != [buffer.shape for buffer in self.buffers]:
            self._spare = self.copy_buffers()
        else:
            with torch.no_grad():
                torch_private.copy_each(self._spare, self.buffers)
        return self._spare
