"""Replicas and pipeline stages in processes of their own, on torch.distributed.

The caller is rank 0. It sends the other ranks one request at a time (`team`, `worker`), and each
rank does its share of a step (`member`). A pipeline is the trace of `step.micro_step` (`tracing`),
cut into a forward and a backward piece for each stage (`splitting`, `stage`).
"""

from ipukeras.compiler_core.distributed.process_groups import Launch, WorkerLost
from ipukeras.compiler_core.distributed.remote_batches import Remote
from ipukeras.compiler_core.distributed.remote_reading import can_be_sent
from ipukeras.compiler_core.distributed.runner import GridRunner
from ipukeras.compiler_core.distributed.topology import check_stage_names

__all__ = [
    "GridRunner",
    "Launch",
    "Remote",
    "WorkerLost",
    "can_be_sent",
    "check_stage_names",
]
