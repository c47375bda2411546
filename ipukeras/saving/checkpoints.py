"""Stamps a checkpoint with its run, and decides by that whether a later one may replace it.

A run deletes the files that it wrote, and one whose score it beats on the very same rows. It sets
any other aside: no comparison of two scripts can show that they make the same model.
"""

import contextlib
import dataclasses
import filecmp
import os
import weakref
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn, strided

from ipukeras.compiler_core import as_bytes, assigned, disk, log
from ipukeras.data.sources import StreamSource
from ipukeras.engine.fit_loop import FitLoop
from ipukeras.engine.state import ModelState
from ipukeras.saving import fingerprints, formats, plain, pretrained, resume_checks
from ipukeras.saving.first_epochs import FirstEpoch

Stamp = dict[str, Any]  # files store it as "score"
_VALUES_GLIMPSED, _VALUES_GLIMPSED_ON_DISK = 4096, 16  # of each weight; each may cost a page


@dataclasses.dataclass(eq=False)
class _Series:
    """The fits whose scores one callback compares, each going on from the weights of the last."""

    run: int | None  # which backups keep, so that a resumed run knows its files
    weights: int | None = None  # as the newest has left them
    epoch: int = 0  # at which that one stopped


class _Written(NamedTuple):
    """What a model remembers of a checkpoint of its own."""

    version: list[tuple[int, ...]]
    stamp: Stamp
    series: _Series
    streams: list[weakref.ref[Any]]


def _digest(value: Any) -> int:
    return zlib.crc32(repr(value).encode())


def _shapes(module: nn.Module) -> list[Any]:
    return [(name, getattr(each, "shape", None)) for name, each in module.state_dict().items()]


