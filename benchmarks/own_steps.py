"""What a step of one's own costs in time, and what gradient caching saves in memory."""

import argparse
import importlib
import itertools
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import ipukeras as ik
from benchmarks.tensor_memory import allocations
from benchmarks.timing import interleave, ratios, spread
from benchmarks.workloads import WORKLOADS


class Own(ik.Model):
    def loss(self, data: tuple[Tensor, Tensor]) -> Tensor:
        return torch.nn.functional.cross_entropy(self.module(data[0]), data[1])

    def train_step(self, data: Any) -> dict[str, Tensor]:
        return {"loss": self.minimize(self.loss, data)}


def time_of_own_step(name: str, jit_compile: bool, rounds: int) -> None:
    workload = WORKLOADS[name]
    x, y = workload.data(40)
    models = {"own": Own(workload.module()), "built in": ik.Model(workload.module())}
    for model in models.values():
        model.compile("adam", "crossentropy", jit_compile=jit_compile)
    runs = {k: lambda m=m: m.fit(x, y, workload.batch_size, verbose=0) for k, m in models.items()}
    seconds = interleave(runs, rounds)
    ratio = spread(ratios(seconds["own"], seconds["built in"]))
    print(f"{name}, jit_compile={jit_compile}: own step's time / built-in's is {ratio}")


def peak_of_update(model: ik.Model, x: Tensor) -> float:
    """In MiB, beyond what is held between updates. It includes the gradients and the trials."""
    model.train_on_batch(x[:2])  # makes the optimizer's state
    return max(event["alive"] for event in allocations(lambda: model.train_on_batch(x))) / 2**20


def contrastive_in_parts(rounds: int) -> None:
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    example, x = importlib.import_module("contrastive"), torch.rand(1024, 1, 28, 28)
    models = {"whole": example.Contrastive(), "parts": example.Contrastive()}
    for model, size in zip(models.values(), (None, 32), strict=True):
        model.compile("adam", micro_batch_size=size, jit_compile=False)
    whole, parts = map(peak_of_update, models.values(), itertools.repeat(x))
    print(f"Batch of 1,024: {whole:.0f} MiB whole, {parts:.0f} MiB in parts ({parts / whole:.2f})")
    seconds = interleave({k: lambda m=m: m.train_on_batch(x) for k, m in models.items()}, rounds)
    print(f"Time in parts / whole: {spread(ratios(seconds['parts'], seconds['whole']))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", default="cnn", choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=25)
    arguments = parser.parse_args()
    for jit_compile in (False, True):
        time_of_own_step(arguments.workload, jit_compile, arguments.rounds)
    contrastive_in_parts(min(arguments.rounds, 9))


if __name__ == "__main__":
    main()
