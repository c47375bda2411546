"""Times `fit(loader)` with no option set against a plain loop, on real models, from an empty cache.

Each run has a process of its own, and the contenders take turns. Imports and loading are left out.
The text models need the hub, and banking77's train.csv in the folder that --banking77 names.
"""

import argparse
import contextlib
import csv
import os
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.processes import Worker
from benchmarks.speed import empty_caches
from benchmarks.timing import interleave, ratios, spread
from benchmarks.workloads import WORKLOADS

RATE = 2e-5


class Case(NamedTuple):
    kind: str  # "classifier" or "language model" of the hub, "images" of torchvision, or "mlp"
    name: str
    batch_size: int
    updates: int
    side: int = 0


CASES = {
    "minilm": Case("classifier", "sentence-transformers/all-MiniLM-L6-v2", 32, 48),
    "distilgpt2": Case("language model", "distilbert/distilgpt2", 16, 16),
    "resnet18": Case("images", "resnet18", 16, 30, 224),
    "resnet50": Case("images", "resnet50", 16, 20, 160),
    "mlp": Case("mlp", "mlp", 32, 10_000),
}
# With so many times the updates, a plain loop takes about five minutes.
LONG = {"minilm": 6, "distilgpt2": 6, "resnet18": 7, "resnet50": 8}
# These show whether the gains carry over to other models.
OTHERS = {
    "distilbert": Case("classifier", "distilbert/distilbert-base-uncased", 16, 24),
    "mpnet": Case("classifier", "sentence-transformers/all-mpnet-base-v2", 16, 14),
    "mobilenet": Case("images", "mobilenet_v3_large", 32, 24, 160),
    "efficientnet": Case("images", "efficientnet_b0", 16, 30, 160),
    "densenet": Case("images", "densenet121", 16, 18, 128),
    "convnext": Case("images", "convnext_tiny", 16, 18, 128),
    "vit": Case("images", "vit_b_32", 8, 14, 224),
}


def _text(case: Case, folder: str) -> tuple[nn.Module, DataLoader[Any]]:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with Path(folder, "train.csv").open(encoding="utf-8", newline="") as file:
        table = list(csv.DictReader(file))
    classes = sorted({row["category"] for row in table})
    tokenizer = transformers.AutoTokenizer.from_pretrained(case.name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    chosen = [table[at % len(table)] for at in torch.randperm(len(table) * 9).tolist()]
    chosen = chosen[: case.batch_size * case.updates]
    rows = [dict(tokenizer(row["text"])) for row in chosen]
    collate: Any
    if case.kind == "classifier":
        kind = transformers.AutoModelForSequenceClassification
        module = kind.from_pretrained(case.name, num_labels=len(classes))
        for row, source in zip(rows, chosen, strict=True):
            row["labels"] = classes.index(source["category"])
        collate = transformers.DataCollatorWithPadding(tokenizer)
    else:
        module = transformers.AutoModelForCausalLM.from_pretrained(case.name)
        collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return module, DataLoader(rows, case.batch_size, collate_fn=collate)  # type: ignore[arg-type]


def load(case: Case, folder: str) -> tuple[nn.Module, DataLoader[Any], int]:
    """The module, its loader and the count of epochs."""
    torch.manual_seed(0)
    if case.kind not in ("images", "mlp"):
        return *_text(case, folder), 1
    if case.kind == "mlp":
        module, batches = WORKLOADS["mlp"].module(), 500
        x = torch.rand(batches * case.batch_size, 784)
    else:
        from torchvision.models import get_model

        module = get_model(case.name, num_classes=10)
        batches = next(count for count in (10, 6, 2, 1) if case.updates % count == 0)
        x = torch.randn(batches * case.batch_size, 3, case.side, case.side)
    data = TensorDataset(x, torch.randint(10, (len(x),)))
    return module, DataLoader(data, case.batch_size), case.updates // batches


def _loop(module: nn.Module, loader: DataLoader[Any], epochs: int, forward: Any = None) -> float:
    optimizer = torch.optim.AdamW(module.train().parameters(), RATE)
    forward = module if forward is None else forward
    for _ in range(epochs):
        total = 0.0
        for batch in loader:
            optimizer.zero_grad()
            is_pair = isinstance(batch, list)
            loss = cross_entropy(forward(batch[0]), batch[1]) if is_pair else forward(**batch).loss
            loss.backward()
            optimizer.step()
            total += loss.item()
    return total / len(loader)


def _fit(module: nn.Module, loader: DataLoader[Any], epochs: int) -> float:
    import ipukeras as ik

    model = ik.Model(module)
    loss = "crossentropy" if isinstance(loader.dataset, TensorDataset) else None
    model.compile("adamw", loss, learning_rate=RATE)
    return model.fit(loader, epochs=epochs, verbose=0).history["loss"][-1]


def _trainer(module: nn.Module, loader: DataLoader[Any], epochs: int) -> float:
    import transformers

    class Classifier(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.module = module

        def forward(self, x: Any, labels: Any) -> Any:
            return {"loss": cross_entropy(self.module(x), labels)}

    data: Any = loader.dataset
    is_pairs = isinstance(data, TensorDataset)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None):
        options = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=loader.batch_size or 1,
            num_train_epochs=epochs,
            learning_rate=RATE,
            lr_scheduler_type="constant",
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
        )
        rows = [{"x": x, "labels": y} for x, y in data] if is_pairs else data
        collate = None if is_pairs else loader.collate_fn
        trainer = transformers.Trainer(Classifier() if is_pairs else module, options, collate, rows)
        return trainer.train().training_loss


