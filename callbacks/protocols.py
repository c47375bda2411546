"""What callbacks may rely on. They never import the model itself."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ipukeras.compiler_core import PathLike

Logs = dict[str, Any]


class TrainedModel(Protocol):
    """`ipukeras.Model`, as a callback sees it."""

    module: nn.Module
    stop_training: bool

    @property
    def optimizer(self) -> torch.optim.Optimizer: ...

    @property
    def learning_rate(self) -> float | None: ...

    @learning_rate.setter
    def learning_rate(self, value: float | None) -> None: ...

    def save(
        self,
        filepath: PathLike,
        overwrite: bool = True,
        *,
        include_optimizer: bool = True,
        trainable_only: bool = False,
    ) -> None: ...

    def save_weights(
        self, filepath: PathLike, overwrite: bool = True, *, trainable_only: bool = False
    ) -> None: ...

    def save_pretrained(self, folder: PathLike) -> None: ...


class Parts(Protocol):
    """The module, with all else that a run trains. A callback that keeps weights asks here."""

    def layers(self) -> dict[str, nn.Module]: ...

    def learning(self) -> dict[str, Tensor]:
        """The tensors of the module, and of the other parts that the optimizer trains."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Loads any share of what `state_dict` once returned."""


class Rate(Protocol):
    """The learning rates of a run. No callback reads or writes the optimizer's groups itself."""

    rates: list[float | None]  # of each group; None if the optimizer chooses it

    @property
    def overwrites(self) -> bool:
        """Whether the next updates would undo a change to the rate."""

    def adopt(self, given: Any, argument: str) -> Any:
        """Returns the `integrations.Scheduler` for `given`, or None if that is no scheduler."""


class Run(Protocol):
    """A `fit` in progress, for the built-in callbacks. It is internal."""

    epochs: range
    epoch: int  # of the next update: it has moved on by the time of `on_epoch_end`
    batch: int  # updates made or skipped in that epoch
    rows: int  # trained on in that epoch
    seconds: float  # that those rows took, without compiling
    seconds_waiting: float  # the part of `seconds` spent waiting for data
    has_failed: bool  # true in `on_train_end` after an error or an interrupt
    recent_losses: list[Logs]  # of each step since the batch hooks were last called
    resources: ExitStack  # closed when `fit` ends, however it does

    @property
    def parts(self) -> Parts: ...

    @property
    def step(self) -> int:
        """Updates made or skipped since `compile`."""

    @property
    def steps_done(self) -> int:
        """Those of this `fit`, before a resume as well."""

    @property
    def gradient_norm(self) -> float | None:
        """Of the newest update, unscaled and before clipping."""

    @property
    def runs_users_code(self) -> bool:
        """Whether the user's code runs between updates, where it may change anything."""

    @property
    def hands_over_batches(self) -> bool:
        """Whether batch hooks may change the model, so that `_on_hand_back` follows them."""

    @property
    def rate(self) -> Rate: ...

    @property
    def is_resuming_epoch(self) -> bool:
        """True in an `on_epoch_begin` that repeats the one before a backup."""

    @property
    def is_interrupted(self) -> bool:
        """Whether a signal is being held back."""

    @property
    def holds_signals(self) -> bool:
        """False if a signal may have cut a hook short."""

    def validates(self, epoch: int | None = None) -> bool:
        """Whether there is validation after this epoch, or at all."""

    def foreseen_logs(self) -> list[str] | None:
        """The keys of the training logs, roughly. None if the user's callbacks may add some."""

    def higher_is_better(self, name: str) -> bool | None:
        """For a key of the logs, with or without "val_"; None if unknown."""

    def weights_at_rest(self) -> set[str]:
        """The frozen weights that have not changed since this was first asked."""

    def options(self) -> dict[str, Any]:
        """The arguments of `compile` and `fit`, as plain data."""

    def synchronise(self) -> None:
        """Call before reading weights in a batch hook."""

    def refresh(self) -> None:
        """Call after changing them."""

    def aside(self) -> AbstractContextManager[None]:
        """Lets other threads score, predict and save within the block."""

    def showing_weights(self) -> AbstractContextManager[None]:
        """Holds in the module the weights that a checkpoint should have."""

    def gradients(self) -> dict[str, Tensor]:
        """The gradients on the newest batch at the present weights. Nothing is changed."""

    def call_copy(self, watch: Callable[[nn.Module], AbstractContextManager[Any]]) -> None:
        """Runs a copy of the module on a few rows of the newest batch, within `watch(copy)`."""

    def backups(self) -> Backups: ...


class Checkpoints(Protocol):
    """Knows a `Run`'s own checkpoints. With `adopts`, those without a stamp count among them."""

    def note_found(self, folder: Path, files: Iterable[Path]) -> None:
        """Names the files under `folder` that are there as the run begins."""

    def state_dict(self) -> dict[str, Any]:
        """The run's name, and what it has seen of the run's rows."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Goes on from a backup, so that the files which it finds may be its own."""

    def score_in(self, path: Path, monitor: str) -> float | None:
        """None unless the file holds one of a like module, on the same rows."""

    def goes_on_from(self, stamp: Any) -> bool:
        """Whether this run competes with a callback's newest checkpoint, and those before it."""

    def writing(
        self, path: Path, monitor: str | None, value: float | None, adopts: bool
    ) -> AbstractContextManager[Any]:
        """Sets another run's file aside. What is saved within gets the stamp that it yields."""

    def remove(self, path: Path, monitor: str, adopts: bool) -> None:
        """Deletes a checkpoint, if it is still this run's. Of a folder, only our files."""

    def require_pretrained(self, folder: Path) -> None:
        """Raises unless `save_pretrained` could write there."""


class Backups(Protocol):
    """Writes and restores the whole state of a `Run`."""

    finished: list[Any]  # what the callback keeps of this model's earlier fits
    base_file: str | None  # the name of the file with the newest backup's frozen weights

    @property
    def calls(self) -> int:
        """Counts the calls of the model's methods that read its weights."""

    def begin(self) -> None:
        """Notes what tells this `fit` from another. Call it before training starts."""

    def checkpoints(self) -> Checkpoints:
        """Call it before training starts."""

    def note_base(self) -> None:
        """Reads the frozen weights, to know later which are unchanged."""

    def bases_in(self, folder: Path) -> list[Path]:
        """The files of frozen weights that backups there have written."""

    def outline(self) -> bytes:
        """What tells this `fit` from another, and its logs as of the newest backup."""

    def write_outlines(self, path: Path, outlines: list[bytes], repeated: int) -> None:
        """The first `repeated` of those fits cannot be skipped."""

    def pass_over(self, path: Path) -> bool:
        """Ends this `fit` with the logs of its outline in that file, if it can be skipped."""

    def check(self) -> None:
        """Raises if some of that state cannot be stored."""

    def write(self, path: Path, keep_earlier_as: Path | None) -> None: ...

    def restore(self, path: Path) -> None:
        """Changes nothing if the file is damaged or belongs to another `fit`."""
