"""Divides a step among the ranks, and joins their replies."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ipukeras.compiler_core.distributed import remote_batches
from ipukeras.compiler_core.distributed.messages import Reply, StepRequest
from ipukeras.compiler_core.distributed.split_cache import Entry
from ipukeras.compiler_core.distributed.topology import Mesh
from ipukeras.compiler_core.objective import Report
from ipukeras.compiler_core.plan import Plan
from ipukeras.compiler_core.utils import trees


def divide(
    request: StepRequest, parts: Sequence[Any], entries: Sequence[Entry], mesh: Mesh, plan: Plan
) -> list[StepRequest]:
    """For each rank. In a pipeline, `entries` hold the split step of each part."""
    requests = []
    for replica in range(mesh.replicas):
        numbers = mesh.share(replica, len(parts))
        theirs = [trees.flatten(parts[n])[0] if entries else parts[n] for n in numbers]
        common = dataclasses.replace(request, numbers=numbers)
        if plan.shard == "weights" and len(numbers) < len(mesh.share(0, len(parts))):
            common.fillers = remote_batches.for_replica((theirs or parts)[-1:], replica)
        if entries:
            common.programs = [entries[number].key for number in numbers]
        for at in range(mesh.stages):
            requests.append(dataclasses.replace(common))
            if at == 0:
                requests[-1].parts = remote_batches.for_replica(theirs, replica)
    return requests


def join(replies: Mapping[int, Reply], request: StepRequest, entries: Sequence[Entry]) -> Report:
    reports = [replies[rank].report for rank in sorted(replies)]
    assert reports[0] is not None
    total = dataclasses.replace(reports[0], loss=0.0, sums={}, denominators=request.denominators)
    for report in filter(None, reports):
        total.loss += report.loss
        for name, number in report.sums.items():
            total.sums[name] = total.sums.get(name, 0.0) + number
    if not entries:
        outputs = {n: output for reply in replies.values() for n, output in reply.outputs.items()}
        total.outputs = [outputs[number] for number in range(request.count)]
        return total
    leaves: list[dict[int, Tensor]] = [{} for _ in entries]
    for reply in replies.values():
        for number, found in reply.outputs.items():
            leaves[number] |= found
    total.outputs = [
        trees.unflatten((found[at] for at in sorted(found)), entry.split.outputs)
        for found, entry in zip(leaves, entries, strict=True)
    ]
    return total
