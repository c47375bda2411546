"""Times `fit(loader)` on a CUDA device against a plain loop and a `torch.compile` loop.

It needs neither the hub nor data, and takes a few minutes. Every contender has a process of its
own. All make their first pass at once, which compiles, and then they take turns.
"""

import argparse
import contextlib
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from benchmarks.processes import Worker
from benchmarks.timing import interleave, ratios, spread
from benchmarks.workloads import WORKLOADS

RATE = 2e-5
Case = tuple[nn.Module, list[Any]]  # a module and its batches


def _mlp() -> Case:
    batches = [(torch.rand(32, 784), torch.randint(10, (32,))) for _ in range(500)]
    return WORKLOADS["mlp"].module(), batches


def _images(name: str, batch_size: int) -> Case:
    from torchvision.models import get_model

    batch = torch.randn(batch_size, 3, 224, 224), torch.randint(10, (batch_size,))
    return get_model(name, num_classes=10), [batch] * 20


def _classifier() -> Case:
    """Of all-MiniLM-L6-v2's size, on short rows that are padded to the longest of each batch."""
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
    batches = []
    for _ in range(50):
        lengths = torch.empty(32, 1).log_normal_(2.6, 0.5).long().clamp(3, 128)
        mask = (torch.arange(int(lengths.max())) < lengths).long()
        ids, labels = torch.randint(1000, 30000, mask.shape) * mask, torch.randint(77, (32,))
        batches.append({"input_ids": ids, "attention_mask": mask, "labels": labels})
    return BertForSequenceClassification(BertConfig(num_labels=77, **sizes)), batches


def _language_model() -> Case:
    """Of distilgpt2's size, on full rows."""
    from transformers import GPT2Config, GPT2LMHeadModel

    rows = torch.randint(50257, (15, 16, 256))
    return GPT2LMHeadModel(GPT2Config(n_layer=6)), [{"input_ids": r, "labels": r} for r in rows]


CASES: dict[str, Callable[[], Case]] = {
    "mlp": _mlp,
    "resnet18": lambda: _images("resnet18", 64),
    "resnet50": lambda: _images("resnet50", 64),
    "minilm": _classifier,
    "distilgpt2": _language_model,
}


def _loop(module: nn.Module, loader: Any, precision: str, is_compiled: bool) -> Callable[[], float]:
    optimizer = torch.optim.AdamW(module.cuda().train().parameters(), RATE)
    forward = torch.compile(module) if is_compiled else module

    def run() -> float:
        total = 0.0
        for batch in loader:
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, enabled=precision != "float32"):
                if isinstance(batch, dict):
                    loss = forward(**{name: each.cuda() for name, each in batch.items()}).loss
                else:
                    loss = cross_entropy(forward(batch[0].cuda()), batch[1].cuda())
            loss.backward()
            optimizer.step()
            total += loss.item()
        return total / len(loader)

    return run


def _fit(module: nn.Module, loader: Any, precision: str, is_compiled: bool) -> Callable[[], float]:
    import ipukeras as ik

    model = ik.Model(module)
    loss = None if isinstance(loader.dataset[0], dict) else "crossentropy"
    options: Any = {"precision": precision, "jit_compile": is_compiled or "auto"}
    model.compile("adamw", loss, learning_rate=RATE, **options)
    return lambda: model.fit(loader, verbose=0).history["loss"][0]


CONTENDERS = {
    "plain": (_loop, False),
    "ipukeras": (_fit, False),
    "torch.compile": (_loop, True),
    "ipukeras, compiled": (_fit, True),
}


def _setup(case: str, contender: str, precision: str) -> Callable[[], tuple[float, float]]:
    torch.manual_seed(0)
    torch.set_num_threads(2)
    (module, batches), (make, is_compiled) = CASES[case](), CONTENDERS[contender]
    run = make(module, DataLoader(batches, None), precision, is_compiled)  # type: ignore[arg-type]

    def measured() -> tuple[float, float]:
        torch.cuda.reset_peak_memory_stats()
        return run(), torch.cuda.max_memory_reserved() / 2**20

    return measured


def _warmed(*arguments: str) -> Worker:
    worker = Worker(_setup, *arguments)
    worker.run()
    return worker


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--precision", choices=["float32", "mixed_bfloat16"], default="float32")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    names = list(dict.fromkeys(["plain", *options.contenders]))
    keys = [(case, name) for case in options.cases for name in names]
    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor(len(keys)) as pool:
            starts = {key: pool.submit(_warmed, *key, options.precision) for key in keys}
        # One that has failed has printed why, and the others are still worth timing.
        workers = {
            key: stack.enter_context(contextlib.closing(start.result()))
            for key, start in starts.items()
            if not start.exception()
        }
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {options.precision}")
        print("| Model | Contender | Seconds | Plain loop's time / this | Reserved MiB | Loss |")
        print("|---|---|---|---|---|---|")
        for case in options.cases:
            runs = {name: worker.run for (its, name), worker in workers.items() if its == case}
            seconds = interleave(runs, options.rounds, warm_up=False)
            for name, times in seconds.items():
                loss, memory = workers[case, name].result
                cells = (
                    f"{statistics.median(times):.2f} | {spread(ratios(seconds['plain'], times))}"
                )
                print(f"| {case} | {name} | {cells} | {memory:.0f} | {loss:.3f} |", flush=True)
    if failed := [key for key in keys if key not in workers]:
        raise SystemExit(f"These failed: {failed}")


if __name__ == "__main__":
    main()
