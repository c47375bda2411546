"""Runs a worker that we have started, which answers requests until rank 0 is gone."""

import os
import signal
import sys
import threading
import time
import traceback
from typing import Any

import torch
from torch import distributed

from ipukeras.compiler_core.distributed.calls import serve
from ipukeras.compiler_core.distributed.process_groups import ProcessGroups, WorkerLost

_SECONDS_OF_GRACE = 20


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os.killpg(os.getpid(), signal.SIGKILL)  # this process and its loaders


def _end_soon(number: int, frame: Any) -> None:
    """A scheduler signals every process of a job, and rank 0 needs us for its last backup."""
    threading.Timer(_SECONDS_OF_GRACE, os._exit, (128 + number,)).start()


def main(path: str, name: str, rank: str, size: str, device: str, parent: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _end_soon)
    threading.Thread(target=_end_with, args=(int(parent),), daemon=True).start()
    store = distributed.PrefixStore(name, distributed.FileStore(path, -1))
    try:
        store.set(f"ready {rank}", "")
        store.wait(["all ready"])
        serve(ProcessGroups(store, int(rank), int(size), torch.device(device), is_local=True), {})
    except WorkerLost:
        # Rank 0 ends us once it has seen who failed first, unless it is the one.
        _end_with(int(parent))
    except BaseException:
        store.set("error", traceback.format_exc())
        os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
