"""What a subclass of `Model` keeps beside its module, such as a teacher or a replay buffer."""

import collections
import contextlib
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ipukeras.compiler_core import checksum, trees
from ipukeras.engine.owner import Owner
from ipukeras.saving import plain


def state_dicts(owner: Owner) -> dict[str, Any]:
    return {name: module.state_dict() for name, module in owner.modules().items()}


def load_state_dicts(owner: Owner, saved: Mapping[str, Any]) -> None:
    for name, module in owner.modules().items():
        if name in saved:
            module.load_state_dict(plain.restored(saved[name]))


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
