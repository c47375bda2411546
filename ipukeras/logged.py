"""`log`: values that the user's code adds to the logs, as means over rows."""

import contextlib
import threading
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core import Number, Numbers, assigned, waits

_TOTAL, _COUNT = "logged total/", "logged count/"  # how their names begin among a step's sums
Entry = tuple[str, Tensor, Number | None]  # a name, a mean, and its weight if that is not the rows


class _Active(threading.local):
    # None between passes too. That is when guards are made and checked, so they see no effect.
    entries: list[Entry] | None = None


active = _Active()


def log(name: str, value: Any) -> None:
    """Adds the mean of `value` to the logs, averaged over the epoch's rows.

    Call it in `forward`, a loss or a step. Outside `fit` and `evaluate` it does nothing.

    Args:
        name: Its key in the logs.
        value: A number or a tensor.

    Example:
        def loss(output, target):
            ik.log("confidence", output.softmax(1).amax(1))
            return nn.functional.cross_entropy(output, target)
    """
    log_weighted(name, value, None)


def log_weighted(name: str, value: Any, weight: Number | None) -> None:
    if not isinstance(name, str) or not name.strip():
        raise TypeError(f"A name in the logs must be a string, but is {name!r}.")
    if value is None or isinstance(value, (str, dict)):
        raise TypeError(f"{name!r} is {value!r}, but the logs take numbers and tensors.")
    value = value.detach() if isinstance(value, Tensor) else value
    dtype = waits.widest(value.device) if isinstance(value, Tensor) else torch.float64
    mean = torch.as_tensor(value, dtype=dtype).mean()
    if active.entries is not None:
        active.entries.append((name, mean, weight))


def collected_in(entries: list[Entry] | None) -> contextlib.AbstractContextManager[None]:
    return assigned(active, entries=entries)


def as_sums(entries: list[Entry], rows: int) -> Numbers:
    sums: Numbers = {}
    for name, mean, weight in entries:
        count = rows if weight is None else weight
        sums[_TOTAL + name] = sums.get(_TOTAL + name, 0.0) + mean * count
        sums[_COUNT + name] = sums.get(_COUNT + name, 0.0) + count
    return sums


def among(sums: Mapping[str, float]) -> dict[str, float]:
    return {key: number for key, number in sums.items() if key.startswith((_TOTAL, _COUNT))}


def means(sums: Mapping[str, float]) -> dict[str, float]:
    found = {}
    for key, total in sums.items():
        if key.startswith(_TOTAL):
            name = key.removeprefix(_TOTAL)
            found[name] = total / (sums[_COUNT + name] or 1)
    return found
