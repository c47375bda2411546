"""The rate of two replicas and of two stages against one process, with one core for each process.

Each contender lives in processes of its own, and they take turns. Peak memory is read from /proc,
so this needs Linux.
"""

import argparse
import multiprocessing
import os
import statistics
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

import ipukeras as ik
from benchmarks.timing import interleave, ratios, spread
from benchmarks.workloads import WORKLOADS

MICRO_BATCHES = 8
BASELINE = "one process"


def contenders(batch_size: int) -> dict[str, dict[str, Any]]:
    split = {"micro_batch_size": batch_size // MICRO_BATCHES}
    return {
        BASELINE: {},
        f"one process, {MICRO_BATCHES} micro-batches": split,
        "2 replicas": {"replicas": 2},
        f"2 stages, {MICRO_BATCHES} micro-batches": {"pipeline": 2, **split},
    }


def peak_mebibytes(process: int) -> int:
    return int(Path(f"/proc/{process}/status").read_text().split("VmHWM:")[1].split()[0]) // 1024


def _serve(pipe: Connection, name: str, updates: int, options: dict[str, Any]) -> None:
    torch.set_num_threads(1)
    workload = WORKLOADS[name]
    model, (x, y) = ik.Model(workload.module()), workload.data(updates)
    model.compile("adamw", "crossentropy", device="cpu", seed=0, **options)
    model.fit(x, y, workload.batch_size, steps_per_epoch=2, verbose=0)
    pipe.send(None)
    workers = getattr(model._compiled("timing").runner, "process_ids", [])
    while pipe.recv():
        model.fit(x, y, workload.batch_size, verbose=0)
        pipe.send([peak_mebibytes(process) for process in (os.getpid(), *workers)])


class Contender:
    def __init__(self, *arguments: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, *arguments))
        self._process.start()
        theirs.close()
        self.peaks: list[int] = []

    def run(self) -> None:
        self.pipe.send(True)
        self.peaks = self.pipe.recv()

    def close(self) -> None:
        self.pipe.send(False)
        self._process.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="bert", choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--updates", type=int, default=8, help="in each call of fit")
    parser.add_argument("--jit-compile", action="store_true", help="compile every contender")
    args = parser.parse_args()
    batch_size = WORKLOADS[args.workload].batch_size
    running = {
        name: Contender(args.workload, args.updates, {**options, "jit_compile": args.jit_compile})
        for name, options in contenders(batch_size).items()
    }
    for contender in running.values():
        contender.pipe.recv()
    runs = {name: contender.run for name, contender in running.items()}
    seconds = interleave(runs, args.rounds, warm_up=False)
    print("| | Rows a second | Against one process | Peak MiB of each process |\n|---|---|---|---|")
    for name, contender in running.items():
        contender.close()
        rate = args.updates * batch_size / statistics.median(seconds[name])
        gain = spread(ratios(seconds[BASELINE], seconds[name]))
        print(f"| {name} | {rate:.1f} | {gain} | {', '.join(map(str, contender.peaks))} |")


if __name__ == "__main__":
    main()
