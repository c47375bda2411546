"""Predicts the tensor memory of a training step under any plan, without training."""

import collections
import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ipukeras.compiler_core.gradients import Gradients
from ipukeras.compiler_core.introspection import quantised, submodules
from ipukeras.compiler_core.introspection.tensors import ModuleTensors
from ipukeras.compiler_core.kernels.selection import Kernels
from ipukeras.compiler_core.memory import profiler
from ipukeras.compiler_core.memory.footprint import Footprint, Held, Inventory
from ipukeras.compiler_core.memory.op_counter import OpCounter, size_of
from ipukeras.compiler_core.memory.profiler import Profile
from ipukeras.compiler_core.micro_batch import StepContext
from ipukeras.compiler_core.objective import Objective
from ipukeras.compiler_core.plan import Plan
from ipukeras.compiler_core.precision import widen
from ipukeras.compiler_core.recompute import OverwrittenInput
from ipukeras.compiler_core.updater import Updater
from ipukeras.compiler_core.utils import log, torch_private, trees

_PROBE_ROWS = (2, 4)


def _gradient_bytes(weight: Tensor) -> int:
    return weight.numel() * max(weight.element_size(), 4)


def _profile_update(
    optimizer: torch.optim.Optimizer, weights: Sequence[Tensor], plan: Plan
) -> tuple[list[int], int]:
    """Steps a copy of `optimizer` on stand-ins. Gives the bytes of their state and of scratch."""
    learners = {id(w): profiler.like(w, plan.device).fill_(1).requires_grad_() for w in weights}
    others = {id(w): torch.empty(0) for group in optimizer.param_groups for w in group["params"]}
    replaced = {**others, **learners, id(optimizer.state): collections.defaultdict(dict)}
    optimizer = copy.deepcopy(optimizer, replaced)
    updater = Updater(optimizer, None, plan.stochastic_rounding is not False)
    gradients: Gradients = [widen(torch.ones_like(weight)) for weight in updater.weights]
    with profiler.repeatable(plan.device), torch.no_grad(), OpCounter() as counter:
        for _ in range(2):  # the first update makes the state
            counter.account.levels.clear()
            updater.step(gradients)
    states = [size_of(trees.flatten(optimizer.state[w])[0]) for w in learners.values()]
    return states, max([counter.alive, *counter.account.levels]) - counter.alive


