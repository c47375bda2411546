"""The methods of `Model` that a subclass may override, and those that it calls from them."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from ipukeras.compiler_core import Opaque, sendable
from ipukeras.data import Batch
from ipukeras.data.batches import unpack
from ipukeras.engine import custom_step, turns
from ipukeras.engine.launch import on_the_mesh
from ipukeras.engine.state import ModelState
from ipukeras.owner import built_in
from ipukeras.scoring.objectives import Prediction, Scoring


class Steps(Opaque):
    """`data` is a batch on the model's device: `x`, `(x, y)` or `(x, y, sample_weight)`."""

    module: nn.Module
    _state: ModelState
    _holds_users_state = True
    _scorings: tuple[Scoring, Scoring] | None = None  # of evaluation and training

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the module. A lone dict or tuple is a batch's inputs, and is passed as by `fit`."""
        x = args[0] if len(args) == 1 else None
        if not (isinstance(x, Mapping) or (type(x) is tuple and not kwargs)):
            return self.module(*args, **kwargs)
        objective = self._scorings[0] if self._scorings else Prediction(self.module)
        if objective.takes_whole(x):
            return self.module(x, **kwargs)
        return objective.call({**x, **kwargs} if isinstance(x, Mapping) else x)

    @built_in
    def train_step(self, data: Any) -> dict[str, Any]:
        """Makes one update. An override's dict is averaged over the epoch, and logged.

        Args:
            data: The batch on the model's device: `x`, `(x, y)` or `(x, y, sample_weight)`.

        Example:
            class Own(ik.Model):
                def train_step(self, data):
                    x, y = data
                    return super().train_step((x + 0.1 * torch.randn_like(x), y))
        """
        return custom_step.built_in_train_step(self._state.compiled("train_step"), data)

    @built_in
    def test_step(self, data: Any) -> dict[str, Any]:
        """Scores one batch. An override's dict is averaged over the rows, and logged.

        Args:
            data: The batch on the model's device: `x`, `(x, y)` or `(x, y, sample_weight)`.

        Example:
            class Own(ik.Model):
                def test_step(self, data):
                    return {"largest_logit": self(data[0]).max()}
        """
        return custom_step.built_in_test_step(self._state.compiled("test_step"), data)

    @built_in
    def predict_step(self, data: Any) -> Any:
        """Gives one batch's predictions.

        Args:
            data: The batch's inputs, on the model's device.

        Example:
            class Own(ik.Model):
                def predict_step(self, data):
                    return super().predict_step(data).softmax(1)
        """
        return Prediction(self.module).call(unpack(data).x)

    @built_in
    def compute_loss(
        self, x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Any = None
    ) -> Tensor:
        """Gives the loss that `compile` set. An override replaces it in the built-in steps.

        Args:
            x: The batch's inputs.
            y: Its targets.
            y_pred: The module's whole output.
            sample_weight: Its rows' weights, if it has any.

        Example:
            class Own(ik.Model):
                def compute_loss(self, x, y, y_pred, sample_weight=None):
                    return super().compute_loss(x, y, y_pred) + 0.01 * y_pred.square().mean()
        """
        if self._scorings is None:
            raise RuntimeError("Call model.compile(optimizer, loss) before compute_loss.")
        scoring = self._scorings[1] if self.module.training else self._scorings[0]
        return scoring.given_loss(y_pred, Batch(x, y, sample_weight))

    def compute_metrics(
        self, x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Any = None
    ) -> dict[str, Any]:
        """Shows a batch to the metrics that `compile` set, which are then logged.

        Args:
            x: The batch's inputs.
            y: Its targets.
            y_pred: The module's whole output.
            sample_weight: Its rows' weights, if it has any.

        Example:
            class Own(ik.Model):
                def test_step(self, data):
                    self.compute_metrics(*data, self(data[0]))
                    return {}
        """
        setup = self._state.compiled("compute_metrics")
        return custom_step.compute_metrics(setup, Batch(x, y, sample_weight), y_pred)

    @turns.changes
    @on_the_mesh
    def minimize(self, function: Callable[[Any], Any], data: Any, optimizer: Any = None) -> Tensor:
        """Makes one update inside `train_step`, with every option that `compile` set.

        Args:
            function: Returns the loss of the rows that it is given, which may be a part of `data`.
            data: Every tensor that has rows.
            optimizer: A key of the dict of optimizers, if there is one.

        Returns:
            The whole batch's loss, detached.

        Example:
            class Own(ik.Model):
                def train_step(self, data):
                    return {"size": self.minimize(lambda x: self(x).square().mean(), data[0])}
        """
        return custom_step.minimize(self._state.compiled("minimize"), function, data, optimizer)

    def _for_replicas(self) -> tuple[type, dict[str, Any]]:
        if not self._state.owner.overridden:
            return super()._for_replicas()
        # A step may also hold what no loss needs, such as an open file or a simulator.
        own = self._state.owner.attributes().items()
        sent = {n: v for n, v in own if isinstance(v, nn.Module | Tensor) or sendable(v)}
        sent.setdefault("processor", self._state.processor)
        return type(self), {"module": self.module, "_scorings": self._scorings, **sent}
