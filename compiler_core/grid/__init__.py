"""Replicas and pipeline stages in processes of their own, on torch.distributed.

The caller is rank 0. It sends the other ranks one request at a time (`team`, `worker`), and each
rank does its share of a step (`member`). A pipeline is the trace of `step.micro_step` (`tracing`),
cut into a forward and a backward piece for each stage (`splitting`, `stage`).
"""

from ipukeras.compiler_core.grid.layout import check_stage_names
from ipukeras.compiler_core.grid.mesh import Launch, WorkerLost
from ipukeras.compiler_core.grid.reading import can_be_sent
from ipukeras.compiler_core.grid.remote import Remote
from ipukeras.compiler_core.grid.runner import GridRunner

__all__ = [
    "GridRunner",
    "Launch",
    "Remote",
    "WorkerLost",
    "can_be_sent",
    "check_stage_names",
]
