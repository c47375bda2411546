"""Optimizers by name. They are torch's, with torch's defaults, and LAMB."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn, optim

from ipukeras.compiler_core import LAMB, require_one_of

__all__ = ["LAMB"]

_NAMED: dict[str, Callable[..., optim.Optimizer]] = {
    "sgd": optim.SGD,
    "adam": functools.partial(optim.Adam, fused=True),
    "adamw": functools.partial(optim.AdamW, fused=True),
    "rmsprop": optim.RMSprop,
    "lamb": LAMB,
    "adadelta": optim.Adadelta,
    "adafactor": optim.Adafactor,
    "adagrad": optim.Adagrad,
    "adamax": optim.Adamax,
    "nadam": optim.NAdam,
    "radam": optim.RAdam,
}


def led_by_first_group(optimizer: optim.Optimizer) -> optim.Optimizer:
    """Marks an optimizer of ours, whose groups' rates are only ratios to that of the first."""
    vars(optimizer)["first_group_leads"] = True
    return optimizer


@contextlib.contextmanager
def in_mode(optimizer: optim.Optimizer, mode: str) -> Iterator[None]:
    """A schedule-free optimizer trains at one point and is scored at another, its average."""
    modes: list[Any] = [getattr(optimizer, name, None) for name in ("train", "eval")]
    enter, leave = modes if mode == "train" else reversed(modes)
    if not all(map(callable, modes)):
        yield
        return
    enter()
    try:
        yield
    finally:
        leave()


def build(given: Any, parameters: list[nn.Parameter]) -> optim.Optimizer:
    """Frozen parameters are included, so that `unfreeze` needs no new `compile`."""
    if isinstance(given, str):
        require_one_of("optimizer", given.lower(), _NAMED)
        make = _NAMED[given.lower()]
        can_fuse = all(parameter.is_floating_point() for parameter in parameters)
        # A group may be empty, which lets a module without weights be evaluated.
        return (make if can_fuse else getattr(make, "func", make))([{"params": parameters}])
    optimizer = given(parameters) if callable(given) else given
    if not isinstance(optimizer, optim.Optimizer):
        raise TypeError(
            f"optimizer={given!r} must be a name, a torch optimizer, or a function that makes "
            "one from the parameters."
        )
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is inspect.Parameter.empty:
        raise ValueError(
            f"optimizer={type(optimizer).__name__} evaluates the loss several times an update, "
            "which fit does not support. Choose another optimizer."
        )
    held = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    if parameters and held.isdisjoint(map(id, parameters)):
        raise ValueError(
            "The optimizer holds none of this module's parameters. Make it from "
            "model.module.parameters(), or pass its name."
        )
    return optimizer
