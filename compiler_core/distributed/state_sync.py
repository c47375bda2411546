"""Keeps the caller's module and optimizer in step with the copies that the other ranks hold."""

import collections
import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor, nn, optim

from ipukeras.compiler_core.distributed import namespaces
from ipukeras.compiler_core.distributed.gradient_sync import Catalogue, Norm
from ipukeras.compiler_core.distributed.messages import (
    MOST_BYTES,
    OPTIMIZER,
    OPTIMIZER_STATE,
    Blank,
    Changes,
)
from ipukeras.compiler_core.distributed.topology import Mesh
from ipukeras.compiler_core.introspection import quantised
from ipukeras.compiler_core.introspection.tensors import ModuleTensors
from ipukeras.compiler_core.pipeline.splitting import Split
from ipukeras.compiler_core.pipeline.tracing import unsplittable
from ipukeras.compiler_core.plan import Plan
from ipukeras.compiler_core.utils import mapped, torch_private, trees
from ipukeras.compiler_core.utils.tensor_layout import as_bytes

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)

# These update each number of a weight by itself, so they also work on some of its rows.
_ELEMENTWISE = {
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Adagrad, optim.Adadelta),
}


def fingerprint(tensor: Tensor) -> Any:
    """Hashes the values, since a change through `.data` leaves a tensor's version as it was."""
    raw = as_bytes(tensor.detach().to_dense()).cpu().numpy()
    return xxhash.xxh3_64_intdigest(raw.data)


def _traits(tensor: Tensor) -> tuple[Any, ...]:
    """Each rank may repack its quantised weights, so new codes are handed out whole."""
    if quantised.is_quantised(tensor):
        return id(tensor), torch_private.tensor_version(tensor), tensor.device
    return id(tensor), tensor.shape, tensor.dtype, tensor.is_contiguous(), tensor.device


