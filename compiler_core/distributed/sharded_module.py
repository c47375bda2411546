"""Runs a replica's passes under `shard="weights"`, with FSDP2 on a copy of the user's module.

FSDP needs every rank to make the same calls in the same order. So a rank that has no micro-batch
left repeats one with no weight, and the ranks check that they agree before each block.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ipukeras.compiler_core.distributed.gradient_sync import GradientSync
from ipukeras.compiler_core.distributed.peers import BrokenOff, CalledOff
from ipukeras.compiler_core.distributed.process_groups import Group, WorkerLost, wait
from ipukeras.compiler_core.introspection import rng
from ipukeras.compiler_core.introspection.tensors import ModuleTensors
from ipukeras.compiler_core.kernels import eager
from ipukeras.compiler_core.kernels.selection import Kernels
from ipukeras.compiler_core.micro_batch import MicroBatchResult, StepContext, micro_step
from ipukeras.compiler_core.objective import Numbers, Objective, Result
from ipukeras.compiler_core.plan import Plan
from ipukeras.compiler_core.utils import torch_private, trees

_END = -1  # of the forward pass, in place of a block's number


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the outermost members of lists of layers. Each is gathered only while it runs."""
    for child in module.children():
        is_member = isinstance(module, nn.ModuleList | nn.Sequential)
        is_list = isinstance(child, nn.ModuleList | nn.ModuleDict | nn.ParameterList)
        yield from [child] if is_member and not is_list else _blocks(child)


def _without_views(layer: nn.Module, inputs: Any, output: Any) -> Any:
    """A later change in place would make a view lose FSDP's hook, and the block its gradient."""
    if not any(map(torch_private.is_view, trees.flatten(output)[0])):
        return None
    return trees.map_tensors(lambda t: t.clone() if torch_private.is_view(t) else t, output)


class _InPlace:
    """Replaces FSDP's collectives for gloo, whose own copy and send twice the gradients."""

    def __init__(self, group: Group, rank: int) -> None:
        self._group, self._rank = group, rank

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        group, rank, size = self._group, self._rank, len(self._group.ranks)
        if len(output_tensor) > len(input_tensor):  # gathering; the input is a part of the output
            wait(*[group.broadcast(part, at) for at, part in enumerate(output_tensor.chunk(size))])
            return
        parts = input_tensor.chunk(size)
        output_tensor.copy_(parts[rank])
        for turn in range(1, size):
            target, source = (rank + turn) % size, (rank - turn) % size
            wait(group.receive(parts[rank], source), group.send(parts[target], target))
            output_tensor += parts[rank]


