"""Saves the model as training goes."""

import glob
import os
import re
import string
from pathlib import Path
from typing import Any

from ipukeras.callbacks.monitor import Monitoring, is_unscored
from ipukeras.callbacks.periodic import Periodic
from ipukeras.callbacks.protocols import Logs
from ipukeras.compiler_core import PathLike, disk, require_count, say


class _Names(string.Formatter):
    """A field is a whole key, with any dots in it, and text stays within one part of the path."""

    def get_field(self, field_name: str, args: Any, kwargs: Any) -> tuple[Any, str]:
        value = kwargs[field_name]
        if isinstance(value, str | os.PathLike):
            value = re.sub(r"[/\\\0-\x1f]|^\.\.?$", "_", os.fspath(value))
        return value, field_name


class ModelCheckpoint(Monitoring, Periodic):
    """Saves the model or its weights during training.

    A file that another run wrote, or the user, is kept as `best.earlier-1.pt`. With
    `save_best_only`, the score is stored in the file. A later run of a like module on the same rows
    replaces it by a better model, and never by a worse one.

    Args:
        filepath: The file. It may name `epoch` and `batch`, which count from 1, and keys of the
            logs, as in "{epoch:02d}-{val_loss:.3f}.pt". A name that needs a validation score is
            written only after validated epochs. A slash in a logged text becomes `_`.
        monitor: A key of the epoch logs.
        verbose: 1 prints what it does.
        save_best_only: Save only when `monitor` improves.
        save_weights_only: Call `save_weights` in place of `save`.
        mode: "min" or "max". "auto" takes the direction from the loss or metric.
        save_freq: "epoch", or a count of updates.
        initial_value_threshold: A value that the first saved model must beat.
        trainable_only: Leave out the frozen weights that this model has never trained or changed.
            The file holds their checksums, and refuses another base.
        include_optimizer: Keep the optimizer's state.
        keep_best: Keep so many of the best files, and delete the others that it wrote. The name
            needs `{epoch}`.
        save_pretrained: Call `save_pretrained`, which writes a folder for `from_pretrained`.

    Example:
        callback = ik.callbacks.ModelCheckpoint("best.pt", save_best_only=True)
        model.fit(x, y, epochs=2, validation_split=0.25, callbacks=[callback])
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
        *,
        trainable_only: bool = False,
        include_optimizer: bool = True,
        keep_best: int | None = None,
        save_pretrained: bool = False,
    ) -> None:
        super().__init__(monitor, mode)
        self.trainable_only, self.include_optimizer = trainable_only, include_optimizer
        self.keep_best, self.save_pretrained = keep_best, save_pretrained
        self._kept: list[tuple[float, dict[str, Any]]] = []  # scores, with their names' fields
        self._stamp: Any = None  # of the newest file, which an earlier fit may have written
        self.filepath = str(disk.as_path("filepath", filepath))
        self.verbose, self.save_freq = verbose, save_freq
        self.save_best_only, self.save_weights_only = save_best_only, save_weights_only
        self.best = self._threshold = initial_value_threshold
        self._set_period("save_freq", save_freq)
        self._fields = self._parse_fields()
        needed = {*self._fields, *([monitor] if self._is_scored else [])} - {"epoch", "batch"}
        self._only_reads_logs = needed <= {"loss"}
        if self._watches_batches and (late := [k for k in needed if k.startswith("val_")]):
            raise ValueError(
                f"save_freq={save_freq!r} saves in mid-epoch, where there is no {late[0]!r}. "
                "Use save_freq='epoch', or a training value such as 'loss'."
            )
        if not (save_weights_only or save_pretrained):
            disk.require_archive_name(Path(self.filepath))
        if keep_best is not None:
            require_count("keep_best", keep_best)
            numbered = {"epoch", "batch"} if self._watches_batches else {"epoch"}
            if not numbered.issubset(self._fields):
                raise ValueError(
                    f"keep_best needs a new name for each file, but filepath={self.filepath!r} "
                    "lacks {epoch}, or with a save_freq {batch}."
                )
        if save_pretrained and trainable_only:
            raise ValueError(
                "save_pretrained writes what from_pretrained needs, which of a PEFT model is only "
                "the adapter. Leave out trainable_only."
            )

    @property
    def _is_scored(self) -> bool:
        return self.save_best_only or self.keep_best is not None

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
        if self._is_scored:
            self._check_monitor()
        if self.trainable_only:
            self._fit_loop.backups().note_base()
        self._files = self._fit_loop.backups().checkpoints()
        if self.save_pretrained:
            self._files.require_pretrained(Path(self.filepath))
        known = self._fit_loop.foreseen_logs()
        if known is not None and not self._fit_loop.validates():
            for field in self._fields:
                if field.startswith("val_"):
                    raise self._unknown_field(field, known)
        self._unbeaten: tuple[Path, float] | None = None  # an earlier run's file, and its score
        self._adopts = False
        parts = list(string.Formatter().parse(self.filepath))
        folder = Path(f"{parts[0][0]}name").parent
        pattern = "".join(glob.escape(text) + "*" * bool(field) for text, field, _, _ in parts)
        self._files.note_found(folder, map(Path, glob.glob(pattern, include_hidden=True)))
        if self._fields:
            disk.require_writable_folder(folder)
            return
        path = self._path({})
        claim = path.with_name(f"{path.name}.claim") if self.save_pretrained else path
        self._fit_loop.resources.enter_context(disk.claimed(claim))

    def _path(self, values: Logs) -> Path:
        return Path(_Names().vformat(self.filepath, (), values))

    def _beats_file(self, path: Path, value: float) -> bool:
        score = self._files.score_in(path, self.monitor)
        if score is not None and score != value and not self._beats(value, score):
            self._unbeaten = path, score
            return False
        self._unbeaten = None
        return True

    def on_train_end(self, logs: Logs | None = None) -> None:
        if self._unbeaten and not self._fields:
            path, score = self._unbeaten
            say(f"{path} stays as it was: no epoch beat its {self.monitor} of {score:.5g}")

    def _release(self) -> None:
        super()._release()
        vars(self).pop("_files", None)

    def _unknown_field(self, field: str, known: Any) -> ValueError:
        return ValueError(
            f"filepath={self.filepath!r} names {field!r}, which is not in the logs. It can name "
            f"{', '.join(map(repr, ['epoch', 'batch', *known]))}."
        )

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self._batches_in_epoch = batch + 1
        if self._is_due():
            self._fit_loop.synchronise()
            with self._fit_loop.showing_weights():
                self._save(self._fit_loop.epoch, logs or {})

    def _on_epoch_trained(self) -> None:
        self._batches_in_epoch = self._fit_loop.batch

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if self._period is None:
            self._save(epoch, logs or {})

    def _save(self, epoch: int, logs: Logs) -> None:
        values = {**logs, "epoch": epoch + 1, "batch": self._batches_in_epoch}
        for field in self._fields:
            if field not in values:
                if is_unscored(logs) or self._awaits_validation(field, epoch):
                    return
                raise self._unknown_field(field, logs)
        if not self._is_scored:
            self._write(self._path(values), f"Epoch {epoch + 1}:")
        elif (score := self._current(epoch, logs)) is not None:
            self._save_if_better(epoch, score, {field: values[field] for field in self._fields})

    def _forget_best(self) -> None:
        if self._is_scored:
            self.best, self._kept, self._stamp, self._adopts = self._threshold, [], None, False

    def _save_if_better(self, epoch: int, score: float, fields: Logs) -> None:
        if self._stamp and not self._files.goes_on_from(self._stamp):  # as in the next fold
            self._forget_best()
        path, to_beat = self._path(fields), self.best
        if self.keep_best and not self.save_best_only:
            is_full = len(self._kept) >= self.keep_best
            to_beat = self._kept[-1][0] if is_full else self._threshold
        if not (self._beats(score, to_beat) and self._beats_file(path, score)):
            self._say(f"Epoch {epoch + 1}: {self.monitor} did not improve from {self.best}")
            return
        self._write(path, f"Epoch {epoch + 1}: {self.monitor} improved to {score:.5g},", score)
        if self.keep_best:
            self._keep(score, fields)
        self.best = self._kept[0][0] if self._kept else score

    def _write(self, path: Path, reason: str, score: float | None = None) -> None:
        self._say(f"{reason} saving to {path}")
        options = {"trainable_only": True} if self.trainable_only else {}
        monitor = None if score is None else self.monitor
        with self._files.writing(path, monitor, score, self._adopts) as self._stamp:
            if self.save_pretrained:
                self.model.save_pretrained(str(path))
            elif self.save_weights_only:
                self.model.save_weights(str(path), **options)
            else:
                options |= {} if self.include_optimizer else {"include_optimizer": False}
                self.model.save(str(path), **options)

    def _keep(self, score: float, fields: Logs) -> None:
        kept = [entry for entry in self._kept if self._path(entry[1]) != self._path(fields)]
        kept = sorted([*kept, (score, fields)], key=lambda entry: entry[0], reverse=self._rises())
        self._kept = kept[: self.keep_best]
        for _, dropped in kept[self.keep_best :]:
            self._files.remove(self._path(dropped), self.monitor, self._adopts)

    def _say(self, message: str) -> None:
        if self.verbose:
            print(message)

    def state_dict(self) -> dict[str, Any]:
        files = self._files.state_dict() if hasattr(self, "_files") else {}
        return {"best": self.best, "kept": self._kept, "stamps": True, "files": files}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self._kept = state["best"], list(state.get("kept", ()))
        # Earlier releases did not stamp all of their files.
        self._adopts = "stamps" not in state and (self.best is not None or not self._is_scored)
        self._stamp = None
        if hasattr(self, "_files"):
            self._files.load_state_dict(state.get("files", {}))
