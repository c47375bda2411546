"""Times a default `fit(loader)` on a CUDA device against a plain loop and a tuned one.

Each run has a new process and empty caches, so all that it compiles or captures is timed. One
command measures one model, and stores the result. Without a model it prints all that are stored.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import gpu_workloads as workloads
from benchmarks.timing import spread

GOALS = {"mlp": 3.0, "minilm": 3.0, "resnet18": 1.8, "resnet50": 1.5, "distilgpt2": 1.5}


class Run(NamedTuple):
    seconds: float
    loss: float
    mebibytes: float  # reserved, at the peak


def _pace(options: argparse.Namespace) -> Callable[[], float]:
    """Returns the seconds of a plain loop's update, once that has warmed up."""
    module, batches = workloads.prepared(options)

    def seconds(updates: int) -> float:
        loader = workloads.loader_of(batches, updates)
        return workloads.timed(lambda: workloads.own_loop(module, loader, options.half))[0]

    def measure() -> float:
        seconds(5)
        updates = max(round(options.seconds / 15 / (seconds(5) / 5)), 5)
        return seconds(updates) / updates

    return measure


def _contender(options: argparse.Namespace, name: str, updates: int) -> Callable[[], Run]:
    module, batches = workloads.prepared(options)
    loader = workloads.loader_of(batches, updates)
    # What a script imports at its top is not timed, and making an optimizer imports much.
    torch.optim.SGD([torch.zeros(1)])
    if name == "ours":
        from ipukeras import Model  # noqa: F401

    def train() -> float:
        if name != "ours":
            return workloads.own_loop(module, loader, options.half, is_tuned=name == "tuned")
        model = workloads.compiled_model(module, batches[0], options.half)
        return model.fit(loader, verbose=0).history["loss"][0]

    return lambda: Run(*workloads.timed(train), torch.cuda.max_memory_reserved() / 2**20)


def measure(options: argparse.Namespace) -> dict[str, Any]:
    deadline = time.perf_counter() + workloads.MOST_SECONDS
    if (pace := workloads.in_cold_process(deadline, _pace, options)) is None:
        raise SystemExit("The plain loop has failed.")
    found: dict[str, Any] = {"heading": workloads.heading(options), "half": options.half}
    found |= {"model": options.model, "seconds": options.seconds, "runs": {}}
    turns = ["plain", "ours", "ours", "plain"]
    # The tuned loop comes last, since its build may take all the time that is left.
    for length, names in (("long", turns), ("short", turns), ("long", ["tuned"])):
        updates = max(round(options.seconds / (1 if length == "long" else 30) / pace), 1)
        for name in names:
            if run := workloads.in_cold_process(deadline, _contender, options, name, updates):
                found["runs"].setdefault(f"{length} {name}", []).append(run)
    return found


def _ratios(found: dict[str, Any], over: str, under: str, field: str = "seconds") -> list[float]:
    columns = [[Run(*run) for run in found["runs"].get(name, ())] for name in (over, under)]
    return [getattr(a, field) / getattr(b, field) for a, b in zip(*columns, strict=False)]


def report(results: list[dict[str, Any]]) -> None:
    titles = "Model", "Plain / ours", "Goal", "The same, 30 times shorter", "Tuned / ours"
    titles += "Our memory / plain", "Our loss / plain"
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    of_halves = []
    for found in results:
        columns = [
            _ratios(found, "long plain", "long ours"),
            _ratios(found, "short plain", "short ours"),
            _ratios(found, "long tuned", "long ours"),
            _ratios(found, "long ours", "long plain", "mebibytes"),
            _ratios(found, "long ours", "long plain", "loss"),
        ]
        cells = [spread(values) if values else "no result" for values in columns]
        cells.insert(1, "" if found["half"] else str(GOALS.get(found["model"], "")))
        print(f"| {found['heading']}, {found['seconds']:g} s | {' | '.join(cells)} |")
        of_halves += [statistics.median(columns[0])] if found["half"] and columns[0] else []
    if of_halves:
        mean = statistics.geometric_mean(of_halves)
        print(f"\nGeometric mean of {len(of_halves)} models in 16 bits: {mean:.2f}. Goal: 2.0.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", choices=workloads.CASES)
    parser.add_argument("--seconds", type=float, default=30, help="of the plain loop's long run")
    parser.add_argument("--results", type=Path, default=Path("build/gpu"), help="a folder")
    workloads.add_options(parser)
    options = parser.parse_args()
    if options.model is None:
        report([json.loads(path.read_text()) for path in sorted(options.results.glob("*.json"))])
        return
    found = measure(options)
    options.results.mkdir(parents=True, exist_ok=True)
    name = f"{'mixed_bfloat16' if options.half else 'float32'}-{options.model}.json"
    (options.results / name).write_text(json.dumps(found))
    report([found])


if __name__ == "__main__":
    main()
