"""Divides a step among the ranks, and joins their replies."""

import bisect
import collections
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from ipukeras.compiler_core.distributed.messages import Reply, StepRequest
from ipukeras.compiler_core.distributed.split_cache import Entry
from ipukeras.compiler_core.distributed.topology import Mesh
from ipukeras.compiler_core.objective import Report, add_numbers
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
    total = dataclasses.replace(
        reports[0], loss=0.0, sums={}, denominators=request.denominators, outputs=[]
    )
    for report in reports:
        total.loss += report.loss
        add_numbers(total.sums, report.sums)  # type: ignore[arg-type]
    for number in range(request.count):
        found = [each.outputs[number] for each in reports if each.outputs[number] is not None]
        if entries:  # each stage has some of the tensors, by position
            tensors = collections.ChainMap(*found)
            in_order = (tensors[at] for at in sorted(tensors))
            found = [trees.unflatten(in_order, entries[number].split.outputs)]
        total.outputs.append(found[0] if found else None)
    return total