def _glimpse(model: ModelState) -> int:
    """Hashes values from all over each weight, to see it reset for another fold."""
    count = _VALUES_GLIMPSED_ON_DISK if model.is_on_disk else _VALUES_GLIMPSED
    weights = [each.data for each in model.module.parameters() if not nn.parameter.is_lazy(each)]
    plain = [w for w in weights if type(w) is Tensor and w.layout is strided and not w.is_meta]
    # The step is odd, or it would often stay in one column.
    values = (each.reshape(-1)[:: each.numel() // count | 1] for each in plain)
    return _digest([zlib.crc32(as_bytes(each.contiguous()).cpu().numpy().data) for each in values])


def _name_of(fit: FitLoop, identity: dict[str, Any], weights: int) -> int:
    """It is not random, so that a seed fixes a file's bytes."""
    settings = plain.storable(resume_checks.settings(fit.setup), "settings", lenient=True)
    callbacks = [type(each).__name__ for each in fit.callbacks.callbacks]
    return _digest((identity, settings, callbacks, fit.setup.seed, weights))


def _version(path: Path) -> list[tuple[int, ...]]:
    files = pretrained.scored_files(path) if path.is_dir() else [path]
    return [(each.st_ino, each.st_size, each.st_mtime_ns) for each in map(Path.stat, files)]


class Checkpoints:
    """A `callbacks.protocols.Checkpoints`."""

    def __init__(
        self,
        model: ModelState,
        fit: FitLoop,
        identity: dict[str, Any],
        first_epochs: dict[str, FirstEpoch],
    ) -> None:
        self._model, self._setup, self._identity = model, fit.setup, identity
        self._fit, self._first_epochs, self._set_aside = fit, first_epochs, dict[Path, Path]()
        self._scored = next(iter(identity["validation"].values()), identity["training"])
        self._loss = fit.setup.options()["loss"]
        is_lazy = any(map(nn.parameter.is_lazy, model.module.state_dict().values()))
        self._module = None if is_lazy else _digest(_shapes(model.module))  # training may alter it
        sources = fit.validation.sources.values() if fit.validation else [fit.feed.source]
        self._is_resumed = False
        self._folder, self._found = Path(), set[str]()  # of files that are older than the run
        self._streams: list[weakref.ref[Any]] = []
        if not any(each["contents"] for each in identity["validation"].values() or [self._scored]):
            with contextlib.suppress(TypeError):  # not every iterator takes a weak reference
                streams = (each.stream for each in sources if isinstance(each, StreamSource))
                self._streams = list(map(weakref.ref, streams))
        weights, known = _glimpse(model), {w.series for w in model.checkpoints.values()}
        self._continued = {
            each for each in known if each.weights == weights or 0 < fit.epochs.start == each.epoch
        }
        self._goes_on_at = weights if fit.epochs.start else None  # as after `load_model`
        runs = {each.run for each in self._continued}
        self._series = _Series(runs.pop() if runs else _name_of(fit, identity, weights))
        fit.resources.callback(self._note_weights)
        fit.resources.callback(self._settle)

    def _note_weights(self) -> None:
        with log.tolerating("a failed fit has left weights that cannot be read"):
            weights = _glimpse(self._model)
            for series in (self._series, *self._continued):
                series.weights, series.epoch = weights, self._fit.epoch

    def note_found(self, folder: Path, files: Iterable[Path]) -> None:
        own = {path for path, w in self._model.checkpoints.items() if w.series in self._continued}
        self._folder = folder
        self._found = {os.path.relpath(file, folder) for file in files if file.resolve() not in own}

    def _records(self) -> dict[str, Any]:
        return {key: each.record and list(each.record) for key, each in self._first_epochs.items()}

    def state_dict(self) -> dict[str, Any]:
        # Validation that can start again is simply hashed again.
        sets = self._first_epochs.items()
        states = {k: each.state_dict() for k, each in sets if not (k and each.source.is_repeatable)}
        return {"run": self._series.run, "found": sorted(self._found), "first_epochs": states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._is_resumed, self._series.run = True, state.get("run")
        self._found = set(state.get("found", ()))
        for key in self._first_epochs.keys() & state.get("first_epochs", {}).keys():
            self._first_epochs[key].load_state_dict(state["first_epochs"][key])

    def _stamp(self, monitor: str | None = None, value: float | None = None) -> Stamp:
        return {
            "monitor": monitor,
            "value": value,
            "task": _digest((_shapes(self._model.module), self._loss)),
            "module": self._module,
            "loss": _digest(self._loss),
            "run": self._series.run,
            "weights": _glimpse(self._model),
            "training": self._identity["training"],
            "validation": self._identity["validation"],
            "first_epochs": self._records(),
        }

    def _measures_alike(self, stamp: Stamp) -> bool:
        is_loss = (stamp["monitor"] or "").endswith(("loss", *self._setup.loss_terms))
        return not is_loss or stamp["loss"] == _digest(self._loss)

    def _has_same_streams(self, written: _Written) -> bool:
        """An iterator goes on, but a function or data set may be pointed at the next fold."""
        then, now = ([each() for each in refs] for refs in (written.streams, self._streams))
        goes_on = written.series in self._continued or all(isinstance(s, Iterator) for s in now)
        return bool(now) and goes_on and list(map(id, then)) == list(map(id, now))

    def _is_alike(self, stamp: Stamp, written: _Written | None) -> bool:
        """Whether nothing shows another module or other rows. One model may train on others."""
        if written and written.series is self._series:
            return True
        is_like = written or (self._module is not None and stamp.get("module") == self._module)
        if not (
            (is_like and self._measures_alike(stamp)) or stamp["task"] == self._stamp()["task"]
        ):
            return False
        if "training" not in stamp:  # earlier releases stored no sampler's rows
            then = {"contents": stamp["contents"], "drawn": fingerprints.EVERY_ROW}
            return fingerprints.agree(then, self._scored)
        held_out = self._identity["validation"]
        if stamp["validation"].keys() != held_out.keys():
            return False
        if written and self._has_same_streams(written):
            return True
        records, spared = stamp.get("first_epochs", {}), {""} if written and held_out else set()
        if resume_checks.other_data(stamp, self._identity) not in ([], ["data"] * len(spared)):
            return False
        compared = self._first_epochs.keys() - spared
        return not any(self._first_epochs[key].refutes(records.get(key)) for key in compared)

    def _is_own(self, stamp: Stamp, written: _Written | None, path: Path) -> bool:
        """Whether this fit wrote it, or one that it resumes or whose weights it goes on from."""
        if written and (written.series is self._series or written.series in self._continued):
            return True
        if self._goes_on_at is not None and stamp.get("weights") == self._goes_on_at:
            return self._is_alike(stamp, None)
        # Two scripts can have one name for their runs, but an older file is not this one's.
        is_older = os.path.relpath(path, self._folder) in self._found
        if is_older or not self._is_resumed or stamp.get("run") != self._series.run:
            return False
        return self._series.run is not None or self._is_alike(stamp, None)  # of earlier releases

    def _stamp_in(self, path: Path) -> tuple[Stamp | None, _Written | None]:
        written = self._model.checkpoints.get(path.resolve())
        if written and written.version == _version(path):
            return written.stamp, written
        if path.is_dir():
            return pretrained.score_in(path), None
        return formats.score_in(path, self._model.is_on_disk), None

    def _competes(self, stamp: Stamp, written: _Written | None, monitor: str) -> bool:
        return stamp["monitor"] == monitor and self._is_alike(stamp, written)

    def goes_on_from(self, stamp: Stamp) -> bool:
        known = self._model.checkpoints.items()
        path, written = next(((p, w) for p, w in known if w.stamp is stamp), (Path(), None))
        is_continued = written and written.series in self._continued and self._measures_alike(stamp)
        if not (is_continued or self._is_alike(stamp, written)):
            return False
        if written and self._is_own(stamp, written, path):
            self._series = written.series
        return True

    def score_in(self, path: Path, monitor: str) -> float | None:
        stamp, written = self._stamp_in(path) if _holds_model(path) else (None, None)
        return stamp["value"] if stamp and self._competes(stamp, written, monitor) else None

    def _may_replace(self, path: Path, monitor: str | None, adopts: bool) -> bool:
        stamp, written = self._stamp_in(path)
        if stamp is None:
            return adopts
        if monitor is None:  # which must not cost an earlier phase its best model
            return stamp["monitor"] is None and self._is_own(stamp, written, path)
        records, sets = stamp.get("first_epochs", {}), self._first_epochs.items()
        is_proved = all(each.proves(records.get(key), needs_whole=not key) for key, each in sets)
        is_spent = is_proved or self._is_own(stamp, written, path)
        return is_spent and self._competes(stamp, written, monitor)

    @contextlib.contextmanager
    def writing(
        self, path: Path, monitor: str | None, value: float | None, adopts: bool
    ) -> Iterator[Stamp]:
        if _holds_model(path) and not self._may_replace(path, monitor, adopts):
            # A folder may hold logs too.
            self._set_aside[disk.set_aside(path, pretrained.listed_files(path))] = path
        disk.permit(path, is_ours=True)
        stamp = self._stamp(monitor, value)
        with assigned(self._model, score=stamp):
            yield stamp
        self._found.discard(os.path.relpath(path, self._folder))
        if path.exists():  # a subclass may save elsewhere
            written = _Written(_version(path), stamp, self._series, self._streams)
            self._model.checkpoints[path.resolve()] = written

    def _settle(self) -> None:
        """A seeded script that runs again writes the same bytes, which need not be there twice."""
        for kept, path in self._set_aside.items():
            if _are_equal(kept, path):
                _delete(kept)
            else:
                disk.say_kept(path, kept)

    def remove(self, path: Path, monitor: str, adopts: bool) -> None:
        if _holds_model(path) and self._may_replace(path, monitor, adopts):
            _delete(path)

    def require_pretrained(self, folder: Path) -> None:
        pretrained.require_savable(self._model.module, folder)


def _holds_model(path: Path) -> bool:
    return (path.is_file() and path.stat().st_size > 0) or bool(pretrained.listed_files(path))


def _are_equal(first: Path, second: Path) -> bool:
    pairs = [(first / n, second / n) for n in pretrained.listed_files(first)] or [(first, second)]
    return all(a.is_file() and b.is_file() and filecmp.cmp(a, b, shallow=False) for a, b in pairs)


def _delete(path: Path) -> None:
    if path.is_dir():
        pretrained.remove_folder(path)
    else:
        disk.permit(path, is_ours=True)
        disk.remove(path)
