"""Stores what lies beside the module, such as a loss's weights, a teacher or a replay buffer."""

import collections
import contextlib
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ipukeras.compiler_core import checksum, trees
from ipukeras.engine.parts import Parts, loss_prefix, own_prefix
from ipukeras.owner import Owner
from ipukeras.saving import plain


def of_other_parts(parts: Parts) -> dict[str, Any]:
    """Returns an archive's entries for the parts beside the module.

    Of the loose tensors it has only weights, since a subclass may also keep rows of data.
    """
    loose = parts.loose_tensors().items()
    return {
        "loss_state_dicts": [loss.state_dict() for loss in parts.losses],
        "attribute_state_dicts": {
            n: part.state_dict() for n, part in parts.owner.modules().items()
        },
        "loose_weights": {
            name: each.detach()
            for name, each in loose
            if isinstance(each, nn.Parameter) or each.requires_grad
        },
    }


def _stored(content: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those entries under the names that `Parts` has for them."""
    states = {loss_prefix(n): state for n, state in enumerate(content["loss_state_dicts"])}
    states |= {own_prefix(n): state for n, state in content["attribute_state_dicts"].items()}
    found = {p + n: v for p, state in states.items() for n, v in plain.restored(state).items()}
    return found | content["loose_weights"]


def load_other_parts(parts: Parts, content: Mapping[str, Any]) -> None:
    """Loads each of them that both the archive and the model have."""
    present = (*filter(None, parts.modules()), *parts.loose_tensors())
    parts.load_state_dict({n: v for n, v in _stored(content).items() if n.startswith(present)})


def load_learning_parts(parts: Parts, content: Mapping[str, Any]) -> None:
    """Loads those that the optimizer trains, unless they have other shapes than the stored ones."""
    learning = parts.learning()
    stored = {name: value for name, value in _stored(content).items() if name in learning}
    if all(value.shape == learning[name].shape for name, value in stored.items()):
        parts.load_state_dict(stored)


def _values(owner: Owner) -> dict[str, Any]:
    """Those that are plain data."""
    found = {}
    for name, value in owner.attributes().items():
        with contextlib.suppress(TypeError):
            value = list(value) if isinstance(value, collections.deque) else value
            found[name] = plain.storable(value, name)
    return found


def _digest(value: Any) -> Any:
    tensors, structure = trees.flatten(value)
    return repr(structure), list(map(checksum, tensors))


class ChangedValues:
    """A backup needs only what training has changed, and so no data set that is kept there."""

    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        self._first = {name: _digest(value) for name, value in _values(owner).items()}

    def state_dict(self) -> dict[str, Any]:
        values = _values(self._owner).items()
        return {name: value for name, value in values if _digest(value) != self._first.get(name)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        model = self._owner.model
        device = next(model.module.parameters()).device
        for name, saved in state.items():
            present, value = vars(model).get(name), plain.restored(saved)
            if isinstance(present, Tensor) and isinstance(value, Tensor):
                value = value.to(present.device)
            else:
                value = trees.map_tensors(lambda tensor: tensor.to(device), value)
            if isinstance(present, nn.Parameter):
                present.data = value
            elif isinstance(present, collections.deque | dict):  # it keeps its limit or its default
                present.clear()
                (present.update if isinstance(present, dict) else present.extend)(value)
            else:
                setattr(model, name, value)
