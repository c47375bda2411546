"""Train and eval flags, and freezing. Every flag comes back as the user left it."""

import contextlib
from collections.abc import Iterator, Sequence

from torch import nn

from ipukeras.compiler_core import matching
from ipukeras.engine.language_models import Caches, loaded_backbones


class TrainMode:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.caches = Caches(module)
        self.frozen_norms: set[str] = set()  # layers whose running statistics stay as they are
        self.was_trainable: dict[str, bool] = {}  # of each weight that `freeze` has met
        self.woken: list[nn.Module] = []  # pretrained parts that were handed over in eval mode
        self._teachers: set[nn.Module] = set()
        self._learners: set[nn.Module] = set()
        # A step of one's own may call a teacher where no survey looks, so there we wait for proof.
        self.wakes_on_proof = False
        self._training_flags: dict[nn.Module, bool] | None = None  # while training

    def _flags(self) -> dict[nn.Module, bool]:
        return {submodule: submodule.training for submodule in self.module.modules()}

    def _restore(self, flags: dict[nn.Module, bool]) -> None:
        if self.module.training != flags[self.module]:
            self.module.train(flags[self.module])  # an override of `train` may do more
        for submodule, flag in flags.items():
            if submodule.training != flag:
                submodule.training = flag

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Trains a module in eval mode, but leaves alone the parts that the user has put in it."""
        before, outer = self._flags(), self._training_flags
        try:
            if not self.module.training:
                self.module.train()
            self.woken = [m for m in loaded_backbones(self.module) if m not in self._teachers]
            for backbone in self.woken:
                if backbone in self._learners or not self.wakes_on_proof:
                    backbone.train()
            self._training_flags = self._flags()
            self.reassert()
            with self.caches.off():
                yield
        finally:
            self._training_flags = outer
            self._restore(before)

    def leave_asleep(self, teachers: Sequence[nn.Module]) -> None:
        """A part that runs without gradients is in eval mode on purpose."""
        self._teachers.update(layer for teacher in teachers for layer in teacher.modules())
        for layer in self._teachers.intersection(m for each in self.woken for m in each.modules()):
            layer.training = False
            if self._training_flags is not None:
                self._training_flags[layer] = False

    def wake(self, learners: Sequence[nn.Module]) -> None:
        """These parts have been seen to run with gradients."""
        if self.wakes_on_proof and self._training_flags is not None:
            self._learners.update(learners)
            for backbone in self._learners.intersection(self.woken):
                self._training_flags.update(dict.fromkeys(backbone.train().modules(), True))
            self.reassert()

    def reassert(self) -> None:
        """Undoes a callback's blanket `eval()` or `train()`."""
        if self._training_flags is None:
            return
        if not self.module.training:
            self._restore(self._training_flags)
        for name in self.frozen_norms:
            with contextlib.suppress(AttributeError):  # the layer has since been removed
                self.module.get_submodule(name).training = False

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        before = self._flags()
        try:
            self.module.eval()
            with self.caches.off():
                yield
        finally:
            self._restore(before)

    def set_frozen(self, globs: Sequence[str], frozen: bool) -> None:
        """Globs match modules or parameters. With none, the whole module is meant."""
        submodules = dict(self.module.named_modules(remove_duplicate=False))
        parameters = dict(self.module.named_parameters(remove_duplicate=False))
        verb = "freeze" if frozen else "unfreeze"
        for glob in globs:
            if not isinstance(glob, str):
                raise TypeError(f"{verb} takes names or globs as strings, but got {glob!r}.")
        names = [n for glob in globs for n in matching(verb, glob, [*submodules, *parameters])]
        parts = (
            [submodules[name] for name in names if name in submodules] if globs else [self.module]
        )
        weights = {weight for part in parts for weight in part.parameters()}
        weights |= {parameters[name] for name in names if name in parameters}
        self._set_weights({n: w for n, w in self.module.named_parameters() if w in weights}, frozen)
        covered = {submodule for part in parts for submodule in part.modules()}
        for name, layer in submodules.items():
            own = set(layer.parameters(recurse=False))
            is_meant = layer in covered or (bool(own) and own <= weights)
            if is_meant and getattr(layer, "track_running_stats", False):
                self._set_norm(name, layer, frozen)
        self.reassert()

    def _set_weights(self, weights: dict[str, nn.Parameter], frozen: bool) -> None:
        """`unfreeze` undoes `freeze`, and only where there is none to undo does it thaw all."""
        undoes = not self.was_trainable.keys().isdisjoint(weights)
        for name, weight in weights.items():
            if not (weight.is_floating_point() or weight.is_complex()):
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
