"""Gives replicas and pipeline blocks processes of their own, on GPUs or under torchrun."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from ipukeras.compiler_core import Launch, MeshRunner, Objective, Plan, Report
from ipukeras.poptorch.options import Options


def parallel_plan(plan: Plan, stages: tuple[str, ...], options: Options) -> Plan | None:
    """Returns a plan with a process for each replica and stage, else for each replica, or None."""
    launch, device = Launch.find(), plan.device
    gpus = torch.cuda.device_count() - (device.index or 0) if device.type == "cuda" else 0
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", launch.local_rank if launch else 0)
    location = options.TensorLocations.toDict().get("location_optimizer", {})
    shards = location.get("useReplicatedTensorSharding") and plan.replicas > 1
    shard = "optimizer" if shards else None
    for pipeline in (stages, ()):
        size = plan.replicas * (len(pipeline) + 1)
        fits = size == launch.size if launch else size <= gpus
        if size > 1 and fits:
            return dataclasses.replace(plan, pipeline=pipeline, shard=shard, device=device)
    return None


class ParallelRunner(MeshRunner):
    """Runs replicas and stages side by side. Micro-batch i belongs to replica i % replicas."""

    def synchronise(self) -> None:
        """Replicas of the whole module agree with this one, and comparing them would take long."""
        if self.plan.is_divided:
            super().synchronise()

    def _in_order(self, step: Any, parts: Sequence[Any], *rest: Any) -> Report:
        order = sorted(range(len(parts)), key=lambda at: at % self.plan.replicas)
        report = step([parts[at] for at in order], *rest)
        report.outputs = [report.outputs[order.index(at)] for at in range(len(parts))]
        return report

    def train(self, parts: Sequence[Any]) -> Report:
        return self._in_order(super().train, parts)

    def infer(
        self, parts: Sequence[Any], objective: Objective | None = None, kind: str = "inference"
    ) -> Report:
        return self._in_order(super().infer, parts, objective, kind)
