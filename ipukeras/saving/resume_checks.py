"""What tells one `fit` from another, so that a backup resumes only its own."""

import contextlib
import functools
import math
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset, Subset, TensorDataset

from ipukeras import optimizers
from ipukeras.compiler_core import checksum, log, reach, trees
from ipukeras.data import sources
from ipukeras.data.batches import is_array, to_tensor
from ipukeras.engine.compile_options import Role, having
from ipukeras.engine.fit_loop import FitLoop
from ipukeras.engine.training_setup import TrainingSetup
from ipukeras.saving import plain

_LEARNED = (*having(Role.LEARNED), "rows", "batch_size", "steps_per_epoch", "shuffle")
_MOST_BYTES = 2**28  # of an array that is read whole; of a larger one, evenly spaced rows
_BLOCKS, _ROWS_SAMPLED = 16, 16
_NUMPY_TYPES = tuple(np.sctypeDict)
_SPEED_ONLY = ("params", "param_names", "fused", "foreach", "capturable")
# A hash of whole numbers. Of floats, each block's sums, which bear another machine's rounding.
Summary = int | list[float]


def _summary(array: Any) -> Summary:
    rows = array[:: array.nbytes // _MOST_BYTES + 1] if array.ndim else array[None]
    tensor = (to_tensor(rows) if isinstance(rows, np.ndarray) else rows).detach().cpu().to_dense()
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return checksum(tensor)
    sums = []
    for block in tensor.flatten().tensor_split(_BLOCKS):
        values = (block.abs() if block.is_complex() else block).double().nan_to_num(0.0, 0.0, 0.0)
        sums += [values.dot(torch.arange(len(values)).double().sin()).item(), values.norm().item()]
    return sums


def _summaries(tree: Any) -> list[Summary]:
    return [_summary(leaf) for leaf in trees.leaves(tree) if is_array(leaf)]


def _agree(then: Summary | None, now: Summary | None) -> bool:
    if not (isinstance(then, list) and isinstance(now, list)):
        return then == now or None in (then, now)
    blocks = zip(then[::2], now[::2], now[1::2], strict=True)
    return all(math.isclose(first, second, abs_tol=1e-5 * norm) for first, second, norm in blocks)


def _of_dataset(dataset: Any) -> list[Summary | None]:
    """Its length, any indices and labels that it shows, and what repeats of a few rows."""
    found: list[Summary | None] = [len(dataset)]
    for each in sources.wrapped_in(dataset):
        held = each.tensors if isinstance(each, TensorDataset) else []
        names = ("indices",) if isinstance(each, Subset) else ("targets", "labels")
        with contextlib.suppress(TypeError, ValueError):
            listed = [np.asarray(vars(each)[name]) for name in names if name in vars(each)]
            found += _summaries([held, [array for array in listed if array.dtype.kind in "biuf"]])
    sources.tell_epoch(dataset, 0)
    rows = np.linspace(0, len(dataset) - 1, _ROWS_SAMPLED).astype(np.int64)
    reader = sources.BatchReader(dataset, sources.Collator(), [rows], seed=0)
    with log.tolerating("the data set cannot be read by row numbers"):
        first, second = _summaries(reader[0]), _summaries(reader[0])
        found += [one if one == other else None for one, other in zip(first, second, strict=True)]
    return found


def contents(source: sources.Source) -> list[Any]:
    if isinstance(source, sources.ArraySource):
        return _summaries(source.data)
    dataset: Any = getattr(getattr(source, "loader", source), "dataset", None)
    is_indexed = hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)
    return _of_dataset(dataset) if is_indexed else []


def are_same_contents(then: list[Any], now: list[Any]) -> bool:
    return len(then) == len(now) and all(map(_agree, then, now))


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


def identify(fit: FitLoop) -> dict[str, Any]:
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
        "contents": contents(fit.feed.source),
    }
    return plain.storable(identity, "options", lenient=True)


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
    is_same_data = are_same_contents(then.get("contents", now["contents"]), now["contents"])
    return [*found.values(), *([] if is_same_data else ["the data has other values"])]
