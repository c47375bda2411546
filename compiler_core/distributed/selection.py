"""Decides which processes run a plan: this one, workers of our own, or those of torchrun."""

import dataclasses
import os

import torch

from ipukeras.compiler_core.distributed.launch import Launch
from ipukeras.compiler_core.distributed.runner import MeshRunner
from ipukeras.compiler_core.objective import Objective
from ipukeras.compiler_core.plan import Plan
from ipukeras.compiler_core.runners.base import Runner
from ipukeras.compiler_core.runners.cuda import CudaRunner
from ipukeras.compiler_core.runners.local import LocalRunner
from ipukeras.compiler_core.utils.log import say


def with_replicas(plan: Plan, given: int | None, is_meta: bool = False) -> Plan:
    """Returns `plan` with its replicas. None means one, or as many as fill torchrun's group.

    A module that `is_meta` may be too large for the first GPU, so it never goes there whole.
    """
    launch = Launch.find()
    filling = max(launch.size // plan.stages, 1) if launch else 1
    plan = dataclasses.replace(plan, replicas=filling if given is None else given)
    size = plan.replicas * plan.stages
    if launch and size not in (1, launch.size):
        raise ValueError(
            f"replicas={given} with {plan.stages} stage(s) cannot fill torchrun's {launch.size} "
            "processes. Their number must be replicas x stages."
        )
    if plan.shard and plan.replicas == 1:
        raise ValueError(
            f"shard={plan.shard!r} divides among the replicas, but there is only one. Set "
            "replicas, or start the script with torchrun."
        )
    is_large = is_meta and plan.stages > 1 and plan.device.type == "cuda"
    stays_on_host = plan.shard == "weights" or is_large
    if stays_on_host and not plan.sharded_on and (launch or not _why_folded(plan)):
        return dataclasses.replace(plan, device=torch.device("cpu"), sharded_on=plan.device)
    return plan


def _why_folded(plan: Plan) -> str | None:
    if os.name != "posix":
        return "workers need Linux or macOS"
    if plan.device.type == "mps":
        return "there is only one such device"
    found = torch.cuda.device_count() - plan.device.index if plan.device.type == "cuda" else None
    if found is not None and found < plan.replicas * plan.stages:
        return f"only {found} GPU(s) are there from {plan.device} on"
    return None


def make_runner(
    objective: Objective, optimizer: torch.optim.Optimizer | None, plan: Plan
) -> Runner:
    size, launch = plan.replicas * plan.stages, Launch.find()
    if size > 1 and (launch or (reason := _why_folded(plan)) is None):
        return MeshRunner(objective.module, objective, optimizer, plan, launch=launch)
    if size > 1:
        say(f"the {size} places of the mesh take turns in this process, as {reason}")
    if plan.device.type == "cuda" and plan.jit_compile is not True:
        return CudaRunner(objective.module, objective, optimizer, plan)
    runner = LocalRunner(objective.module, objective, optimizer, plan)
    runner.rebinds_buffers = True
    return runner


def replanned(runner: Runner, plan: Plan) -> Runner:
    """Returns the runner itself if it can run `plan`, or else one that takes over from it."""
    if runner.is_mesh == (plan.replicas * plan.stages > 1):
        runner.plan = plan
    elif plan != runner.plan:
        runner.close()
        old, runner = runner, make_runner(runner.objective, runner.optimizer, plan)
        runner.progress, runner.kernels = old.progress, old.kernels
        runner.load_state_dict(old.state_dict())
    return runner
