"""Decides which processes run a plan: this one, workers of our own, or those of torchrun."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from ipukeras.callbacks import History
from ipukeras.compiler_core import GridRunner, Launch, LocalRunner, Objective, Plan, Runner, say

Method = TypeVar("Method", bound=Callable[..., Any])


def with_replicas(plan: Plan, given: int | None) -> Plan:
    """`replicas=None` is one, or under torchrun as many as fill its group."""
    launch = Launch.find()
    filling = max(launch.size // plan.stages, 1) if launch else 1
    plan = dataclasses.replace(plan, replicas=filling if given is None else given)
    size = plan.replicas * plan.stages
    if launch and size not in (1, launch.size):
        raise ValueError(
            f"replicas={given} with {plan.stages} stage(s) cannot fill torchrun's {launch.size} "
            "processes. Their number must be replicas x stages."
        )
    return plan


def _why_folded(plan: Plan) -> str | None:
    if os.name != "posix":
        return "workers need Linux or macOS"
    found = torch.cuda.device_count() - plan.device.index if plan.device.type == "cuda" else None
    if found is not None and found < plan.replicas * plan.stages:
        return f"only {found} GPU(s) are there from {plan.device} on"
    return None


def make_runner(objective: Objective, optimizer: torch.optim.Optimizer, plan: Plan) -> Runner:
    size, launch = plan.replicas * plan.stages, Launch.find()
    if size > 1 and (launch or (reason := _why_folded(plan)) is None):
        return GridRunner(objective.module, objective, optimizer, plan, launch=launch)
    if size > 1:
        say(f"the {size} places of the grid take turns in this process, as {reason}")
    return LocalRunner(objective.module, objective, optimizer, plan)


def is_follower(runner: Runner) -> bool:
    """Whether this process is one of torchrun's other than the first."""
    return isinstance(runner, GridRunner) and runner.is_follower


def _shared(result: Any) -> Any:
    if not isinstance(result, History):
        return result
    copy = History()  # without its model
    copy.load_state_dict(result.state_dict())
    copy.set_params(result.params)
    return copy


def on_the_grid(method: Method) -> Method:
    """For a method of `Model` that runs steps. Under torchrun every rank gets rank 0's result."""

    @functools.wraps(method)
    def led(model: Any, *args: Any, **kwargs: Any) -> Any:
        if model._configuration is None:
            return method(model, *args, **kwargs)
        result = model._configuration.lead(lambda: method(model, *args, **kwargs), _shared)
        if isinstance(result, History):
            model.history = result
        return result

    return cast(Method, led)


def on_rank_zero(method: Method) -> Method:
    """For a method of `Model` that uses a file. Under torchrun the other ranks skip it."""

    @functools.wraps(method)
    def alone(model: Any, *args: Any, **kwargs: Any) -> Any:
        if model._configuration is None or not is_follower(model._configuration.runner):
            return method(model, *args, **kwargs)
        return None

    return cast(Method, alone)
