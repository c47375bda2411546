"""What callbacks may rely on. They never import the model itself."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ipukeras.compiler_core import Report

Logs = dict[str, Any]


class TrainedModel(Protocol):
    """`ipukeras.Model`, as a callback sees it."""

    module: nn.Module
    stop_training: bool

    @property
    def optimizer(self) -> torch.optim.Optimizer: ...

    @property
    def learning_rate(self) -> float: ...

    @learning_rate.setter
    def learning_rate(self, value: float) -> None: ...


class Run(Protocol):
    """A `fit` in progress, for the built-in callbacks. It is internal."""

    epoch: int  # of the next update: it has moved on by the time of `on_epoch_end`
    batch: int  # updates made or skipped in that epoch
    rows: int  # trained on in that epoch
    seconds: float  # that those rows took, without compiling
    seconds_waiting: float  # the part of `seconds` spent waiting for data
    report: Report | None  # of the newest update
    last_batch: Any  # its (x, y, weight)
    has_failed: bool  # true in `on_train_end` after an error or an interrupt

    @property
    def step(self) -> int:
        """Updates applied since `compile`."""

    @property
    def has_schedule(self) -> bool:
        """Whether a function of the step sets the learning rate, so that no callback can."""

    def gradients(self) -> dict[str, Tensor]:
        """The gradients on `last_batch` at the present weights. Nothing is changed."""

    def options(self) -> dict[str, Any]:
        """The arguments of `compile` and `fit`, as plain data."""

    def higher_is_better(self, name: str) -> bool | None:
        """For a key of the logs, with or without "val_"; None if unknown."""

    def state_dict(self) -> dict[str, Any]:
        """The position in the data and the epoch's sums so far."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...
