"""The record of a `fit`."""

import copy
import weakref
from typing import Any

from ipukeras.callbacks.builtin import BuiltinCallback
from ipukeras.callbacks.protocols import Logs


class History(BuiltinCallback):
    """`history` maps each key of the epoch logs to its values.

    `epoch` lists the epochs, and `val_epoch` those that the `val_` values belong to.
    """

    _order = 1  # after the user's callbacks, so that the keys they add are recorded

    def __init__(self) -> None:
        self.history: dict[str, list[Any]] = {}
        self.epoch: list[int] = []
        self.val_epoch: list[int] = []

    @property
    def model(self) -> Any:
        return self._model()

    @model.setter
    def model(self, model: Any) -> None:
        self._model = weakref.ref(model)  # it holds its history, and should not hold itself

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self.epoch.append(epoch)
        self.val_epoch += [epoch] if any(name.startswith("val_") for name in logs or ()) else []
        for name, value in (logs or {}).items():
            self.history.setdefault(name, []).append(value)

    def state_dict(self) -> dict[str, Any]:
        history = {name: list(values) for name, values in self.history.items()}
        return {"history": history, "epoch": list(self.epoch), "val_epoch": list(self.val_epoch)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history, self.epoch = copy.deepcopy(state["history"]), list(state["epoch"])
        self.val_epoch = list(state.get("val_epoch", ()))
