"""What tells one `fit` from another, so that a backup resumes only its own."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ipukeras.compiler_core import trees
from ipukeras.data.sources import ArraySource, Source
from ipukeras.engine.compile_options import Role, having
from ipukeras.engine.fit_loop import FitLoop
from ipukeras.saving import plain

_LEARNED = (*having(Role.LEARNED), "rows", "batch_size", "steps_per_epoch", "shuffle")
_ROWS_SAMPLED = 32


def _sample(source: Source) -> list[float]:
    """Sums over a few rows of arrays. Unlike a hash, they bear another machine's rounding."""
    if not isinstance(source, ArraySource):
        return []
    rows = np.linspace(0, source.rows - 1, _ROWS_SAMPLED).astype(np.int64)
    sums = []
    for tensor in trees.flatten(source.read(rows))[0]:
        values = tensor.cpu().abs() if tensor.is_complex() else tensor.cpu()
        values = values.double().flatten().nan_to_num(0.0, 0.0, 0.0)
        factors = torch.arange(len(values), dtype=torch.float64).sin()
        sums.append(values.dot(factors).item())
    return sums


def identify(fit: FitLoop) -> dict[str, Any]:
    options, optimizer = fit.options(), fit.setup.optimizer
    learned = {name: options.get(name) for name in _LEARNED}
    learned["optimizer"] = type(optimizer).__name__
    for name, value in optimizer.defaults.items():
        if isinstance(value, (int, float, tuple)) and name not in ("fused", "foreach"):
            learned[f"the optimizer's {name}"] = value
    identity = {
        "learned": learned,
        "executed": {name: options.get(name) for name in having(Role.EXECUTED)},
        "epochs": fit.epochs.stop,
        "data": _sample(fit.feed.source),
    }
    return plain.storable(identity, "options", lenient=True)


def changes(then: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    names = [name for name in then if name in now and then[name] != now[name]]
    return {name: f"{name} was {then[name]!r} and is now {now[name]!r}" for name in names}


def differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Those that make it another `fit`."""
    found = changes(then["learned"], now["learned"])
    are_schedules = all(isinstance(each["learned"]["learning_rate"], str) for each in (then, now))
    if are_schedules and then["epochs"] != now["epochs"]:  # a schedule follows the run's length
        found.pop("learning_rate", None)
    is_same_data = len(then["data"]) == len(now["data"]) and all(
        math.isclose(*pair, rel_tol=1e-4, abs_tol=1e-4)
        for pair in zip(then["data"], now["data"], strict=True)
    )
    return [*found.values(), *([] if is_same_data else ["the data has other values"])]
