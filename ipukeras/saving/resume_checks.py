"""What tells one `fit` from another, so that a backup resumes only its own."""

import functools
import types
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from ipukeras import optimizers
from ipukeras.compiler_core import reach
from ipukeras.data import Source
from ipukeras.engine.compile_options import Role, having
from ipukeras.engine.fit_loop import FitLoop
from ipukeras.engine.training_setup import TrainingSetup
from ipukeras.saving import fingerprints, plain

_LEARNED = (*having(Role.LEARNED), "rows", "batch_size", "steps_per_epoch", "shuffle")
_NUMPY_TYPES = tuple(np.sctypeDict)
_SPEED_ONLY = ("params", "param_names", "fused", "foreach", "capturable")


def _numbers_in(value: Any, depth: int = 3) -> Any:
    """The settings of a loss: its numbers and small tensors, a few objects deep."""
    if isinstance(value, int | float):
        return value
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        return (
            [float(f"{n:.4g}") for n in value.flatten().tolist()] if value.numel() < 1000 else None
        )
    if not depth:
        return None
    if isinstance(value, types.FunctionType):
        cells = reach.closure_of(value)
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        held = (*value.__code__.co_consts, *(value.__defaults__ or ()), *cells, *named)
        return [each for each in held if type(each) is float]
    if isinstance(value, functools.partial):
        value = {"func": value.func, **value.keywords}
    elif isinstance(value, list | tuple):
        value = dict(enumerate(value[:100]))
    elif not isinstance(value, Mapping):
        buffers = dict(value.named_buffers(recurse=False)) if isinstance(value, nn.Module) else {}
        value = getattr(value, "__dict__", {}) | buffers
    items = ((str(key), each) for key, each in value.items() if key != "training")
    found = {key: _numbers_in(each, depth - 1) for key, each in items if not key.startswith("_")}
    return {key: each for key, each in found.items() if each not in (None, {}, [])}


def settings(setup: TrainingSetup) -> dict[str, Any]:
    """What the script has chosen in the optimizer's groups, the loss and the layers."""
    found = {"the settings of the loss": _numbers_in(setup.arguments["loss"])}
    for key, trainer in setup.trainers.items():
        for number, group in enumerate(trainer.optimizer.param_groups):
            place = f"group {number} of {key!r}" if key else f"group {number}"
            for name, value in group.items():
                if name not in _SPEED_ONLY and isinstance(value, float | tuple):
                    found[f"the {name} of {place}"] = value
            rate = trainer.rate.rates[number]
            if rate is not None and trainer.rate.function:  # which may follow the run's length
                found[f"the lr of {place}"] = round(rate / (trainer.rate.value or 1), 9)
            elif isinstance(group.get("lr"), Tensor):
                found[f"the lr of {place}"] = rate
    own = setup.owner.attributes().items()
    found |= {f"self.{name}": value for name, value in own if type(value) is float}
    for prefix, layer in setup.module.named_modules():
        if type(layer).__module__.startswith("torch.nn.modules"):
            found[prefix or "the module"] = type(layer).__name__.removeprefix("Lazy")
        for name, value in vars(layer).items():
            if type(value) is float and not name.startswith("_"):
                found[f"{prefix}.{name}".lstrip(".")] = value
    return found


def _share(source: Source, steps: Any) -> list[fingerprints.Summary]:
    """Tells how much of a pass an epoch reads: 0 for all of it."""
    is_whole = not steps or (source.steps is not None and steps >= source.steps)
    return [0 if is_whole else steps * (source.batch_size or 1)]


def identify(fit: FitLoop, is_first_fit: bool) -> dict[str, Any]:
    held_out = fit.validation.sources if fit.validation else {}
    for source in (fit.feed.source, *held_out.values()):
        fingerprints.measure_first_pass(source)
    options = fit.options()
    learned = {name: options.get(name) for name in _LEARNED}
    learned["the overridden methods"] = fit.setup.owner.overridden
    for key, optimizer in optimizers.each_of(fit.setup.optimizer).items():
        title = f"optimizer {key!r}" if key else "optimizer"
        learned[title] = type(optimizer).__name__
        for name, value in optimizer.defaults.items():
            if isinstance(value, (int, float, tuple)) and name not in _SPEED_ONLY:
                learned[f"the {title}'s {name}"] = value
    identity = {
        "learned": learned,
        "executed": {name: options.get(name) for name in having(Role.EXECUTED)},
        "epochs": fit.epochs.stop,
    }
    training = fingerprints.of(fit.feed.source, is_first_fit)
    # They say how much each row counts, as sample weights do.
    class_weights = sorted((fit.feed.source.normaliser.class_weight or {}).items())
    training["class weights"] = [zlib.crc32(repr(class_weights).encode())]
    validation = {name: fingerprints.of(each, is_first_fit) for name, each in held_out.items()}
    for name, source in held_out.items():
        validation[name]["share"] = _share(source, fit.validation and fit.validation.steps)
    if not held_out:  # so that the training rows are those that are scored
        training["share"] = _share(fit.feed.source, fit.feed.steps)
    data = {"training": training, "validation": validation}
    return plain.storable(identity, "options", lenient=True) | data


def other_validation(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Returns the keys of the validation sets whose rows differ."""
    old, new = then.get("validation", {}), now["validation"]
    return [name for name in new if not fingerprints.agree(old.get(name, {}), new[name])]


def other_data(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Names the sets whose rows differ. Earlier releases stored less, or nothing."""
    old = then.get("training") or {key: then[key] for key in then.keys() & {"contents"}}
    held_out = [f"validation data {name}".strip() for name in other_validation(then, now)]
    return held_out if fingerprints.agree(old, now["training"]) else ["data", *held_out]


def changes(then: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    names = [name for name in then if name in now and repr(then[name]) != repr(now[name])]
    # Of a NumPy number, the first backups of format 2 have only the name of its type.
    names = [n for n in names if not (type(now[n]) in (int, float) and then[n] in _NUMPY_TYPES)]
    return {name: f"{name} was {then[name]!r} and is now {now[name]!r}" for name in names}


def differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Those that make it another `fit`."""
    found = changes(then["learned"], now["learned"])
    are_schedules = all(isinstance(each["learned"]["learning_rate"], str) for each in (then, now))
    if are_schedules and then["epochs"] != now["epochs"]:  # a schedule follows the run's length
        found.pop("learning_rate", None)
    other = other_data(then, now)
    if now["training"]["contents"] and "data" not in other:  # a stream may be another fold's
        other = []
    return [*found.values(), *(f"the {name} has other values" for name in other)]