class Estimator:
    """Footprints of updates on `batch`, under `plan` and its variants in the other arguments.

    Without an optimizer, every parameter that requires a gradient counts as trained.
    """

    def __init__(
        self,
        objective: Objective,
        plan: Plan,
        batch: Any,
        kernels: Kernels,
        optimizer: torch.optim.Optimizer | None = None,
    ) -> None:
        self.objective, self.plan, self.batch = objective, plan, batch
        self.module, self.kernels, self.optimizer = objective.module, kernels, optimizer
        self.rows = trees.count_rows(batch) or 1
        self.module_tensors = ModuleTensors(self.module)
        self.caveats: list[str] = []
        weights = self.module_tensors.parameters
        groups = optimizer.param_groups if optimizer else [{"params": weights}]
        held = {id(weight) for group in groups for weight in group["params"]}
        self._trained = [at for at, w in enumerate(weights) if w.requires_grad and id(w) in held]
        self._needs_values = False
        # A hook may keep what it sees, so it must see real tensors.
        has_hooks = any(map(torch_private.has_hooks, self.module.modules()))
        if quantised.are_in(self.module):
            self._use_values("has quantised weights")
        elif has_hooks or torch_private.has_global_hooks():
            self._use_values("has hooks")
        stages = plan.pipeline if isinstance(plan.pipeline, tuple) else ()
        recomputed = submodules.select(self.module, plan.recompute)
        self.follow([*submodules.repeated_blocks(self.module), *recomputed, *stages])

    def follow(self, names: Sequence[str]) -> None:
        """Cuts the module into blocks so finely that each of `names` is one, or several."""
        opened = {name[:at] for name in names for at, letter in enumerate(name) if letter == "."}
        self._units = submodules.called("", self.module, {"", *opened})
        self._profiles: dict[Any, Profile] = {}
        self._inventory: Inventory | None = None

    def footprint(self, plan: Plan) -> Footprint:
        sizes = [stop - start for start, stop in plan.micro_batches(self.rows)]
        size, count = max(sizes), -(-len(sizes) // plan.replicas)
        profile = self._profile(plan, size)
        if self._inventory is None:
            self._inventory = self._take_inventory(profile.learning)
        # A GPU holds only its replica's rows.
        rows = self.rows if plan.device.type == "cpu" else min(size * count, self.rows)
        batch_bytes = size_of(trees.flatten(self.batch)[0]) * rows // self.rows
        return Footprint(plan, profile, self._inventory, size, count, batch_bytes)

    def _use_values(self, reason: str) -> None:
        self._needs_values = True
        self.caveats.append(
            f"The module {reason}, so it was run on at most {_PROBE_ROWS[1]} real rows, and the "
            "figures are scaled from those."
        )

    def _profile(self, plan: Plan, rows: int) -> Profile:
        if not self._needs_values:
            try:
                return self._measure(plan, rows)
            except OverwrittenInput:
                raise
            except Exception:  # a real mistake comes up again below, in torch's own words
                log.logger.debug("the module does not run without values", exc_info=True)
                self._use_values("needs the values of its tensors")
        few, more = _PROBE_ROWS
        if rows <= more:
            return self._measure(plan, rows)
        profiles = self._measure(plan, few), self._measure(plan, more)
        return profiler.extended(*profiles, (rows - more) / (more - few))

    def _measure(self, plan: Plan, rows: int) -> Profile:
        key = (tuple(submodules.select(self.module, plan.recompute)), rows)
        if key not in self._profiles:
            part = self.batch if rows == self.rows else trees.take_rows(self.batch, 0, rows)
            context = StepContext(self.module_tensors, plan, self.kernels)
            self._profiles[key] = profiler.profile_step(
                self.objective, context, part, self._trained, self._units, self._needs_values
            )
        return self._profiles[key]

    def _take_inventory(self, learning: frozenset[int]) -> Inventory:
        weights, buffers = self.module_tensors.parameters, self.module_tensors.buffers
        states, scratch = self._optimizer_needs(learning)
        coded = quantised.layers_in(self.module)
        scales = {layer.weight: library.scales(layer) for layer, library in coded}
        sizes = [size_of([weight, *scales.get(weight, ())]) for weight in weights]
        items = [
            Held(sizes[at], _gradient_bytes(weight) * (at in learning), states.get(at, 0))
            for at, weight in enumerate(weights)
        ]
        # A second copy lets a refused update be undone.
        items += [Held(2 * size_of([buffer])) for buffer in buffers]
        positions = {id(tensor): at for at, tensor in enumerate(weights + buffers)}
        owned = {}
        for name in self._units:
            unit = self.module.get_submodule(name)
            owned[name] = frozenset(positions[id(t)] for t in (*unit.parameters(), *unit.buffers()))
        slots = self.module_tensors.parameter_slots
        tables = frozenset(s.position for s in slots if isinstance(s.owner, nn.Embedding))
        return Inventory(items, owned, tables, scratch)

    def _optimizer_needs(self, learning: frozenset[int]) -> tuple[dict[int, int], int]:
        """The bytes of state for each weight, and those that an update needs for a moment."""
        if (optimizer := self.optimizer) is None:
            return {}, 0
        weights = {at: self.module_tensors.parameters[at] for at in sorted(learning)}
        with log.tolerating("the optimizer needs values"), torch_private.fake_mode():
            states, scratch = _profile_update(optimizer, list(weights.values()), self.plan)
            return dict(zip(weights, states, strict=True)), scratch
        with log.tolerating("a copy of the optimizer cannot step"):
            examples = {weight.shape: weight for weight in weights.values()}
            states, scratch = _profile_update(optimizer, list(examples.values()), self.plan)
            by_shape = dict(zip(examples, states, strict=True))
            return {at: by_shape[weight.shape] for at, weight in weights.items()}, scratch
        self.caveats.append(
            f"A copy of {type(optimizer).__name__} cannot make an update, so it is taken to keep "
            "two float32 numbers for each weight, as Adam does."
        )
        return {at: 2 * _gradient_bytes(weight) for at, weight in weights.items()}, 0