CONTENDERS: dict[str, Callable[..., float]] = {
    "ipukeras": _fit,
    "plain": _loop,
    "torch.compile": lambda module, *rest: _loop(module, *rest, torch.compile(module)),
    "trainer": _trainer,
}


def _setup(contender: str, case: Case, folder: str) -> Callable[[], float]:
    if contender == "ipukeras":
        import ipukeras  # noqa: F401
    loaded = load(case, folder)
    torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports much of torch
    return lambda: CONTENDERS[contender](*loaded)


def measure(title: str, case: Case, options: argparse.Namespace) -> None:
    names = ["ipukeras", *options.against]
    seconds: dict[str, list[float]] = {name: [] for name in names}
    last = {}
    for number in range(options.rounds):
        for name in names[:: -1 if number % 2 else 1]:
            with empty_caches():
                with contextlib.closing(Worker(_setup, name, case, options.banking77)) as worker:
                    seconds[name] += interleave({name: worker.run}, 1, warm_up=False)[name]
                last[name] = worker
    for name in names:
        ratio = spread(ratios(seconds[name], seconds["ipukeras"]))
        cells = f"{statistics.median(seconds[name]):.1f} | {ratio} | {last[name].peak:.0f}"
        print(f"| {title} | {name} | {cells} | {last[name].result:.3f} |", flush=True)


def main() -> None:
    cases = CASES | OTHERS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=", ".join(cases))
    parser.add_argument("--against", nargs="+", default=["plain"], choices=list(CONTENDERS)[1:])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--long", action="store_true", help="runs of five minutes")
    parser.add_argument("--banking77", default=os.environ.get("BANKING77"))
    options = parser.parse_args()
    print(
        "| Model | Contender | Seconds | Time / ours | Peak MiB | Loss |\n|---|---|---|---|---|---|"
    )
    for title in options.cases or (LONG if options.long else CASES):
        case, times = cases[title], LONG.get(title, 7) if options.long else 1
        if case.kind in ("images", "mlp") or options.banking77:
            measure(title, case._replace(updates=case.updates * times), options)
        else:
            print(f"| {title} | left out: give --banking77 or set BANKING77 | | | | |")


if __name__ == "__main__":
    main()
