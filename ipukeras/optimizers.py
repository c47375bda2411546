"""Optimizers by name. They are torch's, with torch's defaults, and LAMB."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn, optim

from ipukeras import integrations
from ipukeras.compiler_core import LAMB, NO_CONTEXT, listed, require_one_of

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


class Optimizers(dict[str, optim.Optimizer]):
    """Several by name. Whatever reads or sets one's groups can do so with all of theirs."""

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for each in self.values() for group in each.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {name: each.state_dict() for name, each in self.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, each in self.items():
            each.load_state_dict(state[name])


def each_of(optimizer: Any) -> dict[str, optim.Optimizer]:
    """By name, which for a single one is empty."""
    return optimizer if isinstance(optimizer, Optimizers) else {"": optimizer}


def is_decayed(parameter: Tensor) -> bool:
    """Biases and the scales of norms are spared."""
    return nn.parameter.is_lazy(parameter) or parameter.ndim > 1


def decay_groups(
    parameters: Sequence[Tensor], weight_decay: float, spared: Container[Tensor] = frozenset()
) -> list[dict[str, Any]]:
    """Those that decay, and then those that are spared."""
    decayed = dict.fromkeys(each for each in parameters if is_decayed(each) and each not in spared)
    return [
        {"params": list(decayed), "weight_decay": weight_decay},
        {"params": [each for each in parameters if each not in decayed], "weight_decay": 0.0},
    ]


def led_by_first_group(optimizer: optim.Optimizer) -> optim.Optimizer:
    """Marks an optimizer of ours, whose groups' rates are only ratios to that of the first."""
    vars(optimizer)["first_group_leads"] = True
    return optimizer


def in_mode(optimizer: Any, mode: str) -> contextlib.AbstractContextManager[None]:
    """A schedule-free optimizer trains at one point and is scored at another, its average."""
    has_modes = isinstance(optimizer, Optimizers) or hasattr(optimizer, "train")
    return _in_mode(optimizer, mode) if has_modes else NO_CONTEXT


@contextlib.contextmanager
def _in_mode(optimizer: Any, mode: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for each in each_of(optimizer).values():
            modes: list[Any] = [getattr(each, name, None) for name in ("train", "eval")]
            enter, leave = modes if mode == "train" else reversed(modes)
            if all(map(callable, modes)):
                enter()
                stack.callback(leave)
        yield


def build_several(
    given: Mapping[Any, Any], module: nn.Module, parameters: list[nn.Parameter]
) -> Optimizers:
    """A name or a function gets the parameters of the submodule that its key names."""
    if not given or not all(isinstance(key, str) and key for key in given):
        raise ValueError(f"optimizer={given!r} must map names, as strings, to optimizers.")
    parts, built = dict(module.named_modules(remove_duplicate=False)), Optimizers()
    for key, each in given.items():
        if key not in parts and isinstance(each, str) and len(given) > 1:
            raise ValueError(
                f"optimizer: {key!r} names no submodule, so it is unclear what {each!r} should "
                f"train. Use a key among {listed(dict(module.named_children()))}, or give an "
                "optimizer object."
            )
        is_made = key in parts and not isinstance(each, optim.Optimizer)
        built[key] = build(each, list(parts[key].parameters()) if is_made else parameters)
    if len(set(map(id, built.values()))) < len(built):
        raise ValueError("optimizer holds one object under two names. Give it once.")
    return built


def build(given: Any, parameters: list[nn.Parameter]) -> optim.Optimizer:
    """Frozen parameters are included, so that `unfreeze` needs no new `compile`."""
    if isinstance(given, str):
        require_one_of("optimizer", given.lower(), _NAMED)
        make = _NAMED[given.lower()]
        can_fuse = all(parameter.is_floating_point() for parameter in parameters)
        # A group may be empty, which lets a module without weights be evaluated.
        return (make if can_fuse else getattr(make, "func", make))([{"params": parameters}])
    optimizer = integrations.bare_optimizer(given(parameters) if callable(given) else given)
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
