"""Averages weights as the CNN trainer does, in a run that keeps no checkpoints to average."""

from typing import Any

from torch import Tensor

from ipukeras.callbacks import WeightAveraging


class EpochAveraging(WeightAveraging):
    """Gives what `checkpoints.average` would, from the last `count` of `epochs` epochs."""

    def __init__(self, decay: float | None, count: int | None, epochs: int) -> None:
        super().__init__(decay, "epoch", max(epochs - (count or epochs), 0))

    def _tensors(self) -> dict[str, Tensor]:
        return dict(self.model.module.named_parameters())

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"first_epoch": self.start_from_epoch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["first_epoch"] == self.start_from_epoch:
            super().load_state_dict(state)
        elif self.start_from_epoch < state["first_epoch"] + state["samples"]:
            raise ValueError(
                f"--weight-avg-N now averages from epoch {self.start_from_epoch + 1}, which has "
                f"passed, but the backup's average is from epoch {state['first_epoch'] + 1}. Give "
                "the earlier --epochs, or at least N more than have been trained."
            )
