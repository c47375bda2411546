"""Stands in for the `forward` of some submodules during a step, and leaves no trace."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

Forward = Callable[..., Any]


class _StandIn(functools.partial[Any]):
    """If the pass copies or saves the layer, the copy gets the layer's own `forward`."""

    __wrapped__: Forward  # the layer's own

    def __reduce__(self) -> Any:
        return functools.partial, (self.__wrapped__,)


def forward_by(shortcut: Forward, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Returns `shortcut(layer, x)` or, if that is None, what the layer's class gives."""
    result = shortcut(layer, *args) if len(args) == 1 and not kwargs else None
    return type(layer).forward(layer, *args, **kwargs) if result is None else result


@contextlib.contextmanager
def forwards_replaced(forwards: Mapping[nn.Module, Forward]) -> Iterator[None]:
    own = {module: vars(module).get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            stand_in = _StandIn(forward)
            stand_in.__wrapped__ = module.forward
            vars(module)["forward"] = stand_in
        yield
    finally:
        for module, before in own.items():
            vars(module).pop("forward", None)
            if before is not None:
                vars(module)["forward"] = before
