"""Runs a worker that we have started, which answers requests until rank 0 is gone."""

import os
import shutil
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


def _leave(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)  # this process and its loaders


def _end_with(parent: int, folder: str) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    _leave(folder)


def _end_soon(number: int, frame: Any) -> None:
    """A scheduler signals every process of a job, and rank 0 needs us for its last backup."""
    threading.Timer(_SECONDS_OF_GRACE, os._exit, (128 + number,)).start()


def main(folder: str, rank: str, size: str, device: str, parent: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _end_soon)
    if os.getppid() != int(parent):  # opening a store whose folder is gone would block all threads
        _leave(folder)
    threading.Thread(target=_end_with, args=(int(parent), folder), daemon=True).start()
    store = distributed.FileStore(os.path.join(folder, "store"), -1)
    try:
        store.set(f"ready {rank}", "")
        store.wait(["all ready"])
        serve(ProcessGroups(store, int(rank), int(size), torch.device(device), folder))
    except WorkerLost:
        # Rank 0 ends us once it has seen who failed first, unless it is the one.
        _end_with(int(parent), folder)
    except BaseException:
        store.set("error", traceback.format_exc())
        os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
