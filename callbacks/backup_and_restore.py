"""Lets the same script go on from where it was killed."""

import contextlib
import warnings
from pathlib import Path
from typing import Any

from ipukeras.callbacks.finished_fits import WHOLE_FITS, Finished, Held
from ipukeras.callbacks.periodic import Periodic
from ipukeras.callbacks.protocols import Logs
from ipukeras.compiler_core import PathLike, disk, say


class BackupAndRestore(Periodic):
    """Backs up the whole run, also on Ctrl-C or SIGTERM, and resumes it exactly.

    Args:
        backup_dir: A folder for this run alone.
        save_freq: "epoch", or a count of updates.
        double_checkpoint: Keep the backup before the newest, in case that one gets damaged.
        delete_checkpoint: Remove both once `fit` has finished.

    Example:
        callback = ik.callbacks.BackupAndRestore("backup", save_freq=500)
        model.fit(x, y, epochs=2, validation_split=0.25, callbacks=[callback])
    """

    _order = 2  # it restores what the others have reset, and stores what they have done
    _catches_termination = True

    def __init__(
        self,
        backup_dir: PathLike,
        save_freq: int | str = "epoch",
        double_checkpoint: bool = True,
        delete_checkpoint: bool = True,
    ) -> None:
        self.backup_dir = disk.as_path("backup_dir", backup_dir)
        self.save_freq = save_freq
        self.double_checkpoint, self.delete_checkpoint = double_checkpoint, delete_checkpoint
        self._set_period("save_freq", save_freq)
        self._newest = self.backup_dir / "backup.pt"
        self._previous = self.backup_dir / "previous.pt"
        self._has_begun = self._made_folder = False

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._made_folder = not self.backup_dir.exists()
        self._claim = self._fit_loop.resources.enter_context(contextlib.ExitStack())
        self._claim.enter_context(disk.claimed(self._newest))
        self._backups = self._fit_loop.backups()
        self._backups.begin()
        self._is_newest_sound, self._has_written = True, False
        self._finished = self.backup_dir / f"finished-{len(self._backups.finished) + 1}.pt"
        for path in (self._newest, self._previous):
            disk.permit(path, is_ours=True)  # `_restore` refuses those of another fit
        if finished := self._backups.finished:
            last, is_used = finished[-1], any(fit.was_repeated for fit in finished)
            is_used = is_used or self._backups.calls > last.calls + 1
            last.is_needed = is_used or last.folder != self.backup_dir
        self._is_replayed = self._finished.exists()
        self._outline_files: list[Path] = []
        outlines = None if self._is_replayed else self._outlines_with(len(finished) + 1)
        self._is_passed = outlines is not None
        self._is_skipped = outlines is not None and self._backups.pass_over(outlines)
        if outlines is not None:
            fate = "skipped" if self._is_skipped else "trained again for its weights"
            say(f"{self.backup_dir} holds the backup of a later fit, so this one is {fate}")
            return
        if self._is_replayed:
            self._backups.restore(self._finished)
            self._announce()
        else:
            self._restore()
            self._write_out_finished()
        self._backups.check()
        self._has_begun = True

    def _outlines_with(self, number: int) -> Path | None:
        for path in self.backup_dir.glob("finished-1-to-*.pt"):
            if (last := path.stem.rpartition("-")[2]).isdecimal() and int(last) >= number:
                return path
        return None

    def _write_out_finished(self) -> None:
        """Of older fits whose weights were not used, there are only outlines."""
        finished = self._backups.finished
        for fit in finished:
            for file in fit.files:
                file.write_out()
        repeated = max((n for n, fit in enumerate(finished, 1) if fit.was_repeated), default=0)
        older = finished[: max(len(finished) - WHOLE_FITS, repeated)]
        for folder in {fit.folder for fit in older if not (fit.is_needed and fit.files)}:
            path = folder / f"finished-1-to-{len(older)}.pt"
            self._backups.write_outlines(path, [fit.outline for fit in older], repeated)
            self._outline_files.append(path)

    def _restore(self) -> None:
        damage = None
        for path in filter(lambda path: path.exists(), (self._newest, self._previous)):
            try:
                self._backups.restore(path)
            except disk.DamagedFileError as error:
                damage, self._is_newest_sound = damage or error, False
                continue
            if damage is not None:
                warnings.warn(f"{damage} Resuming from the backup before it.", stacklevel=2)
            self._announce()
            return
        if damage is not None:
            raise disk.DamagedFileError(
                f"{damage} There is no sound backup before it. To start afresh, delete "
                f"{self._newest.name} and {self._previous.name} from {self.backup_dir}."
            )

    def _announce(self) -> None:
        if self._is_finished() and not self._fit_loop.batch:
            say(f"the backup in {self.backup_dir} is of the finished run, so nothing is trained")
        else:
            say(f"resuming from {self.backup_dir}, {self._place()}")

    def _place(self) -> str:
        epoch, batch = self._fit_loop.epoch, self._fit_loop.batch
        return f"after batch {batch} of epoch {epoch + 1}" if batch else f"after epoch {epoch}"

    def _is_finished(self) -> bool:
        return self._fit_loop.epoch >= self._fit_loop.epochs.stop or self.model.stop_training

    def _write(self) -> None:
        if self._is_passed:
            return
        keeps = self.double_checkpoint and self._is_newest_sound
        self._backups.write(self._newest, self._previous if keeps else None)
        self._is_newest_sound = self._has_written = True

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        if self._is_due():
            self._write()

    def _between_epochs(self) -> None:
        is_due = self._period is None or self._is_finished()
        if is_due and not self._fit_loop.is_interrupted:  # which is about to make one
            self._write()

    def _on_interrupt(self) -> None:
        if self._has_begun:
            self._write()
            say(f"backed up to {self.backup_dir}; the next run resumes {self._place()}")

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._has_begun = False
        is_needed = self._fit_loop.has_failed or self._fit_loop.is_interrupted
        if is_needed or not self.delete_checkpoint:
            return
        backups, is_replayed = self._backups, self._is_replayed and not self._has_written
        files = [Held(self._finished, self._finished if is_replayed else self._newest)]
        if backups.base_file:
            base = self.backup_dir / backups.base_file
            files.append(Held(base, base))
        files = [] if self._is_passed else files
        fates = self._is_skipped, self._is_passed and not self._is_skipped
        finished = backups.finished
        finished.append(Finished(self.backup_dir, files, backups.outline(), *fates, backups.calls))
        if len(finished) > WHOLE_FITS:
            finished[-WHOLE_FITS - 1].retire()
        if not (is_replayed or self._is_passed):  # or else the backups are a later fit's
            self._remove_backups()

    def _remove_backups(self) -> None:
        disk.remove(*self._outline_files)
        for fit in reversed(self._backups.finished):
            for file in reversed(fit.files):
                file.remove()
        disk.remove(self._previous, self._newest, *self._backups.bases_in(self.backup_dir))
        disk.remove_drafts(self._newest)
        self._claim.close()
        if self._made_folder:
            with contextlib.suppress(OSError):  # something else has been put there
                self.backup_dir.rmdir()

    def _release(self) -> None:
        super()._release()
        vars(self).pop("_backups", None)

    def state_dict(self) -> dict[str, Any]:
        return {"made_folder": self._made_folder}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._made_folder = state["made_folder"]
