"""A backup: the file of `save`, with all else that an exact resume needs under "resume"."""

import collections
import functools
import random
import warnings
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ipukeras import optimizers
from ipukeras.callbacks import Callback, History, TensorBoard
from ipukeras.callbacks.monitor import Monitoring
from ipukeras.compiler_core import assigned, disk, load_optimizer_state, rng, say, torch_private
from ipukeras.engine import turns
from ipukeras.engine.fit_loop import FitLoop
from ipukeras.engine.parts import Parts
from ipukeras.engine.state import ModelState
from ipukeras.engine.validation import prefix
from ipukeras.saving import (
    archives,
    attributes,
    columns,
    compile_arguments,
    first_epochs,
    formats,
    histories,
    plain,
    resume_checks,
    state_dicts,
)
from ipukeras.saving.checkpoints import Checkpoints
from ipukeras.saving.first_epochs import FirstEpoch

_LEAST_BASE = 2**16  # bytes of frozen weights that are worth a file of their own


def _unsaved_buffers(parts: Parts) -> dict[str, Tensor]:
    saved = parts.state_dict()
    others = {name: tensor for name, tensor in parts.tensors().items() if name not in saved}
    return {name: each for name, each in others.items() if not isinstance(each, nn.Parameter)}


def bases_in(folder: Path) -> list[Path]:
    """Our files that backups refer to: of frozen weights, and of the rows that metrics keep."""
    found = [*folder.glob(f"frozen-{'[0-9a-f]' * 8}.pt"), *folder.glob(columns.FILES)]
    return list(filter(formats.is_sealed_archive, found))


def _refuse(path: Path, reasons: list[str]) -> None:
    if reasons:
        raise ValueError(
            f"{path} is the backup of another fit: {'; '.join(reasons)}. Give each fit a "
            "backup_dir of its own, or empty this one to start afresh."
        )


