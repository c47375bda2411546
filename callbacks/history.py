"""The record of a `fit`."""

import copy
import math
import numbers
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from ipukeras.callbacks.builtin import BuiltinCallback
from ipukeras.callbacks.protocols import Logs
from ipukeras.compiler_core import PathLike, disk, require_one_of


class History(BuiltinCallback):
    """What `fit` returns. `history` maps each key of the epoch logs to its values.

    `epoch` lists the epochs, and `val_epoch` those that the `val_` values belong to.

    Example:
        losses = model.fit(x, y, epochs=2).history["loss"]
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
        if any(name.startswith("val_") for name in logs or ()):
            self.val_epoch.append(epoch)
        for name, value in (logs or {}).items():
            self.history.setdefault(name, []).append(value)

    def plot(self, *names: str, path: PathLike | None = None) -> Any:
        """Draws the curves, and returns the matplotlib figure.

        Args:
            names: The keys that get a panel; by default every number that was logged.
            path: A picture file to write.

        Example:
            model.history.plot("loss", path="loss.png")
        """
        from matplotlib import pyplot

        figure = self._draw(pyplot.figure, names)
        if path is not None:
            with disk.written_aside(disk.as_path("path", path)) as draft:
                figure.savefig(draft)
        return figure

    def _draw(self, make_figure: Callable[..., Any], names: Sequence[str]) -> Any:
        curves = {n: v for n, v in self.history.items() if isinstance(v[0], numbers.Real)}
        for name in names:
            require_one_of("names", name, curves)
        if not curves:
            raise ValueError("The history holds no numbers yet.")
        trained = [name for name in curves if not name.startswith("val_")]
        panels: dict[str, list[str]] = {name: [] for name in names}
        for name in curves:
            owners = [n for n in trained if name.startswith("val_") and name.endswith(f"_{n}")]
            panel = name if name in names else max(owners, key=len, default=name)
            if panel in names or not names:
                panels.setdefault(panel, []).append(name)
        rows, columns = math.ceil(len(panels) / 3), min(len(panels), 3)
        figure = make_figure(figsize=(4 * columns, 3 * rows), layout="constrained")
        for number, (title, members) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(rows, columns, number, title=title, xlabel="epoch")
            for name in members:
                epochs = self.val_epoch if name.startswith("val_") else self.epoch
                count = len(curves[name])
                epochs = (epochs if len(epochs) >= count else self.epoch)[-count:]
                axes.plot([epoch + 1 for epoch in epochs], curves[name], ".-", label=name)
            axes.legend()
        return figure

    def state_dict(self) -> dict[str, Any]:
        history = {name: list(values) for name, values in self.history.items()}
        return {"history": history, "epoch": list(self.epoch), "val_epoch": list(self.val_epoch)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history, self.epoch = copy.deepcopy(state["history"]), list(state["epoch"])
        self.val_epoch = list(state.get("val_epoch", ()))
