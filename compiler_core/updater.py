"""Applies gradients through the user's optimizer, keeping its `state` and `param_groups` true."""

import copy
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ipukeras.compiler_core.gradients import Gradients
from ipukeras.compiler_core.plan import HALF_TYPES
from ipukeras.compiler_core.precision import narrow, widen
from ipukeras.compiler_core.rules import RULES, AdamRule, Group, Rule, Scalars, SGDRule, State
from ipukeras.compiler_core.utils import mapped, torch_private, trees, waits
from ipukeras.compiler_core.utils.attributes import NO_CONTEXT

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


def _outline(optimizer: torch.optim.Optimizer) -> list[Any]:
    """Returns all that an `Updater` reads of its optimizer only once."""
    found: list[Any] = [id(optimizer.state), torch_private.has_hooks(optimizer)]
    for group in optimizer.param_groups:
        found += [group.get("fused"), *[w.requires_grad and id(w) for w in group["params"]]]
    return found


class _KernelCall(NamedTuple):
    """The weights of one group that have gradients, as a fused kernel takes them."""

    group_number: int
    positions: list[int]
    strides: list[tuple[int, ...]]
    columns: list[list[Any]]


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
        # PopTorch's Adam has other names for its state, and no `step()` that could be called.
        kind, is_on_cpu = type(self.rule), all(weight.is_cpu for weight in self.weights)
        is_adam = issubclass(kind, AdamRule) and (kind.apply, kind.scalars) == (
            AdamRule.apply,
            AdamRule.scalars,
        )
        is_renamed = is_adam and kind is not AdamRule and is_on_cpu
        self._has_kernel = (kind in (AdamRule, SGDRule) or is_renamed) and all(
            (w.is_cpu or w.is_cuda)
            and (w.device, w.dtype) == (self.weights[0].device, torch.float32)
            and (w.is_contiguous() or w.stride() == torch.empty_like(w, device="meta").stride())
            for w in self.weights
        )
        is_fused = all(group.get("fused") for group in optimizer.param_groups)
        self._is_fused_adam = self._has_kernel and is_adam and (is_fused or is_renamed)
        self._outline = _outline(optimizer)
        self._calls: list[_KernelCall] | None = None
        self._grounds: list[Any] = []  # the objects from which those were worked out

    @property
    def is_stale(self) -> bool:
        return _outline(self.optimizer) != self._outline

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
        is_needed = self.rule is None
        for group in self.optimizer.param_groups:
            is_needed = is_needed or group.get("eps", 1) < _LEAST_EPS
        return is_needed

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
        is_direct = self._is_fused_adam and not torch_private.is_profiling()  # for `step`'s label
        if is_direct and self.step_unless(gradients, None) is not None:
            return
        rule, is_sparse = self.rule, False
        for position, gradient in enumerate(gradients):
            if gradient is not None:
                is_sparse |= gradient.is_sparse
                if position in self._unmoved:
                    self._move_state(position)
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
        grounds = self._grounds_now(gradients)
        is_same = len(grounds) == len(self._grounds) and all(
            map(operator.is_, grounds, self._grounds)
        )
        if self._calls is None or not is_same:
            self._calls, self._grounds = self._kernel_calls(gradients), self._grounds_now(gradients)
        if self._calls is None:
            return None
        for gradient in gradients:
            if gradient is not None and gradient.is_sparse:
                return None
        raised: list[Tensor] = []
        with torch.no_grad() if torch.is_grad_enabled() else NO_CONTEXT:
            for number, positions, strides, columns in self._calls:
                own: list[Any] = list(map(gradients.__getitem__, positions))
                if list(map(Tensor.stride, own)) != strides:
                    own = list(map(_laid_out_like, own, columns[1]))
                group = self.optimizer.param_groups[number]
                raised += torch_private.fused_step(group, own, columns, is_shut)
        torch_private.note_optimizer_step(self.optimizer)
        return raised

    def _grounds_now(self, gradients: Gradients) -> list[Any]:
        found: list[Any] = list(map(type, gradients))
        for group in self.optimizer.param_groups:
            found += group.get("amsgrad"), bool(group.get("momentum")), group.get("bias_correction")
        for state in self.optimizer.state.values():
            found += state.values()
        return found

    def _kernel_calls(self, gradients: Gradients) -> list[_KernelCall] | None:
        """Returns None if some weight's state is missing, or does not suit a kernel."""
        assert self.rule is not None
        rows: dict[int, dict[int, tuple[Any, ...]]] = {}
        for position in [at for at, gradient in enumerate(gradients) if gradient is not None]:
            if position in self._unmoved:
                self._move_state(position)
            weight, group = self.weights[position], self.group(position)
            state, strides = self.optimizer.state.get(weight, {}), weight.stride()
            if not group.get("bias_correction", True):
                return None
            held = list(map(state.get, self.rule.state_names(group)))
            for tensor in held:
                if tensor is None or tensor.stride() != strides or tensor.dtype is not weight.dtype:
                    return None
            row = state.get("step"), weight, *held
            rows.setdefault(self.group_numbers[position], {})[position] = row
        calls = []
        for number, found in rows.items():
            columns = list(map(list, zip(*found.values(), strict=True)))
            calls.append(
                _KernelCall(number, list(found), [w.stride() for w in columns[1]], columns)
            )
        return calls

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
