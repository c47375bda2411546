"""Saves the model as training goes."""

import re
import string
from pathlib import Path
from typing import Any

from ipukeras.callbacks.frequency import Frequency
from ipukeras.callbacks.monitor import Monitoring
from ipukeras.callbacks.protocols import Logs
from ipukeras.compiler_core import PathLike, disk


class ModelCheckpoint(Monitoring):
    """`filepath` may hold `{epoch}` and `{batch}`, which count from 1, and keys of the logs.

    The best value lasts from one `fit` to the next, so that a worse model never replaces the file.
    """

    def __init__(
        self,
        filepath: PathLike,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_best_only: bool = False,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: int | str = "epoch",
        initial_value_threshold: float | None = None,
    ) -> None:
        super().__init__(monitor, mode)
        self.filepath = str(disk.as_path("filepath", filepath))
        self.verbose, self.save_freq = verbose, save_freq
        self.save_best_only, self.save_weights_only = save_best_only, save_weights_only
        self.best = initial_value_threshold
        self._frequency = Frequency("save_freq", save_freq)
        self._watches_batches = self._frequency.updates is not None
        self._fields = self._parse_fields()
        needed = {*self._fields, *([monitor] if save_best_only else [])} - {"epoch", "batch"}
        self._only_reads_logs = needed <= {"loss"}
        if self._watches_batches and (late := [k for k in needed if k.startswith("val_")]):
            raise ValueError(
                f"save_freq={save_freq!r} saves in mid-epoch, where there is no {late[0]!r}. "
                "Use save_freq='epoch', or a training value such as 'loss'."
            )
        if not save_weights_only:
            disk.require_archive_name(Path(self.filepath))

    def _parse_fields(self) -> list[str]:
        try:
            parts = list(string.Formatter().parse(self.filepath))
        except ValueError as error:
            raise ValueError(f"filepath={self.filepath!r} is no format string: {error}.") from None
        fields = [field for _, field, _, _ in parts if field is not None]
        if any(re.fullmatch(r"\d*", field) for field in fields):
            raise ValueError(
                f"filepath={self.filepath!r} needs a name in each {{}}, such as epoch."
            )
        return fields

    def on_train_begin(self, logs: Logs | None = None) -> None:
        if self.save_best_only:
            self._check_monitor()
        known = self._fit_loop.foreseen_logs()
        if known is not None and not self._fit_loop.validates():
            for field in self._fields:
                if field.startswith("val_"):
                    raise self._unknown_field(field, known)
        if self._fields:
            start = next(iter(string.Formatter().parse(self.filepath)))[0]
            disk.require_writable_folder(Path(f"{start}name").parent)
        else:
            disk.require_writable(Path(self.filepath.format()))

    def _unknown_field(self, field: str, known: Any) -> ValueError:
        return ValueError(
            f"filepath={self.filepath!r} names {field!r}, which is not in the logs. It can name "
            f"{', '.join(map(repr, ['epoch', 'batch', *known]))}."
        )

    def _updates_until_needed(self) -> int | None:
        return self._frequency.updates_until_due(self._fit_loop.steps_done)

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self._batches_in_epoch = batch + 1
        if self._frequency.is_due(self._fit_loop.steps_done):
            self._fit_loop.synchronise()
            with self._fit_loop.showing_weights():
                self._save(self._fit_loop.epoch, logs or {})

    def _on_epoch_trained(self) -> None:
        self._batches_in_epoch = self._fit_loop.batch

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if self._frequency.updates is None:
            self._save(epoch, logs or {})

    def _save(self, epoch: int, logs: Logs) -> None:
        values = {**logs, "epoch": epoch + 1, "batch": self._batches_in_epoch}
        for field in self._fields:
            if field not in values:
                if "loss" not in logs or self._awaits_validation(field, epoch):
                    return
                raise self._unknown_field(field, logs)
        path, best, reason = self.filepath.format_map(values), self.best, ""
        if self.save_best_only:
            if (best := self._current(epoch, logs)) is None:
                return
            if not self._beats(best, self.best):
                self._say(f"Epoch {epoch + 1}: {self.monitor} did not improve from {self.best}")
                return
            reason = f"{self.monitor} improved to {best:.5g}, "
        self._say(f"Epoch {epoch + 1}: {reason}saving to {path}")
        (self.model.save_weights if self.save_weights_only else self.model.save)(path)
        self.best = best

    def _say(self, message: str) -> None:
        if self.verbose:
            print(message)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best = state["best"]
