"""Sets a module's switches for a step: train mode, freezing and caches. All are put back."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from ipukeras import integrations
from ipukeras.compiler_core import NO_CONTEXT, matching, quantised, submodules
from ipukeras.engine.parts import Parts, is_stateless
from ipukeras.engine.survey import Survey


class Caches:
    """Turns off the caches of keys and values that decoders fill, while a step runs.

    A recomputed block would add to one twice. A wrapper need not pass `use_cache` on, so it is
    turned off in the configurations.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._are_read = False  # by the module itself, which then keeps them
        self.turned_off: list[Any] = []

    def _set(self, use_cache: bool) -> None:
        for switch in self.turned_off:
            switch.use_cache = use_cache

    def keep_on(self) -> None:
        self._are_read = True
        self._set(True)

    @contextlib.contextmanager
    def off(self) -> Iterator[None]:
        outer, parts = self.turned_off, integrations.pretrained_parts(self._module).values()
        found = [switch for part in parts if (switch := part.cache_switch) is not None]
        self.turned_off = outer + found
        self._set(self._are_read)
        try:
            yield
        finally:
            self.turned_off = found
            self._set(True)
            self.turned_off = outer

    @contextlib.contextmanager
    def on(self) -> Iterator[None]:
        """Within `off`, serves code that may generate text or save the configuration."""
        self._set(True)
        try:
            yield
        finally:
            self._set(self._are_read)


class TrainMode:
    def __init__(self, parts: Parts) -> None:
        self.parts, self.module = parts, parts.module
        self.caches = Caches(self.module)
        self.frozen_norms: set[str] = set()  # layers whose running statistics stay as they are
        self.was_trainable: dict[str, bool] = {}  # of each weight that `freeze` has met
        # The pretrained parts with trainable weights that were handed over in eval mode, by name.
        self.sleepers: tuple[str, ...] = ()
        self._learns: dict[nn.Module, bool] = {}  # of each such part that a trial has seen
        # A step of one's own may call a teacher where no trial looks, so there we wait for proof.
        self.wakes_on_proof = False
        self._as_trained: submodules.Flags = {}  # as the module's own `train()` has left them
        self._training_flags: submodules.Flags | None = None  # while training

    @contextlib.contextmanager
    def training(self, survey: Survey | None = None) -> Iterator[None]:
        """Calls `train()`, but leaves in eval mode what the user has put in it on purpose.

        That is any part of a module that is itself in train mode. Loading leaves a pretrained part
        in eval mode too, so that one trains unless it gets no gradient.
        """
        is_plain = survey is not None and survey.has_plain_modes
        before = survey.flags if survey else submodules.flags_of(self.module)
        outer = self._training_flags, self._as_trained, self.sleepers
        try:
            if is_plain:
                self._as_trained = dict.fromkeys(before, True)
            else:
                self.module.train()
                self._as_trained = submodules.flags_of(self.module)
            kept = before if before[self.module] else {}
            flags = {m: flag and kept.get(m, True) for m, flag in self._as_trained.items()}
            self._training_flags = flags
            if not is_plain:
                self._wake_loaded_parts(flags)
            submodules.set_flags(flags)
            self.reassert()
            with NO_CONTEXT if is_plain else self.caches.off():
                yield
        finally:
            self._training_flags, self._as_trained, self.sleepers = outer
            submodules.set_flags(before)

    def _wake_loaded_parts(self, flags: submodules.Flags) -> None:
        parts = {
            name: adapter.module
            for name, adapter in integrations.pretrained_parts(self.module).items()
            if adapter.was_loaded and self._as_trained[adapter.module] and not flags[adapter.module]
            if any(weight.requires_grad for weight in adapter.module.parameters())
        }
        is_whole = integrations.inner_adapter(self.module).is_pretrained  # so it is no teacher
        self.sleepers = () if is_whole else tuple(parts)
        for part in parts.values():
            if is_whole or self._learns.get(part, not self.wakes_on_proof):
                flags.update({layer: self._as_trained[layer] for layer in part.modules()})

    def sort_sleepers(self, learners: Sequence[str], teachers: Sequence[str]) -> None:
        """Wakes the parts that have been seen to get a gradient, and lets the others sleep."""
        for name in (*teachers, *learners):
            part = self.module.get_submodule(name)
            was_awake = self._learns.get(part, not self.wakes_on_proof)
            # Under a step of one's own, one function's teacher may be another's learner.
            is_awake = self._learns[part] = name in learners or (self.wakes_on_proof and was_awake)
            if is_awake != was_awake and self._training_flags is not None:
                flags = {layer: is_awake and self._as_trained[layer] for layer in part.modules()}
                self._training_flags.update(flags)
                submodules.set_flags(flags)
                self.reassert()

    def reassert(self) -> None:
        """Undoes a callback's blanket `eval()` or `train()`."""
        if self._training_flags is None:
            return
        if not self.module.training:
            submodules.set_flags(self._training_flags)
        for name in self.frozen_norms:
            with contextlib.suppress(AttributeError):  # the layer has since been removed
                self.module.get_submodule(name).training = False

    @contextlib.contextmanager
    def evaluating(self, survey: Survey | None = None) -> Iterator[None]:
        if survey and survey.has_plain_modes:
            try:
                survey.clear_flags()
                yield
            finally:
                survey.restore_flags()
            return
        parts = [part for part in self.parts.modules().values() if not is_stateless(part)]
        with submodules.in_eval_mode(*parts), self.caches.off():
            yield

    def set_frozen(self, globs: Sequence[str], frozen: bool) -> None:
        """Globs match modules or parameters. With none, the whole module is meant."""
        layers = dict(self.module.named_modules(remove_duplicate=False))
        parameters = dict(self.module.named_parameters(remove_duplicate=False))
        verb = "freeze" if frozen else "unfreeze"
        for glob in globs:
            if not isinstance(glob, str):
                raise TypeError(f"{verb} takes names or globs as strings, but got {glob!r}.")
        names = [n for glob in globs for n in matching(verb, glob, [*layers, *parameters])]
        parts = [layers[name] for name in names if name in layers] if globs else [self.module]
        weights = {weight for part in parts for weight in part.parameters()}
        weights |= {parameters[name] for name in names if name in parameters}
        self._set_weights({n: w for n, w in self.module.named_parameters() if w in weights}, frozen)
        covered = {submodule for part in parts for submodule in part.modules()}
        for name, layer in layers.items():
            own = set(layer.parameters(recurse=False))
            is_meant = layer in covered or (bool(own) and own <= weights)
            if is_meant and getattr(layer, "track_running_stats", False):
                self._set_norm(name, layer, frozen)
        self.reassert()

    def _set_weights(self, weights: dict[str, nn.Parameter], frozen: bool) -> None:
        """`unfreeze` undoes `freeze`, and only where there is none to undo does it thaw all."""
        undoes = not self.was_trainable.keys().isdisjoint(weights)
        for name, weight in weights.items():
            if not quantised.holds_floats(weight):
                continue
            if frozen:
                self.was_trainable.setdefault(name, weight.requires_grad)
            thaws = not frozen and self.was_trainable.pop(name, weight.requires_grad or not undoes)
            weight.requires_grad_(thaws)

    def _set_norm(self, name: str, layer: nn.Module, frozen: bool) -> None:
        if frozen:
            self.frozen_norms.add(name)
        elif name in self.frozen_norms:
            self.frozen_norms.remove(name)
            if self._training_flags is not None:
                layer.training = self._training_flags.get(layer, True)
