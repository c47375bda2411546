"""Accuracy and time of the five precisions: python -m benchmarks.precision {accuracy,time}"""

import argparse
import functools
import math
from typing import Any

import torch

import ipukeras as ik
from benchmarks import timing
from benchmarks.workloads import WORKLOADS, Workload
from examples import fashion_mnist
from ipukeras.compiler_core.plan import PRECISIONS


def _model(workload: Workload, precision: str, is_eager: bool, rate: Any = None) -> ik.Model:
    model = ik.Model(workload.module())
    options = {"precision": precision, "jit_compile": not is_eager, "device": "cpu", "seed": 0}
    model.compile("adam", "crossentropy", learning_rate=rate, **options)
    return model


def accuracy(precisions: list[str], epochs: int, is_eager: bool) -> None:
    workload = WORKLOADS["cnn"]
    x, y = fashion_mnist.load(train=True)
    test_x, test_y = fashion_mnist.load(train=False)
    updates = epochs * math.ceil(len(x) / workload.batch_size)
    for precision in precisions:
        rate = ik.schedules.CosineDecay(3e-3, decay_steps=updates)
        model = _model(workload, precision, is_eager, rate)
        logs = model.fit(x, y, workload.batch_size, epochs, verbose=0).history
        # Scored in the same precision, eagerly: one pass would not repay a build.
        model.compile("adam", "crossentropy", precision=precision, jit_compile=False, device="cpu")
        share = (model.predict(test_x, 100, verbose=0).argmax(1) == test_y).mean()
        skipped = logs.get("skipped_updates", [0])[-1]
        print(f"{precision:15} test accuracy {share:.2%}, {skipped} updates skipped", flush=True)


def time(name: str, is_eager: bool, updates: int, rounds: int) -> None:
    workload = WORKLOADS[name]
    x, y = workload.data(updates)
    contenders = {
        precision: functools.partial(
            _model(workload, precision, is_eager).fit, x, y, workload.batch_size, verbose=0
        )
        for precision in PRECISIONS
    }
    seconds = timing.interleave(contenders, rounds)
    print(f"{name}, {'eager' if is_eager else 'compiled'}, {torch.get_num_threads()} threads")
    for precision, times in seconds.items():
        each = timing.spread([1000 * total / updates for total in times], 1)
        ratio = timing.spread(timing.ratios(times, seconds["float32"]))
        print(f"{precision:15} {each} ms an update, {ratio} times float32", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", choices=("accuracy", "time"))
    parser.add_argument("--eager", action="store_true")
    parser.add_argument("--precisions", nargs="+", default=list(PRECISIONS), help="for accuracy")
    parser.add_argument("--epochs", type=int, default=1, help="for accuracy")
    parser.add_argument("--workload", choices=WORKLOADS, default="cnn", help="for time")
    parser.add_argument("--updates", type=int, default=10, help="in each timed round")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.figure == "accuracy":
        accuracy(arguments.precisions, arguments.epochs, arguments.eager)
    else:
        time(arguments.workload, arguments.eager, arguments.updates, arguments.rounds)


if __name__ == "__main__":
    main()
