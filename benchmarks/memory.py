"""Predicted and measured tensor memory: python -m benchmarks.memory {peaks,recompute,limit}"""

import argparse
import functools
import resource
from typing import Any

import torch
from torch import nn

import ipukeras as ik
from benchmarks import timing
from benchmarks.tensor_memory import measure
from benchmarks.workloads import WORKLOADS, Workload

MIB = 2**20


def _bert_base() -> nn.Module:
    from transformers import BertConfig, BertForSequenceClassification

    return BertForSequenceClassification(BertConfig())


def _resnet50() -> nn.Module:
    from torchvision.models import resnet50

    return resnet50()


MODELS = {
    **WORKLOADS,
    "bert-base": Workload(_bert_base, 8, lambda rows: torch.randint(1000, 30000, (rows, 256)), 2),
    "resnet50": Workload(_resnet50, 32, lambda rows: torch.randn(rows, 3, 224, 224), 1000),
}


def _measured(name: str, compiled: bool, **options: Any) -> tuple[ik.Model, int]:
    """Prints one update's peak beside the prediction. Returns the model and the bytes kept."""
    workload = MODELS[name]
    x, y = workload.data(1)
    model = ik.Model(workload.module())
    model.compile("adam", "crossentropy", jit_compile=compiled, device="cpu", **options)
    predicted = model.plan(x, y, len(x)).peak_bytes
    if compiled:
        model.train_on_batch(x, y)
    peak, kept = measure(model, x, y, warm_up_rows=0 if compiled else 2)
    print(
        f"{name} {options or ''}: predicted {predicted / MIB:.1f} MiB, measured {peak / MIB:.1f} "
        f"({predicted / peak - 1:+.1%})" + (f", activations {kept / MIB:.1f}" if kept else ""),
        flush=True,
    )
    return model, kept


def recompute(name: str, compiled: bool, rounds: int) -> None:
    plain, before = _measured(name, compiled)
    recomputing, after = _measured(name, compiled, recompute=True)
    if after:
        print(f"{name}: activations fall {before / after:.1f} times")
    if rounds:
        models, batch = {"plain": plain, "recomputing": recomputing}, MODELS[name].data(1)
        steps = {key: functools.partial(m.train_on_batch, *batch) for key, m in models.items()}
        seconds = timing.interleave(steps, rounds, warm_up=False)
        ratio = timing.spread(timing.ratios(seconds["recomputing"], seconds["plain"]))
        print(f"{name}: {ratio} times the plain update's {timing.spread(seconds['plain'])} s")


def _most_resident_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts in KiB


def limit(name: str, compiled: bool, memory_limit: str) -> None:
    x, y = MODELS[name].data(1)
    model = ik.Model(MODELS[name].module())
    options = {"memory_limit": memory_limit, "jit_compile": compiled or "auto", "device": "cpu"}
    model.compile("adam", "crossentropy", **options)
    before = _most_resident_mib()
    print(model.plan(x, y, len(x)))
    model.fit(x, y, len(x), epochs=2, verbose=0)
    print(f"Two updates grew the process from {before:.0f} to {_most_resident_mib():.0f} MiB.")
    print(f"Measured peak of the next: {measure(model, x, y)[0] / MIB:.1f} MiB of tensors.")


def main() -> None:
    defaults = {"peaks": WORKLOADS, "recompute": ("bert-base", "resnet50"), "limit": ("resnet50",)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", choices=defaults)
    parser.add_argument("--models", nargs="+", choices=MODELS)
    parser.add_argument("--compiled", action="store_true")
    parser.add_argument("--rounds", type=int, default=3, help="of timing, for recompute")
    parser.add_argument("--memory-limit", default="897MiB", help="for limit")
    arguments = parser.parse_args()
    for name in arguments.models or defaults[arguments.figure]:
        if arguments.figure == "peaks":
            _measured(name, arguments.compiled)
        elif arguments.figure == "recompute":
            recompute(name, arguments.compiled, arguments.rounds)
        else:
            limit(name, arguments.compiled, arguments.memory_limit)


if __name__ == "__main__":
    main()
