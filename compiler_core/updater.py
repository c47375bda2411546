"""Applies gradients through the user's optimizer, keeping its `state` and `param_groups` true."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core.gradients import Gradients
from ipukeras.compiler_core.plan import HALF_TYPES
from ipukeras.compiler_core.precision import narrow, widen
from ipukeras.compiler_core.rules import RULES, AdamRule, Group, Rule, Scalars, SGDRule, State
from ipukeras.compiler_core.utils import mapped, torch_private, trees, waits

_MOMENTS = "exp_avg", "exp_avg_sq", "max_exp_avg_sq"
_LEAST_EPS = 1e-12  # beside which the root of a denormal second moment is lost in rounding


def _laid_out_like(tensor: Tensor, weight: Tensor) -> Tensor:
    """Fused optimizers walk through memory, and assume that all their tensors agree."""
    if tensor.is_sparse or tensor.stride() == weight.stride() or tensor.shape != weight.shape:
        return tensor
    return torch.empty_like(weight, dtype=tensor.dtype).copy_(tensor)


def _pieces(tensors: list[Tensor]) -> Iterable[Sequence[Tensor]]:
    """Matching slices, so that the temporaries of an update stay small and in the cache."""
    count = tensors[0].numel() // (2**19 if tensors[0].is_cpu else 2**24) + 1
    return [tensors] if count == 1 else zip(*(t.chunk(count) for t in tensors), strict=True)


def load_optimizer_state(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """`optimizer.load_state_dict`, which by itself would round the state of 16-bit weights.

    State that is on disk stays there until an update needs it.
    """
    on_disk = {id(t): mapped.copy(t) for t in trees.flatten(saved)[0] if mapped.is_mapped(t)}
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    swapped = [(w, w.data) for w in weights if w.dtype in HALF_TYPES or (on_disk and not w.is_cpu)]
    try:
        for weight, data in swapped:
            zero = widen(data.new_zeros((), device="cpu" if on_disk else None))
            weight.data = zero.expand_as(data)
        optimizer.load_state_dict(copy.deepcopy(saved, on_disk))
    finally:
        for weight, data in swapped:
            weight.data = data


class Updater:
    """The trainable weights of `optimizer` as they stand now, and ways to update them."""

    def __init__(self, optimizer: torch.optim.Optimizer, rule: Rule | None, rounds: bool) -> None:
        self.optimizer = optimizer
        self.rounds = rounds
        self.weights: list[Tensor] = []
        self.group_numbers: list[int] = []
        for number, group in enumerate(optimizer.param_groups):
            trainable = [weight for weight in group["params"] if weight.requires_grad]
            self.weights += trainable
            self.group_numbers += [number] * len(trainable)
        is_plain = not (
            torch_private.has_hooks(optimizer) or any(map(torch.is_complex, self.weights))
        )
        rule = rule or vars(optimizer).get("update_rule")  # which goes with it to other ranks
        self.rule = rule or (RULES.get(type(optimizer)) if is_plain else None)
        self._has_halves = any(weight.dtype in HALF_TYPES for weight in self.weights)
        self.may_draw = self._has_halves or self.rule is None or not self.rule.matches_step
        self._unmoved = set(range(len(self.weights)))
        self._has_kernel = type(self.rule) in (AdamRule, SGDRule) and all(
            (w.is_cpu or w.is_cuda)
            and (w.device, w.dtype) == (self.weights[0].device, torch.float32)
            and (w.is_contiguous() or w.stride() == torch.empty_like(w, device="meta").stride())
            for w in self.weights
        )
        is_fused = all(group.get("fused") for group in optimizer.param_groups)
        self._is_fused_adam = self._has_kernel and is_fused and type(self.rule) is AdamRule

    def _move_state(self, position: int) -> None:
        """State from a file, another rank or another device goes where its weight is."""
        self._unmoved.discard(position)
        weight, group = self.weights[position], self.group(position)
        state = self.optimizer.state.get(weight, {})
        counts_on_device = group.get("fused") or group.get("capturable")
        for name, value in state.items():
            if isinstance(value, Tensor) and (value.ndim or name != "step" or counts_on_device):
                value = value.to(weight.device, copy=mapped.is_mapped(value))
                state[name] = _laid_out_like(value, weight) if group.get("fused") else value

    @property
    def needs_denormals(self) -> bool:
        """Whether they may matter: under a tiny `eps`, or to an optimizer that takes signs."""
        groups = self.optimizer.param_groups
        return self.rule is None or min([group.get("eps", 1) for group in groups]) < _LEAST_EPS

    def group(self, position: int) -> Group:
        return self.optimizer.param_groups[self.group_numbers[position]]

    def steps_done(self) -> list[int]:
        """Returns how many steps each weight has had."""
        states = [self.optimizer.state.get(weight, {}) for weight in self.weights]
        counts = [s.get("step", any(value is not None for value in s.values())) for s in states]
        return list(map(int, waits.read(counts)))

    def state(self, position: int) -> State:
        """The weight's state, with what is missing made afresh but not yet stored."""
        assert self.rule is not None
        if position in self._unmoved:
            self._move_state(position)
        weight, group = self.weights[position], self.group(position)
        stored = self.optimizer.state.get(weight, {})
        names = self.rule.state_names(group)
        if all(stored.get(name) is not None for name in names):
            return {name: stored[name] for name in names}
        fresh = self.rule.initial_state(weight.detach(), group)
        return {name: fresh[name] if stored.get(name) is None else stored[name] for name in names}

    def store(self, position: int, state: State) -> Tensor | None:
        """Puts `state` in the optimizer, and returns the step counter if there is one."""
        assert self.rule is not None
        if not (state or self.rule.counts_steps):
            return None
        weight, group = self.weights[position], self.group(position)
        stored = self.optimizer.state[weight]
        if self.rule.counts_steps and not isinstance(stored.get("step"), Tensor):
            device = weight.device if group.get("fused") or group.get("capturable") else "cpu"
            stored["step"] = torch.full((), float(stored.get("step", 0)), device=device)
        stored.update(state)
        return stored.get("step")

    def write(
        self,
        weight: Tensor,
        gradient: Tensor,
        state: State,
        scalars: Scalars,
        options: Group,
        gate: Tensor | None = None,
    ) -> None:
        """Applies the rule in place, in at least float32, unless `gate` is false."""
        assert self.rule is not None
        wide_state = {name: widen(value) for name, value in state.items()}
        new_weight, new_state = self.rule.apply(
            widen(weight), gradient, wide_state, scalars, options
        )
        changes = [(weight, new_weight), *((state[name], new) for name, new in new_state.items())]
        for target, values in changes:
            values = narrow(values, target.dtype, self.rounds)
            target.copy_(values if gate is None else torch.where(gate, values, target))

    def step(self, gradients: Gradients) -> None:
        """One eager update."""
        is_sparse = False
        for position, gradient in enumerate(gradients):
            if gradient is not None:
                is_sparse |= gradient.is_sparse
                if position in self._unmoved:
                    self._move_state(position)
        rule = self.rule
        is_direct = self._is_fused_adam and not torch_private.is_profiling()  # for `step`'s label
        if is_direct and self.step_unless(gradients, None) is not None:
            return
        if rule is None or (rule.matches_step and (is_sparse or not self._has_halves)):
            self._call_optimizer(gradients)
            return
        done = self.steps_done()
        for position, gradient in enumerate(gradients):
            if gradient is not None:
                state, group = self.state(position), self.group(position)
                scalars, options = rule.scalars(group, done[position] + 1), rule.options(group)
                whole = [self.weights[position], gradient.to_dense(), *state.values()]
                for weight, part, *rest in _pieces(whole) if rule.is_elementwise else [whole]:
                    self.write(weight, part, dict(zip(state, rest, strict=True)), scalars, options)
                if (counter := self.store(position, state)) is not None:
                    counter += 1
        torch_private.note_optimizer_step(self.optimizer)

    @property
    def is_known(self) -> bool:
        """Whether an update is sure to keep no gradient."""
        return self.rule is not None and not torch_private.is_step_watched(self.optimizer)

    def step_unless(self, gradients: Gradients, is_shut: Tensor | None) -> list[Tensor] | None:
        """Calls the optimizer's fused kernel, which the GPU skips if `is_shut` is 1.

        Returns the step counters that it has raised even so, or None if no kernel makes this step.
        """
        if not self._has_kernel or torch_private.is_step_watched(self.optimizer):
            return None
        groups, states = self.optimizer.param_groups, self.optimizer.state
        rows: dict[int, list[tuple[Any, ...]]] = {}
        for position, gradient in enumerate(gradients):
            if gradient is None:
                continue
            if position in self._unmoved:
                self._move_state(position)
            number, weight = self.group_numbers[position], self.weights[position]
            group, state, strides = groups[number], states.get(weight, {}), weight.stride()
            if type(self.rule) is AdamRule:
                held = list(map(state.get, _MOMENTS if group["amsgrad"] else _MOMENTS[:2]))
            else:
                held = [state.get(SGDRule.velocity)] if group["momentum"] else []
            for tensor in held:
                if tensor is None or tensor.stride() != strides or tensor.dtype is not weight.dtype:
                    return None
            if gradient.is_sparse:
                return None
            if gradient.stride() != strides:
                gradient = _laid_out_like(gradient, weight)
            rows.setdefault(number, []).append((state.get("step"), weight, gradient, *held))
        raised: list[Tensor] = []
        with torch.no_grad():
            for number, found in rows.items():
                raised += torch_private.fused_step(groups[number], found, is_shut)
        torch_private.note_optimizer_step(self.optimizer)
        return raised

    def _call_optimizer(self, gradients: Gradients) -> None:
        # An optimizer that we have no rule for steps on float32 copies of 16-bit weights.
        halves = [(w, w.data) for w in self.weights if w.dtype in HALF_TYPES]
        try:
            for weight, data in halves:
                weight.data = data.float()
            for weight, gradient in zip(self.weights, gradients, strict=True):
                is_ready = (
                    gradient is None or gradient.is_sparse or gradient.stride() == weight.stride()
                )
                weight.grad = gradient if is_ready else _laid_out_like(gradient, weight)  # type: ignore[arg-type]
            self.optimizer.step()
            for weight, data in halves:
                data.copy_(narrow(weight.data, data.dtype, self.rounds))
        finally:
            for weight in self.weights:
                weight.grad = None
            for weight, data in halves:
                weight.data = data
