"""What is kept of a model's finished fits, in case a later one crashes."""

import contextlib
import dataclasses
import os
import secrets
import shutil
import weakref
from pathlib import Path

from ipukeras.compiler_core import disk

WHOLE_FITS = 2  # the newest finished ones, whose last backups are kept in any case


def _remove_if_empty(*folders: Path) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()


def _clear_shelf(file: Path, process: int) -> None:
    if os.getpid() == process:  # and not a loader's worker
        disk.permit(file, is_ours=True)
        disk.remove(file)
        _remove_if_empty(file.parent, file.parent.parent)


class Held:
    """A file of a finished `fit`, which is in its place only while a later `fit` is at work.

    Meanwhile it is an open file without a name, or after `shelve`, a hidden one.
    """

    def __init__(self, path: Path, source: Path) -> None:
        self._path, self._had_folder = path, True
        self._shelved: Path | None = None
        # Elsewhere than on POSIX, an open file cannot be deleted.
        self._file = source.open("rb") if os.name == "posix" and source.exists() else None
        if self._file:
            weakref.finalize(self, self._file.close)

    def shelve(self) -> None:
        """From now on it is only renamed, so many of them cost no copies and no descriptors."""
        if self._file:
            self.write_out()
            self._shelved = self._path.absolute().parent / ".held" / secrets.token_hex(8)
            weakref.finalize(self, _clear_shelf, self._shelved, os.getpid())
        self.give_up()

    def give_up(self) -> None:
        if self._file:
            self._file.close()
            self._file = None

    def write_out(self) -> None:
        if self._shelved and self._shelved.exists():
            disk.move(self._shelved, self._path)
            _remove_if_empty(self._shelved.parent)
        elif self._file and not self._path.exists():
            self._had_folder = self._path.parent.exists()
            with disk.replacing(self._path) as draft, draft.open("wb") as copy:
                self._file.seek(0)
                shutil.copyfileobj(self._file, copy)

    def remove(self) -> None:
        if self._shelved and self._path.exists():
            disk.move(self._path, self._shelved)
        disk.remove(self._path)
        if not self._had_folder:
            _remove_if_empty(self._path.parent)


@dataclasses.dataclass
class Finished:
    """If a later `fit` crashes, the script's next run does not train this one again."""

    folder: Path
    files: list[Held]  # its last backup, and then any frozen weights
    outline: bytes
    was_skipped: bool
    was_repeated: bool  # since the script had turned out to use the weights of skipped fits
    calls: int  # of the model's methods, by its end
    is_needed: bool = False  # whether a run that resumes will need its weights

    def retire(self) -> None:
        """Keeps only its outline, unless its weights are needed. The module has the frozen ones."""
        if self.is_needed and self.files:
            self.files[0].shelve()
        for file in self.files:
            file.give_up()
