"""Decides which of torchrun's ranks carry out a method of `Model`, and what the others get."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from ipukeras.callbacks import History
from ipukeras.compiler_core import ScriptCall, log, meta
from ipukeras.engine.training_setup import TrainingSetup

Method = TypeVar("Method", bound=Callable[..., Any])


def _without_model(result: Any) -> Any:
    if not isinstance(result, History):
        return result
    copy = History()
    copy.load_state_dict(result.state_dict())
    copy.set_params(result.params)
    return copy


def _lead(setup: TrainingSetup, work: Callable[[], Any], data: Any, is_optional: bool) -> Any:
    return setup.runner.lead(
        work, ScriptCall(_without_model, setup.parts.tensors, data, is_optional)
    )


def on_the_mesh(method: Method) -> Method:
    """Marks a method that runs steps. Every rank ends it with rank 0's result and weights."""

    @functools.wraps(method)
    def led(model: Any, *args: Any, **kwargs: Any) -> Any:
        model._state.calls += 1
        if (setup := model._state.setup) is None:
            return method(model, *args, **kwargs)
        runner = setup.main.runner
        try:
            if not runner.is_mesh:
                return method(model, *args, **kwargs)
            work = functools.partial(method, model, *args, **kwargs)
            result = _lead(setup, work, args[0] if args else kwargs.get("x"), is_optional=False)
        finally:
            if setup.main.runner is not runner:  # PopTorch's marks have asked for a mesh meanwhile
                setup.runner.give_back_threads()
        if isinstance(result, History):
            model.history = result
        return result

    return cast(Method, led)


def for_every_rank(method: Method) -> Method:
    """Marks a method that loads weights. Rank 0 may call it alone, or all ranks may."""

    @functools.wraps(method)
    def load(model: Any, *args: Any, **kwargs: Any) -> None:
        work, setup = functools.partial(method, model, *args, **kwargs), model._state.setup
        if setup is None or not setup.runner.is_launched:
            work()
        elif not torch.distributed.is_initialized():
            _lead(setup, work, None, is_optional=True)
        # The others may be waiting at a barrier of the script's own, so rank 0 must not wait too.
        elif not setup.runner.is_follower:
            work()
        elif not meta.is_meta(setup.module):
            with log.tolerating("this rank cannot read the weights, so the next call brings them"):
                work()

    return cast(Method, load)


def on_rank_zero(method: Method) -> Method:
    """Marks a method that writes a file. Under torchrun the other ranks skip it."""

    @functools.wraps(method)
    def alone(model: Any, *args: Any, **kwargs: Any) -> Any:
        model._state.calls += 1
        if model._state.setup is None or not model._state.setup.runner.is_follower:
            return method(model, *args, **kwargs)
        return None

    return cast(Method, alone)
