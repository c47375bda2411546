"""Stamps a checkpoint with its run, and decides by that whether a later one may replace it."""

import contextlib
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ipukeras.compiler_core import assigned, disk, say
from ipukeras.engine.fit_loop import FitLoop
from ipukeras.engine.state import ModelState
from ipukeras.saving import fingerprints, formats, pretrained, resume_checks

Stamp = dict[str, Any]  # files store it as "score"


class _Written(NamedTuple):
    """What a model remembers of a checkpoint of its own."""

    version: tuple[int, ...]
    stamp: Stamp
    setup: weakref.ref[Any]


def _version(path: Path) -> tuple[int, ...]:
    details = path.stat()
    return details.st_ino, details.st_size, details.st_mtime_ns


class Checkpoints:
    """A `callbacks.protocols.Checkpoints`."""

    def __init__(self, model: ModelState, fit: FitLoop, identity: dict[str, Any]) -> None:
        self._model, self._setup, self._identity = model, fit.setup, identity
        self._scored = next(iter(identity["validation"].values()), identity["training"])

    def _stamp(self, monitor: str | None = None, value: float | None = None) -> Stamp:
        weights = self._model.module.state_dict()
        shapes = [(name, getattr(each, "shape", None)) for name, each in weights.items()]
        return {
            "monitor": monitor,
            "value": value,
            "task": zlib.crc32(repr((shapes, self._setup.options()["loss"])).encode()),
            "settings": resume_checks.digest_of_settings(self._identity),
            "seed": self._setup.seed,
            "training": self._identity["training"],
            "validation": self._identity["validation"],
        }

    def _is_alike(self, stamp: Stamp, is_by_this_model: bool) -> bool:
        """Whether it is of a like module on the same rows. One model may go on to other rows."""
        if stamp["task"] != self._stamp()["task"]:
            return False
        if "training" not in stamp:  # earlier releases stored no sampler's rows
            then = {"contents": stamp["contents"], "drawn": fingerprints.EVERY_ROW}
            return fingerprints.agree(then, self._scored)
        held_out = self._identity["validation"]
        if stamp["validation"].keys() != held_out.keys():
            return False
        other = resume_checks.other_data(stamp, self._identity)
        return not other or (is_by_this_model and bool(held_out) and other == ["data"])

    def _stamp_in(self, path: Path) -> tuple[Stamp | None, _Written | None]:
        written = self._model.checkpoints.get(path.resolve())
        if written and written.version == _version(path):
            return written.stamp, written
        if path.is_dir():
            return pretrained.score_in(path), None
        return formats.score_in(path, self._model.is_on_disk), None

    def _is_own(self, path: Path, monitor: str | None) -> tuple[bool, float | None]:
        """Whether this run may replace it, and the score that it must reach for that."""
        stamp, written = self._stamp_in(path)
        if stamp is None:
            return False, None
        if monitor is not None:
            is_own = stamp["monitor"] == monitor and self._is_alike(stamp, bool(written))
            return is_own, stamp["value"] if is_own else None
        if written:
            return written.setup() is self._setup or self._is_alike(stamp, True), None
        now = self._stamp()
        names = ["monitor", "settings", *["seed"] * (self._setup.arguments["seed"] is not None)]
        return all(stamp.get(n) == now[n] for n in names) and self._is_alike(stamp, False), None

    def is_comparable(self, stamp: Stamp) -> bool:
        is_by_this_model = any(each.stamp is stamp for each in self._model.checkpoints.values())
        return self._is_alike(stamp, is_by_this_model)

    def score_in(self, path: Path, monitor: str) -> float | None:
        return self._is_own(path, monitor)[1] if _holds_model(path) else None

    def _may_replace(self, path: Path, monitor: str | None, adopts: bool) -> bool:
        if self._is_own(path, monitor)[0]:
            return True
        return adopts and self._stamp_in(path)[0] is None

    @contextlib.contextmanager
    def writing(
        self, path: Path, monitor: str | None, value: float | None, adopts: bool
    ) -> Iterator[Stamp]:
        if _holds_model(path) and not self._may_replace(path, monitor, adopts):
            kept = disk.set_aside(path, pretrained.own_files(path))  # a folder may hold logs too
            say(f"{path} was not written by this run, and is kept as {kept}")
        disk.permit(path, is_ours=True)
        stamp = self._stamp(monitor, value)
        with assigned(self._model, score=stamp):
            yield stamp
        if path.exists():  # a subclass may save elsewhere
            written = _Written(_version(path), stamp, weakref.ref(self._setup))
            self._model.checkpoints[path.resolve()] = written

    def remove(self, path: Path, monitor: str, adopts: bool) -> None:
        if not (_holds_model(path) and self._may_replace(path, monitor, adopts)):
            return
        if path.is_dir():
            pretrained.remove_folder(path)
        else:
            disk.permit(path, is_ours=True)
            disk.remove(path)

    def require_pretrained(self, folder: Path) -> None:
        pretrained.require_savable(self._model.module, folder)


def _holds_model(path: Path) -> bool:
    return (path.is_file() and path.stat().st_size > 0) or bool(pretrained.own_files(path))