class FitBackups:
    """A `callbacks.protocols.Backups`."""

    def __init__(self, model: ModelState, fit: FitLoop) -> None:
        self._fit, self._model, self.finished = fit, model, model.finished_fits
        self.base_file: str | None = None

    @property
    def calls(self) -> int:
        return self._model.calls

    @functools.cached_property
    def _identity(self) -> dict[str, Any]:
        return resume_checks.identify(self._fit, is_first_fit=self._model.fits == 1)

    @functools.cached_property
    def _first_epochs(self) -> dict[str, FirstEpoch]:
        return first_epochs.watch(self._fit)

    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self._model, self._fit, self._identity, self._first_epochs)

    def note_base(self) -> None:
        self._fit.frozen.unchanged()

    def bases_in(self, folder: Path) -> list[Path]:
        return bases_in(folder)

    def begin(self) -> None:
        self.note_base()
        self._bases: dict[Path, bool] = {}  # that we have written, and whether each was new
        self._columns, fit = columns.ColumnFiles(), self._fit
        fit.make_repeatable()
        self._changed_since = self._changed_groups()
        self._outline: dict[str, Any] = {"identity": self._identity}
        self._attributes = attributes.ChangedValues(self._model.owner)
        self._origin = {
            "initial_epoch": int(fit.epochs.start),
            "the count of earlier updates": fit.setup.main.progress.updates,
            "frozen": archives.frozen_parts(self._model),
            **plain.storable(resume_checks.settings(fit.setup), "settings", lenient=True),
        }

    def _changed_groups(self) -> list[dict[str, Any]]:
        """What the user has set in the optimizer since this model's last `fit`."""
        setup = self._fit.setup
        return [
            {
                name: value
                for name, value in group.items()
                if name != "params" and value is not old.get(name)
            }
            for group, old in zip(
                setup.optimizer.param_groups, setup.settings_after_fit, strict=False
            )
        ]

    def _callbacks(self) -> dict[str, Callback]:
        """By class and count, so that adding or dropping one leaves the others their state."""
        counts: collections.Counter[str] = collections.Counter()
        named = {}
        for callback in self._fit.callbacks.callbacks:
            kind = type(callback).__name__
            counts[kind] += 1
            named[f"{kind} {counts[kind]}"] = callback
        return named

    def _generators(self) -> list[torch.Generator]:
        return rng.generators(self._fit.setup.plan.device)

    def _state(self, fit: Mapping[str, Any]) -> dict[str, Any]:
        parts, own = self._model.parts, dict(self._model.module.named_modules())
        state = {
            "identity": self._identity,
            "origin": self._origin,
            "fit": fit,
            "buffers": _unsaved_buffers(parts),
            "in_eval_mode": [name for name, layer in own.items() if not layer.training],
            "modes": {n: layer.training for n, layer in parts.layers().items() if n not in own},
            "python_generator": random.getstate(),
            "numpy_generator": np.random.get_state(),
            "torch_generators": [generator.get_state() for generator in self._generators()],
        }
        callbacks = {
            name: histories.storable(callback)
            if isinstance(callback, History)
            else plain.storable(callback.state_dict(), f"{type(callback).__name__}.state_dict()")
            for name, callback in self._callbacks().items()
        }
        own = {"callbacks": callbacks, "attributes": self._attributes.state_dict()}
        return {**plain.storable(state, "the run"), **own}

    def check(self) -> None:
        archives.contents(self._model, is_backup=True)
        self._state(self._fit.state_dict())

    def write(self, path: Path, keep_earlier_as: Path | None) -> None:
        self._fit.synchronise()
        base = self._model.base() if self._fit.frozen.size >= _LEAST_BASE else {}
        fit = self._fit.state_dict()
        fit["tally"] = self._columns.stored(fit["tally"], path.parent)
        extra: dict[str, Any] = {"resume": self._state(fit)}
        if base:
            file = path.with_name(f"frozen-{zlib.crc32(repr(base).encode()):08x}.pt")
            extra["base_file"] = file.name
            if file not in self._bases:
                self._write_base(file, base)
            self._bases[file] = self._bases.pop(file)
        archives.write(self._model, path, extra, keep_earlier_as, base)
        self._note(extra)
        self._columns.remove_unnamed(path.parent)
        for old in list(self._bases)[:-2]:  # neither backup names these any more
            if self._bases.pop(old):
                disk.remove(old)

    def _write_base(self, file: Path, base: Mapping[str, str]) -> None:
        module, is_new = self._model.module, not file.exists()
        others = module.state_dict().keys() - base.keys()
        disk.permit(file, is_new or formats.is_sealed_archive(file))
        formats.write_archive(file, {"frozen": dict(state_dicts.bare_state(module, others))})
        self._bases[file] = is_new

    def _note(self, backup: Mapping[str, Any]) -> None:
        state, self.base_file = backup["resume"], backup.get("base_file")
        logs = {
            name: state["callbacks"][name]
            for name, callback in self._callbacks().items()
            if isinstance(callback, History | TensorBoard) and name in state["callbacks"]
        }
        epoch = state["fit"]["epoch"]
        self._outline = {"identity": state["identity"], "epoch": epoch, "logs": logs}

    def outline(self) -> bytes:
        return plain.pack(self._outline)

    def write_outlines(self, path: Path, outlines: list[bytes], repeated: int) -> None:
        formats.write_archive(path, {"outlines": outlines, "repeated": repeated})

    def pass_over(self, path: Path) -> bool:
        stored, number = formats.read(path), len(self.finished)
        outline = self._outline = plain.unpack(stored["outlines"][number])
        _refuse(path, resume_checks.differences(outline["identity"], self._identity))
        if "logs" not in outline or number < stored["repeated"]:
            return False
        for name, callback in self._callbacks().items():
            if name in outline["logs"]:
                callback.load_state_dict(plain.restored(outline["logs"][name]))
        self._fit.epoch, self._fit.model.stop_training = outline["epoch"], True
        self._guard_stale_weights(path, stored["outlines"])
        return True

    def _guard_stale_weights(self, path: Path, outlines: list[bytes]) -> None:
        """Until the next `fit`, the module has other weights than the script takes it to have."""

        def refuse() -> None:
            formats.write_archive(path, {"outlines": outlines, "repeated": len(outlines)})
            raise RuntimeError(
                f"The script uses the weights of a fit that was skipped, since {path.parent} no "
                "longer holds them. Start the script again: it will repeat such fits."
            )

        class Stale(nn.Parameter):
            @classmethod
            def __torch_function__(cls, func: Any, _: Any, args: Any = (), kw: Any = None) -> Any:
                is_about_values = func.__name__ not in ("__get__", "__set__", "requires_grad_")
                is_about_values |= func == Tensor.data.__get__  # type: ignore[attr-defined]
                if is_about_values and func.__name__ != "__hash__" and not turns.is_changing():
                    refuse()
                return torch_private.without_overrides(func, *args, **(kw or {}))

        def guard() -> None:
            for weight in self._model.parts.learning().values():
                if type(weight) is nn.Parameter and weight.requires_grad:
                    self._model.guards.enter_context(assigned(weight, __class__=Stale))

        self._fit.resources.callback(guard)

    def restore(self, path: Path) -> None:
        content = formats.read_archive(path, self._model.is_on_disk)
        match = archives.match(self._model, content)
        _refuse(path, self._reasons_to_refuse(content, match))
        self._note(content)
        state = content["resume"]
        state["fit"]["tally"] = self._columns.restored(state["fit"]["tally"], path.parent)
        changes = resume_checks.changes(state["identity"]["executed"], self._identity["executed"])
        if changes:
            warnings.warn(
                f"Since the backup, {' and '.join(changes.values())}. The run goes on, but its "
                "last digits and random numbers may differ from an unbroken one's.",
                stacklevel=2,
            )
        if resume_checks.other_validation(state["identity"], self._identity):
            say("the validation data has changed since the backup, so its best scores start afresh")
        self._origin = state["origin"]
        self._apply(content, match, is_exact=not changes)
        if state["fit"]["is_in_epoch"]:
            self._hold_back_new_groups()
            self._fit.restore_again = functools.partial(self._apply, content, match, not changes)

    def _hold_back_new_groups(self) -> None:
        """The repeated `on_epoch_begin` would fail to add a group that is already there."""
        each = optimizers.each_of(self._fit.setup.optimizer).values()
        for optimizer, count in zip(each, self._fit.groups_before_epoch, strict=True):
            while len(optimizer.param_groups) > count:
                for weight in optimizer.param_groups.pop()["params"]:
                    optimizer.state.pop(weight, None)

    def _reasons_to_refuse(self, content: Mapping[str, Any], match: state_dicts.Match) -> list[str]:
        if "resume" not in content:
            return ["it was written by model.save"]
        if match.problems:
            return [f"its weights do not fit the module{match.problems}"]
        state, setup = content["resume"], self._fit.setup
        reasons = resume_checks.differences(state["identity"], self._identity)
        epochs_begun = state["fit"]["epoch"] + state["fit"]["is_in_epoch"]
        if epochs_begun > self._fit.length_at(state["fit"]).epochs:
            reasons.append(
                f"it has reached epoch {epochs_begun}, but epochs={self._fit.epochs.stop}"
            )
        groups = compile_arguments.groups_of(setup.optimizer, setup.module)
        stored = compile_arguments.stored_groups(content["compile"]["optimizer"])
        if list(groups) != list(stored) or not all(
            map(self._agree, groups.values(), stored.values())
        ):
            reasons.append("the optimizer has other groups of parameters")
        # After an error in a notebook, the model that made the backup is still there.
        is_same_model = (
            setup.seed == content["progress"]["seed"]
            and setup.main.progress.updates >= content["progress"]["updates"] > 0
            and self._origin["frozen"] == content["frozen"]
        )
        # A fit that was passed over has not left what this one began with.
        if not (is_same_model or (self.finished and self.finished[-1].was_skipped)):
            changes = resume_checks.changes(state["origin"], self._origin)
            reasons += ["other layers are frozen" if n == "frozen" else changes[n] for n in changes]
        return reasons

    def _agree(self, groups: compile_arguments.Groups, stored: compile_arguments.Groups) -> bool:
        """A run goes on sparing the same weights from decay, though a later rule may differ."""
        stored = stored[: len(groups)]  # a callback has added the others
        if self._fit.setup.arguments["weight_decay"] is None or any(None in g for g in stored):
            return groups == stored
        return len(groups) == len(stored) and set().union(*groups) == set().union(*stored)

    def _apply(self, content: Mapping[str, Any], match: state_dicts.Match, is_exact: bool) -> None:
        state, setup = content["resume"], self._fit.setup
        self._fit.synchronise()
        self._restore_module(content)
        setup.follow_changes()  # what has been unfrozen gets its type before its values
        match.load()
        self._fit.frozen.start_again()
        self._restore_optimizer(content)
        for group, changes in zip(setup.optimizer.param_groups, self._changed_since, strict=False):
            group.update(changes)
        setup.load_state_dict(plain.restored(content["progress"]), is_exact)
        for trainer in setup.trainers.values():
            if trainer.rate.function is not None:  # with more epochs, it may be another
                trainer.rate.advance(trainer.progress.updates)
        attributes.load_other_parts(self._model.parts, content)
        self._attributes.load_state_dict(state["attributes"])
        stale = tuple(
            map(prefix, resume_checks.other_validation(state["identity"], self._identity))
        )
        for name, callback in self._callbacks().items():
            if name in state["callbacks"]:
                callback.load_state_dict(plain.restored(state["callbacks"][name]))
            if isinstance(callback, Monitoring) and callback.monitor.startswith(stale):
                callback._forget_best()
        has_tiers = is_exact and "jit" in content["progress"]["runner"]
        self._fit.load_state_dict(plain.restored(state["fit"]), has_tiers)
        # Last, because replaying a stream draws from them.
        generators = (state["python_generator"], plain.restored(state["numpy_generator"]))
        rng.set_host_state(generators)
        for generator, saved in zip(self._generators(), state["torch_generators"], strict=False):
            generator.set_state(saved)

    def _restore_module(self, content: Mapping[str, Any]) -> None:
        parts, state = self._model.parts, content["resume"]
        archives.set_frozen_parts(self._model, content["frozen"])
        self._model.modes.was_trainable = dict(content["was_trainable"])
        for name, buffer in _unsaved_buffers(parts).items():
            if name in state["buffers"]:
                buffer.data = state["buffers"][name].to(buffer, copy=True)
        in_eval_mode = set(state["in_eval_mode"])
        if "" not in in_eval_mode:  # a callback's blanket eval() would have been undone
            for name, layer in parts.module.named_modules():
                layer.training = name not in in_eval_mode
        for name, layer in parts.layers().items():
            layer.training = state["modes"].get(name, layer.training)

    def _restore_optimizer(self, content: Mapping[str, Any]) -> None:
        optimizer, described = self._fit.setup.optimizer, content["compile"]["optimizer"]
        named = compile_arguments.parameters_named(self._model.module)
        for key, groups in compile_arguments.stored_groups(described).items():
            each = optimizers.each_of(optimizer)[key]
            for group, names in zip(each.param_groups, groups, strict=False):
                if None not in names:
                    group["params"] = [named[name] for name in names]
            for names in groups[len(each.param_groups) :]:  # added by a callback
                each.add_param_group({"params": [named[name] for name in names]})
        load_optimizer_state(optimizer, content["optimizer_state_dict"])
