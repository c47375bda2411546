"""Finds this process's place in a group that a launcher has started, and meets the other ranks."""

import contextlib
import os
import re
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import distributed

from ipukeras.compiler_core.distributed.process_groups import WorkerLost, environment, patience
from ipukeras.compiler_core.utils import log

_TORCHRUN = "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"
_SRUN = "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NODELIST"
_LOCAL_RANKS = "LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK"
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers the shells of sbatch and salloc from here
_POLL_SECONDS, _QUIET_SECONDS = 0.05, 10


def _number(name: str) -> int:
    given = os.environ.get(name) or "0"
    if not given.strip().removeprefix("-").isdecimal():
        raise ValueError(f"{name}={given!r} must be a whole number. Correct it, or unset it.")
    return int(given)


def _has_terminal() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty", "rb"):
        return True
    return False


def _is_typed_into_slurm() -> bool:
    """Returns whether this was started by hand in one of Slurm's tasks, and so in no other."""
    if _number("SLURM_STEP_ID") >= _FIRST_SPECIAL_STEP or hasattr(sys, "ps1"):
        return True
    task = _number("SLURM_TASK_PID")
    if "SLURM_PTY_PORT" not in os.environ or _number("SLURM_PROCID") or task == os.getpid():
        return False
    # The tasks of an srun within such a shell inherit its variables, but not its terminal.
    return not task or _has_terminal()


class Launch(NamedTuple):
    """Gives this process's place in a group that `torchrun` or Slurm's `srun` started."""

    rank: int
    size: int
    local_rank: int
    variable: str = "WORLD_SIZE"  # that gave the size

    @classmethod
    def find(cls) -> "Launch | None":
        given = os.environ
        names = next((each for each in (_TORCHRUN, _SRUN) if all(map(given.get, each))), None)
        if names is None or (names is _SRUN and _is_typed_into_slurm()):
            return None
        rank, size = map(_number, names[:2])
        if size <= 1:
            return None
        if not 0 <= rank < size:
            raise ValueError(f"{names[0]}={rank} must be from 0 to below {names[1]}={size}.")
        local = next((_number(name) for name in _LOCAL_RANKS if given.get(name)), rank)
        # Slurm may show each task only its own GPU.
        return cls(rank, size, local % max(torch.cuda.device_count(), 1), names[1])

    def address(self) -> tuple[str, int]:
        """Returns where the ranks meet. Under `srun` that is a port of the job's first node."""
        nodes = re.sub(r"\[(\d+)[^\]]*\]", r"\1", os.environ.get("SLURM_STEP_NODELIST", ""))
        job = _number("SLURM_JOB_ID") * 16 + _number("SLURM_STEP_ID")
        host = os.environ.get("MASTER_ADDR") or nodes.partition(",")[0]
        return host, _number("MASTER_PORT") or 15000 + job % 15000

    @contextlib.contextmanager
    def meeting(self, purpose: str) -> Iterator[distributed.Store]:
        """Gives a store to connect through. The environment may be stale, so waiting is said."""
        (host, port), limit = self.address(), patience()
        others = f"the other ranks of {self.variable}={self.size}, at {host}:{port}"
        advice = (
            f"If this script is to run alone, unset {self.variable}. If the machines cannot reach "
            "each other, check MASTER_ADDR and GLOO_SOCKET_IFNAME."
        )
        waiting = f"rank {self.rank} is waiting for {others}. {advice}"
        notice = threading.Timer(_QUIET_SECONDS, log.logger.warning, [waiting])
        notice.start()
        try:
            with environment({"MASTER_ADDR": host, "MASTER_PORT": str(port)}):
                found = distributed.rendezvous("env://", self.rank, self.size, timeout=limit)
                store = distributed.PrefixStore(f"ipukeras {purpose}", next(found)[0])
            yield distributed.PrefixStore(self.attempt(store), store)
        except (RuntimeError, TimeoutError) as error:
            raise WorkerLost(
                f"Rank {self.rank} could not meet {others}: {error}\n{advice} IPUKERAS_TIMEOUT "
                "sets how long a rank waits."
            ) from error
        finally:
            notice.cancel()

    def attempt(self, store: distributed.Store) -> str:
        """Agrees on a new name for this attempt, since the store outlives a restart."""
        own, deadline = uuid.uuid4().hex, time.monotonic() + patience().total_seconds()
        if self.rank:
            store.set(f"hello {self.rank}", own)
            name = store.get(f"answer {own}").decode()
            store.add(f"joined {name}", 1)
            return name
        while store.add(f"joined {own}", 0) < self.size - 1:
            if time.monotonic() > deadline:
                raise TimeoutError("some have not joined")
            for greeting in store.multi_get([f"hello {rank}" for rank in range(1, self.size)]):
                store.set(f"answer {greeting.decode()}", own)
            time.sleep(_POLL_SECONDS)
        return own
