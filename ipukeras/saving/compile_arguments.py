"""The arguments of `compile` as plain data. Only classes from fixed lists are ever rebuilt."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn, optim
from torch.optim import lr_scheduler

from ipukeras import optimizers, schedules
from ipukeras.engine.compile_options import Role, having
from ipukeras.engine.training_setup import TrainingSetup
from ipukeras.saving import plain
from ipukeras.saving.state_dicts import bare_name

_KIND = "ipukeras.kind"
# Their state holds functions or other schedulers.
_OPEN_SCHEDULERS = ("LambdaLR", "MultiplicativeLR", "CyclicLR", "SequentialLR", "ChainedScheduler")


def _classes(module: Any, base: type) -> dict[str, type]:
    members = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    return {n: c for n, c in members.items() if isinstance(c, type) and issubclass(c, base)}


_OPTIMIZERS = _classes(optim, optim.Optimizer) | _classes(optimizers, optim.Optimizer)
_LOSSES = {name: kind for name, kind in _classes(nn, nn.Module).items() if name.endswith("Loss")}
_SCHEDULES = _classes(schedules, object)
_SCHEDULERS = {
    name: kind
    for name, kind in _classes(lr_scheduler, lr_scheduler.LRScheduler).items()
    if name not in _OPEN_SCHEDULERS
}


def _is_among(value: Any, known: Mapping[str, type]) -> bool:
    return known.get(type(value).__name__) is type(value)


def _record(kind: str, value: Any, state: Any) -> dict[str, Any]:
    return {_KIND: kind, "class": type(value).__name__, "state": plain.storable(state, kind)}


def _loss_arguments(loss: nn.Module) -> dict[str, Any]:
    names = inspect.signature(type(loss)).parameters.keys() - {"size_average", "reduce"}
    if any(True for _ in loss.parameters()) or not all(hasattr(loss, name) for name in names):
        raise TypeError("the loss cannot be made again from its attributes")
    return {name: getattr(loss, name) for name in names}


def _encode(value: Any) -> Any:
    """Raises `TypeError` for what needs the user's code."""
    if isinstance(value, (list, tuple)):
        return [_encode(item) for item in value]
    if isinstance(value, Mapping):
        return {plain.storable(key, "a key"): _encode(item) for key, item in value.items()}
    if isinstance(value, type) and issubclass(value, nn.Module):
        return {_KIND: "layer", "class": value.__name__}
    if _is_among(value, _LOSSES):
        return _record("loss", value, _loss_arguments(value))
    if _is_among(value, _SCHEDULES):
        return _record("schedule", value, dataclasses.asdict(value))
    if _is_among(value, _SCHEDULERS):
        return _record("scheduler", value, value.state_dict())
    return plain.storable(value, "a setting")


def names_among(metrics: Any, keeps: Callable[[str], bool] = bool) -> Any:
    """Returns the metrics that are given by a name which it `keeps`, in their nesting."""
    if isinstance(metrics, Mapping):
        return {key: names for key, each in metrics.items() if (names := names_among(each, keeps))}
    if isinstance(metrics, list | tuple):
        return [names for each in metrics if (names := names_among(each, keeps)) is not None]
    return metrics if isinstance(metrics, str) and keeps(metrics) else None


Groups = list[list[str | None]]  # of parameters' names. None stands for one outside the module


def groups_of(optimizer: Any, module: nn.Module) -> dict[str, Groups]:
    """For each optimizer, as `optimizers.each_of` names them."""
    names = {weight: bare_name(name, module) for name, weight in module.named_parameters()}
    return {
        key: [[names.get(weight) for weight in group["params"]] for group in each.param_groups]
        for key, each in optimizers.each_of(optimizer).items()
    }


def stored_groups(described: Mapping[str, Any]) -> dict[str, Groups]:
    return {key: each["groups"] for key, each in described.get("each", {"": described}).items()}


def parameters_named(module: nn.Module) -> dict[str | None, Tensor]:
    return {bare_name(n, module): p for n, p in module.named_parameters(remove_duplicate=False)}


def describe(setup: TrainingSetup) -> dict[str, Any]:
    """`arguments` holds what can be rebuilt, and `code` the names of what cannot."""
    arguments, code, labels = {}, {}, setup.options()
    for name, value in setup.arguments.items():
        # The optimizer's groups hold the weight decay.
        if name not in (*having(Role.MACHINE), "seed", "optimizer", "weight_decay", "device"):
            try:
                arguments[name] = _encode(value)
            except TypeError:
                code[name] = labels[name]
    if "metrics" in code and (names := names_among(setup.arguments["metrics"])):
        arguments["metrics"] = names
    arguments["device"] = "cpu" if labels["device"] == "cpu" else "auto"
    described = {}
    for key, groups in groups_of(setup.optimizer, setup.module).items():
        optimizer = setup.trainers[key].optimizer
        if not _is_among(optimizer, _OPTIMIZERS) or any(None in names for names in groups):
            code["optimizer"] = type(setup.optimizer).__name__
        defaults = plain.storable(optimizer.defaults, "optimizer.defaults", lenient=True)
        described[key] = {"class": type(optimizer).__name__, "defaults": defaults, "groups": groups}
    code |= dict.fromkeys(setup.owner.overridden, type(setup.owner.model).__name__)
    return {
        "arguments": arguments,
        "code": code,
        "optimizer": described.get("") or {"each": described},
    }


def build_optimizer(described: Mapping[str, Any], module: nn.Module) -> Any:
    if "each" in described:
        each = described["each"].items()
        return optimizers.Optimizers({key: build_optimizer(one, module) for key, one in each})
    kind, named = _OPTIMIZERS[described["class"]], parameters_named(module)
    accepted = inspect.signature(kind).parameters
    options = {name: value for name, value in described["defaults"].items() if name in accepted}
    return kind([{"params": [named[n] for n in names]} for names in described["groups"]], **options)


def decode(value: Any, module: nn.Module, optimizer: Any) -> Any:
    if isinstance(value, list):
        return [decode(item, module, optimizer) for item in value]
    if not isinstance(value, dict):
        return value
    if _KIND not in value:
        each = optimizers.each_of(optimizer)  # a dict of schedulers has their names
        return {key: decode(item, module, each.get(key, optimizer)) for key, item in value.items()}
    kind, name = value[_KIND], value["class"]
    if kind == "layer":
        return {c.__name__: c for layer in module.modules() for c in type(layer).__mro__}[name]
    if kind == "scheduler":
        scheduler: Any = object.__new__(_SCHEDULERS[name])
        scheduler.optimizer = optimizer
        scheduler.load_state_dict(plain.restored(value["state"]))
        return scheduler
    return {"loss": _LOSSES, "schedule": _SCHEDULES}[kind][name](**value["state"])
