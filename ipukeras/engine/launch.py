"""Which of torchrun's ranks carry out a method of `Model`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ipukeras.callbacks import History

Method = TypeVar("Method", bound=Callable[..., Any])


def _shared(result: Any) -> Any:
    if not isinstance(result, History):
        return result
    copy = History()  # without its model
    copy.load_state_dict(result.state_dict())
    copy.set_params(result.params)
    return copy


def on_the_mesh(method: Method) -> Method:
    """For a method of `Model` that runs steps. Under torchrun every rank gets rank 0's result."""

    @functools.wraps(method)
    def led(model: Any, *args: Any, **kwargs: Any) -> Any:
        if model._state.setup is None:
            return method(model, *args, **kwargs)
        data = args[0] if args else kwargs.get("x")
        result = model._state.setup.lead(lambda: method(model, *args, **kwargs), _shared, data)
        if isinstance(result, History):
            model.history = result
        return result

    return cast(Method, led)


def on_rank_zero(method: Method) -> Method:
    """For a method of `Model` that uses a file. Under torchrun the other ranks skip it."""

    @functools.wraps(method)
    def alone(model: Any, *args: Any, **kwargs: Any) -> Any:
        if model._state.setup is None or not model._state.setup.runner.is_follower:
            return method(model, *args, **kwargs)
        return None

    return cast(Method, alone)
