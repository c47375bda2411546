"""The rate of two replicas and of two stages against one process, with one core for each process.

Each contender lives in processes of its own, and they take turns. Two processes that each train
on half the batch and exchange nothing show the most that the machine allows. This needs Linux.
"""

import argparse
import contextlib
import dataclasses
import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch

import ipukeras as ik
from benchmarks.processes import Worker, peak_mebibytes
from benchmarks.timing import interleave, ratios, spread
from benchmarks.workloads import WORKLOADS

MICRO_BATCHES = 8
RATE = 1e-5  # at a higher one the rows are learned by heart, and denormal numbers slow later rounds
BASELINE = "one process"
LIMIT = "2 processes that exchange nothing"


def contenders(batch_size: int) -> dict[str, dict[str, Any]]:
    """In the order of their turns: the machine drifts, so the meshes are next to the baseline."""
    split = {"micro_batch_size": batch_size // MICRO_BATCHES}
    return {
        LIMIT: {},
        "2 replicas": {"replicas": 2},
        BASELINE: {},
        f"2 stages, {MICRO_BATCHES} micro-batches": {"pipeline": 2, **split},
        f"one process, {MICRO_BATCHES} micro-batches": split,
    }


def _setup(name: str, copies: int, updates: int, options: dict[str, Any]) -> Callable[[], Any]:
    torch.set_num_threads(1)
    workload = dataclasses.replace(WORKLOADS[name], batch_size=WORKLOADS[name].batch_size // copies)
    model, (x, y) = ik.Model(workload.module()), workload.data(updates)
    model.compile("adamw", "crossentropy", learning_rate=RATE, device="cpu", seed=0, **options)
    model.fit(x, y, workload.batch_size, steps_per_epoch=2, verbose=0)
    workers = getattr(model._state.compiled("timing").runner, "process_ids", [])

    def run() -> list[float]:
        model.fit(x, y, workload.batch_size, verbose=0)
        return [peak_mebibytes(process) for process in workers]

    return run


def _run_together(workers: list[Worker]) -> None:
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.finish()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="bert", choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--updates", type=int, default=12, help="in each call of fit")
    parser.add_argument("--jit-compile", action="store_true", help="compile every contender")
    args = parser.parse_args()
    batch_size, running = WORKLOADS[args.workload].batch_size, {}
    with contextlib.ExitStack() as stack:
        for name, options in contenders(batch_size).items():
            copies, options["jit_compile"] = 1 + (name == LIMIT), args.jit_compile
            started = (
                Worker(_setup, args.workload, copies, args.updates, options) for _ in range(copies)
            )
            running[name] = [stack.enter_context(contextlib.closing(each)) for each in started]
        runs = {name: functools.partial(_run_together, each) for name, each in running.items()}
        seconds = interleave(runs, args.rounds, warm_up=False)
    print("| | Rows a second | Against one process | Peak MiB of each process |\n|---|---|---|---|")
    for name, workers in running.items():
        rate = args.updates * batch_size / statistics.median(seconds[name])
        gain = spread(ratios(seconds[BASELINE], seconds[name]))
        peaks = ", ".join(f"{peak:.0f}" for w in workers for peak in (w.peak, *w.result))
        print(f"| {name} | {rate:.1f} | {gain} | {peaks} |")


if __name__ == "__main__":
    main()
