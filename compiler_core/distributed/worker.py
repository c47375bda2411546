"""What every rank but 0 does: it answers requests."""

import functools
import logging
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

from ipukeras.compiler_core.distributed import serialization
from ipukeras.compiler_core.distributed.launcher import Return
from ipukeras.compiler_core.distributed.process_groups import ProcessGroups, WorkerLost, wait
from ipukeras.compiler_core.distributed.rank import Rank
from ipukeras.compiler_core.utils import log
from ipukeras.compiler_core.utils.allocator import keeping_memory

_SECONDS_OF_GRACE = 20
_ranks: dict[int, Rank] = {}


@keeping_memory()
def serve(groups: ProcessGroups) -> Any:
    """Answers rank 0 until it sends the outcome of the script's call, which is returned."""
    level = log.logger.level
    collect = functools.partial(groups.everyone.collect, 0, is_idle=groups.is_local)
    log.logger.setLevel(logging.WARNING)  # rank 0 says the same
    try:
        while not isinstance(sent := serialization.unpack(collect()), Return):
            if sent.paths is not None:
                os.chdir(sent.paths[0])
                sys.path[:] = sent.paths[1]
            for session in sent.ended:
                _ranks.pop(session, None)
            if sent.session not in _ranks:
                _ranks[sent.session] = Rank(groups)
            reply = sent.request.answer(_ranks[sent.session])
            wait(*groups.everyone.post(serialization.pack(reply), 0))
            del sent, reply  # either may hold a copy of the weights
        return sent.outcome
    finally:
        log.logger.setLevel(level)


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
