"""The record of a `fit`."""

import copy
from typing import Any

from ipukeras.callbacks.builtin import BuiltinCallback
from ipukeras.callbacks.protocols import Logs


class History(BuiltinCallback):
    """`history` maps each key of the epoch logs to its values; `epoch` lists the epochs."""

    _order = 1  # after the user's callbacks, so that the keys they add are recorded

    def __init__(self) -> None:
        self.history: dict[str, list[Any]] = {}
        self.epoch: list[int] = []

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self.epoch.append(epoch)
        for name, value in (logs or {}).items():
            self.history.setdefault(name, []).append(value)

    def state_dict(self) -> dict[str, Any]:
        return copy.deepcopy({"history": self.history, "epoch": self.epoch})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history, self.epoch = copy.deepcopy(state["history"]), list(state["epoch"])