class _Root(nn.Module):
    """The weights outside the blocks are whole for as long as the objective runs."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, call: Callable[[], Tensor | None]) -> Tensor | None:
        return call()


class ShardedModule:
    """`make` builds the objective around the tensors that its argument finds by index."""

    def __init__(
        self, make: Callable[..., Objective], sync: GradientSync, plan: Plan, kernels: Kernels
    ) -> None:
        held, groups = sync.held, sync.groups
        self._held, self._groups, self._device = held, groups, plan.device
        self._kernels = kernels
        self._borrower = rng.Borrower(is_patient=True, needs_generators=True)
        wholes = {
            at: nn.Parameter(held[at].new_empty(shape, device="meta"), held[at].requires_grad)
            for at, shape in sync.catalogue.cut.items()
        }
        self.objective = make((dict(held) | wholes).__getitem__)
        self._root: Any = _Root(self.objective.module)
        self.used: set[int] = set()  # the divided weights that the newest pass reached here
        self._watched: dict[int, Tensor] = {}
        with groups.as_default() as group:
            self._weights = self._shard(wholes, group)
        self._context = StepContext(ModuleTensors(self._root.module), plan, kernels)

    def _shard(self, wholes: Mapping[int, Tensor], group: Any) -> dict[int, Any]:
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import DTensor, Shard

        mesh, root = DeviceMesh.from_group(group, self._device.type), self._root
        indices, tensors = {id(w): at for at, w in wholes.items()}, ModuleTensors(root)
        found = (
            (s, indices.get(id(tensors.parameters[s.position]))) for s in tensors.parameter_slots
        )
        self._slots = [(slot, at) for slot, at in found if at is not None]
        ignored: Any = {weight for weight in tensors.parameters if id(weight) not in indices}
        uses = collections.Counter(id(w) for _, w in root.named_parameters(remove_duplicate=False))

        def stands_alone(block: nn.Module) -> bool:  # a tied weight is left to the root
            own = [id(w) for _, w in block.named_parameters(remove_duplicate=False)]
            return not indices.keys().isdisjoint(own) and all(own.count(w) == uses[w] for w in own)

        claimed: set[int] = set()
        for number, unit in enumerate([*filter(stands_alone, _blocks(root.module)), root]):
            unit.register_forward_hook(_without_views)
            sharded: Any = fully_shard(unit, mesh=mesh, ignored_params=ignored)
            sharded.set_gradient_divide_factor(1.0)  # each loss has the whole batch's denominator
            sharded.set_force_sum_reduction_for_comms(True)
            if self._device.type == "cpu":
                own = _InPlace(self._groups.for_weights, self._groups.rank)
                sharded.set_custom_all_gather(own)
                sharded.set_custom_reduce_scatter(own)
            unit.register_forward_pre_hook(functools.partial(self._agree, number), prepend=True)
            inner = set(unit.modules())
            slots = [(slot, at) for slot, at in self._slots if slot.owner in inner]
            unit.register_forward_pre_hook(functools.partial(self._watch, slots))
            if hasattr(sharded, "set_reduce_scatter_unused_params"):
                sharded.set_reduce_scatter_unused_params(True, recurse=False)
            else:
                own_indices = {at for _, at in slots} - claimed
                unit.register_forward_hook(functools.partial(self._start_from_zeros, own_indices))
            claimed.update(at for _, at in slots)
        weights = {}
        for at, whole in wholes.items():
            shard = DTensor.from_local(
                self._held[at].detach(), mesh, [Shard(0)], shape=whole.shape, stride=whole.stride()
            )
            weights[at] = nn.Parameter(shard, whole.requires_grad)
        for slot, at in self._slots:
            slot.table[slot.name] = weights[at]
        return weights

    def _watch(self, slots: Any, *_: Any) -> None:
        """FSDP gives an unused weight zeros, where the optimizer must see no gradient."""
        used = self.used  # the collector cannot see through a weight's hook, so it must not hold us
        for slot, at in slots:
            whole = slot.table[slot.name]
            if at not in self._watched and whole.requires_grad and whole is not self._weights[at]:
                self._watched[at] = whole
                whole.register_post_accumulate_grad_hook(lambda _, at=at: used.add(at))

    def _start_from_zeros(self, indices: set[int], layer: Any, inputs: Any, output: Any) -> None:
        """An older FSDP sends only the gradients that exist, which may differ among the ranks."""

        def fill(_: Any) -> None:
            for whole in (self._watched[at] for at in indices & self._watched.keys()):
                whole.grad = torch.zeros_like(whole) if whole.grad is None else whole.grad

        for tensor in (each for each in trees.flatten(output)[0] if each.requires_grad):
            tensor.register_hook(fill)

    def _agree(self, place: int, *_: Any, has_failed: bool = False) -> None:
        votes = torch.tensor([has_failed, place, place**2], dtype=torch.float64, device="cpu")
        wait(self._groups.everyone.all_reduce(votes))
        failures, total, squares = votes.tolist()
        if failures and not has_failed:
            self._has_stopped = True
            raise CalledOff
        if not failures and total**2 != squares * self._groups.size:
            self._has_stopped = True
            raise ValueError(
                "shard='weights' needs every replica to call the same blocks in the same order, "
                "but this module chooses them by its data or by chance. Use shard='optimizer'."
            )

    def _forward(self, batch: Any, denominators: Numbers) -> Result:
        results: list[Result] = []

        def call() -> Tensor | None:
            results.append(self._context.call(self.objective, batch, denominators))
            return results[0].loss

        try:
            loss = self._root(call)
            self._agree(_END)
        except Exception as error:
            if not (self._has_stopped or isinstance(error, WorkerLost)):
                self._has_stopped = True
                self._agree(_END, has_failed=True)
            if "DTensor" in str(error):
                error.add_note(
                    "Under shard='weights', only a block's forward can read its weights."
                )
            raise
        return results[0]._replace(loss=loss)

    def run_micro_batch(
        self, arguments: Any, seed: int | None, trained: list[int] | None
    ) -> MicroBatchResult:
        """Runs both passes, for the `trained` indices. After an error, make a new module."""
        batch, denominators, scale = arguments
        every = {at: t for at, t in (dict(self._held) | self._weights).items() if t.requires_grad}
        weights = None if trained is None else list(every.values())
        self._has_stopped = False  # as all the ranks know
        self.used.clear()
        ours = (
            eager.using(self._kernels) if self._device.type == "cpu" else contextlib.nullcontext()
        )
        try:
            with self._groups.as_default(), self._borrower.keyed(seed, self._device), ours:
                given = batch, denominators, weights, scale, self._forward
                result = micro_step(self.objective, self._context, *given)
                self._root.reshard()
        except Exception as error:
            if self._has_stopped or isinstance(error, WorkerLost):
                raise
            is_lost = isinstance(error, torch.distributed.DistError) or "gloo" in str(error)
            raise BrokenOff from (WorkerLost(str(error)) if is_lost else error)
        self._context.tensors.write_back_buffers()
        for at, weight in self._weights.items():  # FSDP moves a shard that it has to pad
            self._held[at].data = weight.detach().to_local()
        found = dict(zip(every, result.gradients, strict=False))
        for at in self._weights.keys() & found.keys():
            found[at] = None if (whole := found[at]) is None else whole.to_local()  # type: ignore[attr-defined]
        return result._replace(gradients=[found.get(at) for at in trained or ()])
