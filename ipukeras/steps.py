"""The methods of `Model` that a subclass may override, and those that it calls from them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ipukeras.compiler_core import Opaque, can_be_sent
from ipukeras.data import Batch
from ipukeras.data.batches import unpack
from ipukeras.engine import own_steps
from ipukeras.engine.launch import on_the_grid
from ipukeras.engine.objectives import Prediction, Scoring
from ipukeras.engine.owner import built_in
from ipukeras.engine.state import ModelState


class Steps(Opaque):
    """`data` is a batch on the model's device: `x`, `(x, y)` or `(x, y, sample_weight)`."""

    module: nn.Module
    _state: ModelState
    _scorings: tuple[Scoring, Scoring] | None = None  # of evaluation and training

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @built_in
    def train_step(self, data: Any) -> dict[str, Any]:
        """One update. What an override returns is averaged over the epoch's rows, and logged."""
        return own_steps.built_in_train_step(self._state.compiled("train_step"), data)

    @built_in
    def test_step(self, data: Any) -> dict[str, Any]:
        """Scores one batch. What an override returns is logged likewise."""
        return own_steps.built_in_test_step(self._state.compiled("test_step"), data)

    @built_in
    def predict_step(self, data: Any) -> Any:
        """One batch's predictions."""
        return Prediction(self.module).call(unpack(data).x)

    @built_in
    def compute_loss(
        self, x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Any = None
    ) -> Tensor:
        """The loss that `compile` was given. An override replaces it in the built-in steps."""
        if self._scorings is None:
            raise RuntimeError("Call model.compile(optimizer, loss) before compute_loss.")
        scoring = self._scorings[1] if self.module.training else self._scorings[0]
        return scoring.given_loss(y_pred, Batch(x, y, sample_weight))

    def compute_metrics(
        self, x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Any = None
    ) -> dict[str, Any]:
        """Shows a batch to the metrics that `compile` was given, which are then logged."""
        setup = self._state.compiled("compute_metrics")
        return own_steps.compute_metrics(setup, Batch(x, y, sample_weight), y_pred)

    @on_the_grid
    def minimize(self, function: Callable[[Any], Any], data: Any, optimizer: Any = None) -> Tensor:
        """One update of that optimizer's parameters, with every option that `compile` set.

        `function` is called on parts of `data`, and returns their loss. The result is the whole
        batch's loss, detached.
        """
        return own_steps.minimize(self._state.compiled("minimize"), function, data, optimizer)

    def _for_replicas(self) -> tuple[type, dict[str, Any]]:
        if not self._state.owner.overridden:
            return super()._for_replicas()
        # A step may also hold what no loss needs, such as an open file or a simulator.
        own = self._state.owner.attributes().items()
        sent = {n: v for n, v in own if isinstance(v, nn.Module | Tensor) or can_be_sent(v)}
        return type(self), {"module": self.module, "_scorings": self._scorings, **sent}