class StateSync:
    """Knows the tensors as they stand now. Make a new one when `signature` differs."""

    def __init__(
        self, slots: ModuleTensors, optimizer: torch.optim.Optimizer | None, plan: Plan
    ) -> None:
        mesh = Mesh(plan.replicas, plan.stages)
        self.module_tensors, self.optimizer, self.mesh = slots, optimizer, mesh
        groups = [group["params"] for group in optimizer.param_groups] if optimizer else []
        every = (*slots.parameters, *slots.buffers, *(w for group in groups for w in group))
        self.tensors = list({id(tensor): tensor for tensor in every}.values())
        self.indices = {id(tensor): index for index, tensor in enumerate(self.tensors)}
        self.signature = (
            (mesh, plan.pipeline, plan.shard),
            list(map(_traits, self.tensors)),
            [[id(weight) for weight in group] for group in groups],
            self._norms(),
        )
        self.is_apart = plan.sharded_on is not None  # from rank 0's own, like any other rank's
        self._joins_norms = plan.replica_buffers == "shared"
        everything = range(len(self.tensors) if mesh.stages == 1 else 0)
        self.holders: dict[int, tuple[int, ...]] = dict.fromkeys(everything, (0,))
        self._changed: set[int] = set()  # in place, by a stage's forward pass
        self._prints: dict[int, tuple[Any, Any]] = {}
        self._shard, self._owners = plan.shard, dict[int, int]()
        weights = enumerate(slots.parameters if plan.shard == "weights" else ())
        self.cut = {
            at: w.shape for at, w in weights if w.ndim and w.numel() and w.is_floating_point()
        }
        if self.cut and optimizer is not None and type(optimizer) not in _ELEMENTWISE:
            raise ValueError(
                f"shard='weights' gives each replica some rows of a weight, and "
                f"{type(optimizer).__name__} may need them all. Use shard='optimizer', or an "
                "optimizer such as AdamW."
            )

    def _deal_out(self) -> dict[int, int]:
        """Within each stage, the next largest weight goes to the replica that has least."""
        if self.optimizer is None or self._shard != "optimizer":
            return {}
        weights = {self.indices[id(w)]: w for g in self.optimizer.param_groups for w in g["params"]}
        loads: dict[Any, list[int]] = collections.defaultdict(lambda: [0] * self.mesh.replicas)
        owners = {}
        held = weights.keys() & self.holders.keys()
        for index in sorted(held, key=lambda i: (-weights[i].numel(), i)):
            load = loads[self.holders[index][0], weights[index].requires_grad]
            owners[index] = load.index(min(load))
            load[owners[index]] += weights[index].numel()
        return owners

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
        """Returns the stages that hold each tensor: those of which any program has used it."""
        holders, changed = dict(self.holders), set(self._changed)
        for split in splits:
            changed |= split.changed
            for stage, program in enumerate(split.programs):
                for index in program.held.values():
                    if stage not in holders.get(index, ()):
                        holders[index] = tuple(sorted((*holders.get(index, ()), stage)))
        for index in sorted(changed):
            if len(holders[index]) > 1:
                names = self.module_tensors.parameter_names + self.module_tensors.buffer_names
                raise unsplittable(f"{names[index]} is changed in place, and several stages use it")
        self._changed = changed
        return holders

    def catalogue(self) -> Catalogue:
        slots = self.module_tensors
        tables = {s.position for s in slots.parameter_slots if isinstance(s.owner, nn.Embedding)}
        tables = {index for index in tables if self.tensors[index].ndim == 2}
        buffers = range(len(slots.parameters), len(slots.parameters) + len(slots.buffers))
        self._owners = self._deal_out()
        norms = self._norms() if self._joins_norms else []
        common = len(self.tensors), buffers, self.holders, frozenset(tables), norms
        return Catalogue(*common, self._owners, self.cut, self.is_apart)

    def refuse_tensor_hooks(self) -> None:
        for name, weight in self.module_tensors.module.named_parameters():
            if torch_private.has_hooks(weight):
                raise ValueError(
                    f"replicas: {name} has a gradient hook, which cannot be copied to another "
                    "process. Register it inside forward, on a view of the parameter."
                )

    def _part(self, tensor: Tensor, index: int, rank: int) -> Tensor:
        """Returns what the rank holds of a weight, or of a tensor of its state."""
        if self.cut.get(index) != tensor.shape:
            return tensor.detach()
        rows = -(-len(tensor) // self.mesh.replicas)  # as FSDP cuts: the last may have few or none
        return tensor.detach()[rank * rows : (rank + 1) * rows]

    def _is_sent_later(self, index: int) -> bool:
        weight = self.tensors[index]
        return index in self.cut or (isinstance(weight, nn.Parameter) and mapped.is_mapped(weight))

    def held_by(self, rank: int) -> dict[int, Tensor | Blank]:
        held: dict[int, Tensor | Blank] = {}
        for index in sorted(i for i, at in self.holders.items() if self.mesh.place(rank)[1] in at):
            tensor = held[index] = self.tensors[index]
            if not (rank or self.is_apart):
                mapped.recall(tensor)
            elif self._is_sent_later(index):
                shape = self._part(tensor, index, rank).shape
                held[index] = Blank(shape, tensor.dtype, vars(tensor))
        return held

    def trainable(self) -> set[int]:
        return {index for index, tensor in enumerate(self.tensors) if tensor.requires_grad}

    def dumps(self, value: Any, what: str, others: Mapping[int, Hashable] | None = None) -> bytes:
        """Pickles `value` without these tensors. `what` names it in the error, if that fails."""
        try:
            return namespaces.dumps(value, {**self.indices, **(others or {})})
        except Exception as error:
            raise ValueError(
                f"{what} cannot be sent to the other processes: {error}. Keep open files, locks "
                "and writers out of it, and out of the globals that its functions use."
            ) from error

    def pickled_optimizer(self) -> tuple[bytes, bytes]:
        """Pickles its class and its attributes apart, since torch would drop hooks and extras."""
        optimizer = self.optimizer
        assert optimizer is not None
        attributes = dict(vars(optimizer))
        if getattr(attributes.get("step"), "__wrapped__", None) is type(optimizer).step:
            del attributes["step"]  # a scheduler's spy
        ours = {id(optimizer): OPTIMIZER, id(optimizer.state): OPTIMIZER_STATE}
        kind = self.dumps(type(optimizer), "The optimizer")
        return kind, self.dumps(attributes, "The optimizer", ours)

    def _state(self, index: int) -> dict[str, Any]:
        return self.optimizer.state.get(self.tensors[index], {}) if self.optimizer else {}

    def _print(self, index: int) -> tuple[Any, Any]:
        tensors, structure = trees.flatten(self._state(index))
        return fingerprint(self.tensors[index]), (structure, list(map(fingerprint, tensors)))

    def _shared(self) -> list[int]:
        """Returns the tensors that some other rank holds, and that are kept in step by value."""
        are_all = self.mesh.replicas > 1 or self.is_apart
        found = [index for index, stages in self.holders.items() if are_all or stages != (0,)]
        return [index for index in found if not quantised.is_quantised(self.tensors[index])]

    def note_values_sent(self) -> None:
        """Notes that the ranks have the tensors' values, but not yet their optimizer state."""
        sent = [index for index in self._shared() if not self._is_sent_later(index)]
        self._prints = {index: (fingerprint(self.tensors[index]), None) for index in sent}

    def changes(self) -> Iterator[dict[int, Changes]]:
        """Yields, a message at a time, what the caller has changed for each rank."""
        changes: dict[int, Changes] = {}
        size = 0
        for index in self._shared():
            value, state = self._prints.get(index, (None, None))
            now = self._prints[index] = self._print(index)
            if now == (value, state):
                continue
            stages, size = self.holders[index], size + 3 * self.tensors[index].nbytes
            for rank in range(0 if self.is_apart else 1, self.mesh.size):
                replica, stage = self.mesh.place(rank)
                part = functools.partial(self._part, index=index, rank=rank)
                if now[0] != value and stage in stages:
                    theirs = changes.setdefault(rank, Changes({}, {}))
                    theirs.values[index] = part(self.tensors[index])
                steps = stage == stages[0] and self._owners.get(index, replica) == replica
                if now[1] != state and steps and (state or self._state(index)):
                    theirs = changes.setdefault(rank, Changes({}, {}))
                    theirs.states[index] = trees.map_tensors(part, self._state(index))
            if size > MOST_BYTES:
                yield changes
                changes, size = {}, 0
        yield changes

    def givers(self) -> list[int]:
        """Returns the ranks that have something which the caller has not."""
        ranks = self.mesh.size if self._shard else self.mesh.stages
        return list(range(0 if self.is_apart else 1, ranks))

    def take(self, changes: Changes, rank: int) -> None:
        for index, value in changes.values.items():
            self._part(self.tensors[index], index, rank).copy_(value)
        for index, state in changes.states.items():
            assert self.optimizer is not None
            before = self._state(index)
            kept = {n: self._kept(value, before.get(n), index, rank) for n, value in state.items()}
            self.optimizer.state[self.tensors[index]] = kept

    def _kept(self, value: Any, before: Any, index: int, rank: int) -> Any:
        """Returns a copy, on disk, of a value of another rank's optimizer state."""
        if not (isinstance(value, Tensor) and value.ndim and value.layout is torch.strided):
            return trees.map_tensors(Tensor.clone, value)
        shape = self.cut.get(index, value.shape)
        fits = isinstance(before, Tensor) and (before.shape, before.dtype) == (shape, value.dtype)
        whole = before if fits else mapped.empty(shape, value.dtype)
        self._part(whole, index, rank).copy_(value)
        return whole

    def note_in_step(self) -> None:
        self._prints = {index: self._print(index) for index in self._shared()}
