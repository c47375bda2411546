"""Runs each contender in a fresh process, forked from one that holds the model.

A fork costs no imports, but hangs in OpenMP if the forking thread has ever led a parallel region.
So no main thread here computes anything before it has forked for the last time.
"""

import contextlib
import gc
import importlib
import itertools
import json
import os
import platform
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.processes import Worker, empty_caches
from benchmarks.table.loops import Contender, Result
from benchmarks.table.rows import Group, Row
from benchmarks.table.turns import Turns

# Dropout and shuffling differ between the contenders, and training amplifies rounding. A mean of
# the batches' losses weighs tokens otherwise than `evaluate` does.
TOLERANCES = {"training loss": 0.1, "movement": 0.1, "mean loss": 0.01}
TOLERANCES |= {"first losses": 0.01, "recipe's loss": 0.25}  # each script has its own schedule
ROUNDING = 1e-3
_LIBRARIES = ("torchvision", "transformers.modeling_utils", "peft")


class Settings(NamedTuple):
    seconds: float
    rounds: int
    cache: str  # "cold", "shared" or "kept"
    ceiling: float
    file: Path


class Run(NamedTuple):
    seconds: float
    count: int
    result: Result
    peak: float


def forked(function: Callable[[], Any]) -> Worker:
    """Returns the worker that has called `function`. Raises `EOFError` if the call failed."""
    with contextlib.closing(Worker(lambda: function, start_method="fork")) as worker:
        worker.run()
    return worker


def import_libraries(groups: Sequence[Group]) -> None:
    """Imports are not timed. The first optimizer imports much of torch."""
    torch.optim.SGD([torch.zeros(1)])
    if any(group.kind != "readme" for group in groups):
        os.environ |= {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_VERBOSITY": "error"}
        for name in _LIBRARIES:
            importlib.import_module(name)


def processor() -> str:
    with contextlib.suppress(OSError, IndexError):
        text = Path("/proc/cpuinfo").read_text()
        name, family, model = (
            text.split(f"\n{key}\t")[1].split(":")[1].splitlines()[0].strip()
            for key in ("model name", "cpu family", "model")
        )
        return f"{name} (family {family}, model {model})"
    return platform.processor()


def _run(contender: Contender, subject: Any, seconds: float, count: int) -> Run:
    def timed() -> tuple[float, int, Result]:
        # A forked process copies each page at its first write, which a user's process does not.
        module = getattr(subject, "module", torch.nn.Module())
        for tensor in itertools.chain(module.parameters(), module.buffers()):
            tensor.data.mul_(1)
        turns = Turns(seconds, count)
        result = contender(subject, turns)
        return time.perf_counter() - turns.began, turns.count, result

    worker = forked(timed)
    return Run(*worker.result, worker.peak)


def differences(expected: Result, found: Result) -> dict[str, float]:
    """Returns the relative differences that are too large. A NaN is."""
    sizes = {}
    for name in expected.keys() & found.keys():
        these, those = np.asarray(expected[name], float), np.asarray(found[name], float)
        gap = np.linalg.norm(these - those) if these.shape == those.shape else np.inf
        sizes[name] = float(gap / (np.linalg.norm(these) or 1))
    return {name: x for name, x in sizes.items() if not x <= TOLERANCES.get(name, ROUNDING)}


def _measure(row: Row, subject: Any, settings: Settings) -> dict[str, Any]:
    runs: dict[str, list[Run]] = {name: [] for name in row.contenders}
    count = 0
    for number in range(settings.rounds):
        for name in list(runs)[:: -1 if number % 2 else 1]:
            with empty_caches() if settings.cache == "cold" else contextlib.nullcontext():
                runs[name].append(_run(row.contenders[name], subject, settings.seconds, count))
            count = runs[name][-1].count
    expected = next(iter(runs.values()))[0].result
    checked = [run for name in ("ours", row.baseline) for run in runs[name]]
    return {
        "count": count,
        "seconds": {name: [run.seconds for run in each] for name, each in runs.items()},
        "peak": {name: max(run.peak for run in each) for name, each in runs.items()},
        "differences": {
            k: x for run in checked for k, x in differences(expected, run.result).items()
        },
    }


def _host(group: Group, settings: Settings, folder: str) -> None:
    os.chdir(folder)
    torch.manual_seed(0)
    with ThreadPoolExecutor(1) as thread:
        subject = thread.submit(group.build).result()
    time.sleep(0.05)  # for the thread's OpenMP team to end
    gc.collect()  # or else every run might inherit a full collection that is nearly due
    flops = forked(lambda: group.survey(subject)).result
    for row in group.rows:
        try:
            measured = _measure(row, subject, settings)
        except EOFError:  # the contender has printed its traceback
            measured = {}
        _record(group, row, settings, measured | {"flops": flops.get(row.method)})


def _record(group: Group, row: Row, settings: Settings, measured: dict[str, Any]) -> None:
    record = {"kind": group.kind, "size": group.size, "method": row.method}
    record |= {"baseline": row.baseline, "asked": row.asked, **measured}
    record |= {"cache": settings.cache, "ceiling": settings.ceiling, "length": settings.seconds}
    record["machine"] = (
        f"{processor()}, {torch.get_num_threads()} threads, torch {torch.__version__}"
    )
    with settings.file.open("a") as file:
        print(json.dumps(record), file=file)


def measure(group: Group, settings: Settings) -> None:
    """Appends a line to the file for each row. That of a row which failed has no seconds."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            forked(lambda: _host(group, settings, folder))
        except EOFError:
            for row in group.rows:
                _record(group, row, settings, {})
