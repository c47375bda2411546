"""This is `horovod.torch` in a group of one, where every collective returns what it is given."""

import os
from typing import Any

Average, Sum, Min, Max = "Average", "Sum", "Min", "Max"


def init() -> None:
    if int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1)) > 1:
        raise RuntimeError("Horovod is served for one process only. Install it, or use torchrun.")


def rank() -> int:
    return 0


def size() -> int:
    return 1


def allreduce(tensor: Any, *_: Any, **__: Any) -> Any:
    return tensor.clone()


def broadcast_object(obj: Any, *_: Any, **__: Any) -> Any:
    return obj


def broadcast_parameters(params: Any, root_rank: int) -> None:
    """Does nothing, since the parameters are rank 0's already."""


local_rank, local_size, allgather, broadcast = rank, size, allreduce, allreduce
broadcast_optimizer_state = broadcast_parameters
