"""Keeps the caller's module and optimizer in step with the copies that the other ranks hold."""

import collections
import pickle
import zlib
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ipukeras.compiler_core.distributed import namespaces, serialization
from ipukeras.compiler_core.distributed.gradient_sync import Catalogue, Norm
from ipukeras.compiler_core.distributed.messages import OPTIMIZER, OPTIMIZER_STATE, Changes
from ipukeras.compiler_core.distributed.topology import Grid
from ipukeras.compiler_core.introspection.tensors import ModuleTensors
from ipukeras.compiler_core.objective import Objective
from ipukeras.compiler_core.pipeline.splitting import Split
from ipukeras.compiler_core.pipeline.tracing import unsplittable
from ipukeras.compiler_core.plan import Plan
from ipukeras.compiler_core.utils import torch_private, trees
from ipukeras.compiler_core.utils.tensor_layout import as_bytes

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def fingerprint(tensor: Tensor) -> Any:
    """Of the values, because a change through `.data` leaves a tensor's version as it was."""
    raw = as_bytes(tensor.detach().to_dense()).cpu().numpy()
    return raw.tobytes() if len(raw) < 1024 else zlib.crc32(raw.data)


class StateSync:
    """The tensors as they stand now. Make a new one when `signature` differs."""

    def __init__(
        self, slots: ModuleTensors, optimizer: torch.optim.Optimizer | None, plan: Plan
    ) -> None:
        grid = Grid(plan.replicas, plan.stages)
        self.module_tensors, self.optimizer, self.grid = slots, optimizer, grid
        groups = [group["params"] for group in optimizer.param_groups] if optimizer else []
        every = (*slots.parameters, *slots.buffers, *(w for group in groups for w in group))
        self.tensors = list({id(tensor): tensor for tensor in every}.values())
        self.indices = {id(tensor): index for index, tensor in enumerate(self.tensors)}
        self.signature = (
            (grid, plan.pipeline),
            [(id(t), t.shape, t.dtype, t.is_contiguous(), t.device) for t in self.tensors],
            [[id(weight) for weight in group] for group in groups],
            self._norms(),
        )
        everything = range(len(self.tensors) if grid.stages == 1 else 0)
        self.holders: dict[int, tuple[int, ...]] = dict.fromkeys(everything, (0,))
        self._changed: set[int] = set()  # in place, by a stage's forward pass
        self._prints: dict[int, tuple[Any, Any]] = {}

    def _norms(self) -> list[Norm]:
        norms = []
        for layer in self.module_tensors.module.modules():
            if isinstance(layer, _BATCH_NORMS) and layer.running_mean is not None:
                buffers = (layer.running_mean, layer.running_var, layer.num_batches_tracked)
                if all(id(buffer) in self.indices for buffer in buffers):
                    mean, variance, batches = (self.indices[id(buffer)] for buffer in buffers)
                    norms.append(Norm(mean, variance, batches, layer.momentum))
        return norms

    def holders_for(self, splits: Iterable[Split]) -> dict[int, tuple[int, ...]]:
        """A stage holds whatever any of its programs has used."""
        holders, changed = dict(self.holders), set(self._changed)
        for split in splits:
            changed |= split.changed
            for stage, program in enumerate(split.programs):
                for index in program.held.values():
                    if stage not in holders.get(index, ()):
                        holders[index] = tuple(sorted((*holders.get(index, ()), stage)))
        for index in sorted(changed):
            if len(holders[index]) > 1:
                name = (self.module_tensors.parameter_names + self.module_tensors.buffer_names)[
                    index
                ]
                raise unsplittable(f"{name} is changed in place, and several stages use it")
        self._changed = changed
        return holders

    def catalogue(self) -> Catalogue:
        slots = self.module_tensors
        tables = {s.position for s in slots.parameter_slots if isinstance(s.owner, nn.Embedding)}
        tables = {index for index in tables if self.tensors[index].ndim == 2}
        buffers = range(len(slots.parameters), len(slots.parameters) + len(slots.buffers))
        return Catalogue(len(self.tensors), buffers, self.holders, frozenset(tables), self._norms())

    def refuse_tensor_hooks(self) -> None:
        for name, weight in zip(
            self.module_tensors.parameter_names, self.module_tensors.parameters, strict=True
        ):
            if torch_private.has_hooks(weight):
                raise ValueError(
                    f"replicas: {name} has a gradient hook, which cannot be copied to another "
                    "process. Register it inside forward, on a view of the parameter."
                )

    def held_by(self, stage: int) -> dict[int, Tensor]:
        return {i: self.tensors[i] for i, stages in sorted(self.holders.items()) if stage in stages}

    def trainable(self) -> set[int]:
        return {index for index, tensor in enumerate(self.tensors) if tensor.requires_grad}

    def pickled_objective(self, objective: Objective) -> bytes:
        """With the settings in the namespaces of its classes and functions."""
        met: set[str] = set()
        pickled = self.dumps(objective, "The module or its loss", met=met)
        return pickle.dumps((namespaces.gather(met), pickled))

    def dumps(
        self,
        value: Any,
        what: str,
        others: Mapping[int, Hashable] | None = None,
        met: set[str] | None = None,
    ) -> bytes:
        try:
            return serialization.dumps(value, {**self.indices, **(others or {})}, met=met)
        except Exception as error:
            raise ValueError(
                f"{what} cannot be sent to the other processes: {error}. Keep open files, locks "
                "and writers out of it, and out of the globals that its functions use."
            ) from error

    def pickled_optimizer(self) -> tuple[bytes, bytes]:
        """Pickling the optimizer itself would drop its hooks, and attributes of a subclass."""
        optimizer = self.optimizer
        assert optimizer is not None
        attributes = dict(vars(optimizer))
        if getattr(attributes.get("step"), "__wrapped__", None) is type(optimizer).step:
            del attributes["step"]  # a scheduler's spy
        ours = {id(optimizer): OPTIMIZER, id(optimizer.state): OPTIMIZER_STATE}
        return self.dumps(type(optimizer), "The optimizer"), self.dumps(
            attributes, "The optimizer", ours
        )

    def _state(self, index: int) -> dict[str, Any]:
        return self.optimizer.state.get(self.tensors[index], {}) if self.optimizer else {}

    def _print(self, index: int) -> tuple[Any, Any]:
        tensors, structure = trees.flatten(self._state(index))
        return fingerprint(self.tensors[index]), (structure, list(map(fingerprint, tensors)))

    def _shared(self) -> list[int]:
        """The tensors that some other rank holds."""
        return [i for i, stages in self.holders.items() if self.grid.replicas > 1 or stages != (0,)]

    def note_values_sent(self) -> None:
        """They went without their optimizer state."""
        self._prints = {i: (fingerprint(self.tensors[i]), None) for i in self._shared()}

    def changes(self) -> dict[int, Changes]:
        """For each rank, what the caller has changed since we last looked."""
        changes: dict[int, Changes] = collections.defaultdict(lambda: Changes({}, {}))
        for index in self._shared():
            value, state = self._prints.get(index, (None, None))
            now = self._prints[index] = self._print(index)
            stages = self.holders[index]
            for rank in range(1, self.grid.size) if now != (value, state) else ():
                _, stage = self.grid.place(rank)
                if now[0] != value and stage in stages:
                    changes[rank].values[index] = self.tensors[index].detach()
                if now[1] != state and stage == stages[0] and (state or self._state(index)):
                    changes[rank].states[index] = self._state(index)
        return changes

    def take(self, changes: Changes) -> None:
        for index, value in changes.values.items():
            self.tensors[index].detach().copy_(value)
        if self.optimizer is not None:
            for index, state in changes.states.items():
                self.optimizer.state[self.tensors[index]] = state

    def note_in_step(self) -> None:
        self._prints = {index: self._print(index) for index in self._shared()}
