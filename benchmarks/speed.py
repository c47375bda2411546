"""Times `fit` or `predict` against other ways to do the same work.

Each contender lives in a process of its own, and they take turns. Every cache of compiled code
starts empty.
"""

import argparse
import contextlib
import json
import statistics
import time
from pathlib import Path
from typing import Any

from benchmarks.contenders import TASKS, Job, Pass
from benchmarks.processes import Worker, empty_caches
from benchmarks.table.flops import ceiling as flops_ceiling
from benchmarks.timing import interleave, ratios, spread
from benchmarks.workloads import OTHERS, WORKLOADS, logits

MODELS = {**WORKLOADS, **OTHERS}
COMPILERS = ("ipukeras", "tuned", "keras-jax")
_LOSS_TOLERANCE = 0.1  # dropout masks differ


def make_job(name: str, precision: str = "float32", batches: int | None = None) -> Job:
    workload = MODELS[name]
    data = workload.data(batches or workload.batches)
    return Job(workload.module(), *data, workload.batch_size, precision)


def _setup(task: str, contender: str, name: str, precision: str) -> Pass:
    return TASKS[task][contender](make_job(name, precision))


class Contender(Worker):
    """Has made its first pass, with whatever compiling that takes."""

    def __init__(self, *arguments: str) -> None:
        super().__init__(_setup, *arguments)
        began = time.perf_counter()
        self.run()
        self.first_seconds = time.perf_counter() - began


def flops(name: str, task: str) -> int:
    """Of one batch, as the plain loop computes it."""
    from ipukeras.compiler_core.memory.op_counter import OpCounter

    job = make_job(name, batches=1)
    with OpCounter() as ledger:
        output = logits(job.module(job.x))
        if task == "fit":
            output.sum().backward()
    return ledger.account.flops


def measure(name: str, options: argparse.Namespace) -> dict[str, dict[str, Any]]:
    def start(contender: str) -> Contender:
        return Contender(options.task, contender, name, options.precision)

    with contextlib.ExitStack() as stack:
        cold, workers = {}, {}
        for contender in options.contenders:
            stack.enter_context(empty_caches())
            if contender in COMPILERS:
                with contextlib.closing(start(contender)) as first:
                    cold[contender] = first.first_seconds
            workers[contender] = stack.enter_context(contextlib.closing(start(contender)))
        seconds = interleave({n: w.run for n, w in workers.items()}, options.rounds, warm_up=False)
    results = {}
    for contender, worker in workers.items():
        steady = statistics.median(seconds[contender])
        results[contender] = {
            "milliseconds": [1000 * each / MODELS[name].batches for each in seconds[contender]],
            "ratios": ratios(seconds[contender], seconds["ipukeras"]),
            "cold": cold.get(contender, worker.first_seconds) - steady,
            "cached": worker.first_seconds - steady,
            "peak": worker.peak,
            "loss": worker.result,
        }
    return results


def _row(name: str, contender: str, result: dict[str, Any]) -> str:
    digits = 2 if min(result["milliseconds"]) < 10 else 0
    start = f"{result['cold']:.0f} / {result['cached']:.1f}" if contender in COMPILERS else ""
    cells = [
        name,
        contender,
        spread(result["milliseconds"], digits),
        spread(result["ratios"]),
        start,
    ]
    return f"| {' | '.join(cells)} | {result['peak']:.0f} | {result['loss']:.3f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(MODELS))
    parser.add_argument("--task", choices=TASKS, default="fit")
    parser.add_argument("--against", nargs="+", choices=list(TASKS["fit"])[1:])
    parser.add_argument("--precision", choices=["float32", "mixed_bfloat16"], default="float32")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--json", type=Path, help="also write the results here, for benchmarks.chart"
    )
    options = parser.parse_args()
    options.contenders = (
        ["ipukeras", *options.against] if options.against else list(TASKS[options.task])
    )

    ceiling, results, notes, unlike = flops_ceiling(), {}, [], []
    print("| Model | Contender | ms a batch | Time / ours | Cold / cached s | Peak MiB | Loss |")
    print("|---|---|---|---|---|---|---|")
    for name in options.workloads:
        results[name] = measure(name, options)
        ours = results[name]["ipukeras"]
        for contender, result in results[name].items():
            print(_row(name, contender, result), flush=True)
            if not abs(result["loss"] - ours["loss"]) <= _LOSS_TOLERANCE * max(ours["loss"], 1):
                unlike.append(f"{contender} on {name}")
        rate = 1000 * flops(name, options.task) / statistics.median(ours["milliseconds"])
        notes.append(f"{name} {rate / ceiling:.0%}")
        if options.json:
            options.json.write_text(json.dumps(results))
    print(f"\nOur share of the ceiling of {ceiling / 1e9:.0f} GFLOP/s: {', '.join(notes)}")
    if unlike:
        raise SystemExit(f"These did not reach a loss like ours: {', '.join(unlike)}")


if __name__ == "__main__":
    main()
