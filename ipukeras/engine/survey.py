"""What the calls of a model have found out about its layers, kept for as long as they stay so."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import nn

from ipukeras import integrations
from ipukeras.compiler_core import Structure, chains
from ipukeras.data import Normaliser
from ipukeras.engine.parts import is_stateless

_SWITCHES = "train", "eval", "__setattr__"


def _has_plain_mode(layer: nn.Module) -> bool:
    is_inherited = all(getattr(type(layer), n) is getattr(nn.Module, n) for n in _SWITCHES)
    return is_inherited and vars(layer).keys().isdisjoint(_SWITCHES)


class Survey:
    """A call that asks `TrainingSetup.survey` may rely on it until any of the user's code runs."""

    def __init__(self, parts: Sequence[nn.Module]) -> None:
        """The first of `parts` is the module."""
        self._parts, self._module, self._structure = parts, parts[0], Structure(parts)
        self.flags = {layer: layer.training for layer in self._module.modules()}
        layers = [layer for part in parts if not is_stateless(part) for layer in part.modules()]
        self._flags_of_all = [(vars(layer), layer.training) for layer in layers]
        # A library's model has a configuration too, which may change unseen.
        self.is_pretrained = bool(integrations.pretrained_parts(self._module))
        # Whether a change of mode is nothing but a change of flags.
        self.has_plain_modes = not self.is_pretrained and all(map(_has_plain_mode, layers))
        self.has_adopted_layers = False  # the optimizer has been given any new ones
        self.normaliser: Normaliser | None = None
        self.prepared: set[Any] = set()  # the objectives that are ready to run
        self.watched: Any = None  # the kind of batch whose outputs an evaluation has looked at

    def holds(self, parts: Sequence[nn.Module]) -> bool:
        return parts == self._parts and self._structure.holds()

    @functools.cached_property
    def is_chain(self) -> bool:
        return chains.is_chain(self._module)

    def clear_flags(self) -> None:
        for attributes, _ in self._flags_of_all:
            attributes["training"] = False

    def restore_flags(self) -> None:
        for attributes, flag in self._flags_of_all:
            attributes["training"] = flag
