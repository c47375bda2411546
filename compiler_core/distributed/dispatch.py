"""Divides a step among the ranks, and joins their replies."""

import bisect
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ipukeras.compiler_core.distributed.messages import Reply, StepRequest
from ipukeras.compiler_core.distributed.split_cache import Entry
from ipukeras.compiler_core.distributed.topology import Mesh
from ipukeras.compiler_core.objective import Report
from ipukeras.compiler_core.runners.base import HeldPart
from ipukeras.compiler_core.utils import trees


def divide(
    request: StepRequest, parts: Sequence[Any], entries: Sequence[Entry], mesh: Mesh, filler: Any
) -> list[StepRequest]:
    """Returns the request for each rank. In a pipeline, `entries` hold each part's split step.

    A replica that has fewer parts than another runs `filler` in their place, unless that is None.
    """
    are_held = isinstance(parts[0], HeldPart)
    if are_held:
        owners = [part.replica for part in parts]
        edges = [bisect.bisect_left(owners, replica) for replica in range(mesh.replicas + 1)]
        runs = [range(*pair) for pair in itertools.pairwise(edges)]
    else:
        runs = [mesh.micro_batches_of(replica, len(parts)) for replica in range(mesh.replicas)]
    requests = []
    for numbers in runs:
        later = dataclasses.replace(request, numbers=numbers, parts=[])
        if filler is not None:
            later.fillers = [filler] * (max(map(len, runs)) - len(numbers))
        if entries:
            later.programs = [entries[number].key for number in numbers]
        theirs = [trees.flatten(parts[n])[0] if entries else parts[n] for n in numbers]
        first = dataclasses.replace(later, parts=None if are_held else theirs)
        requests += [first, *[later] * (mesh.stages - 1)]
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
