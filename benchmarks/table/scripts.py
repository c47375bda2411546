"""The plain scripts that a user would write in place of the applications' commands.

They read the same files and save a model or predictions, but write no report, logs or backup.
"""

import csv
import json
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import ipukeras as ik
from benchmarks.table.files import CLASSES
from benchmarks.table.loops import Result, detection_loss

EPOCHS = 2


def _train(
    module: nn.Module,
    loader: DataLoader[Any],
    loss_of: Callable[[Any], Tensor],
    validate: Callable[[], Any],
    rate: float,
    clip_norm: float | None = None,
) -> Result:
    optimizer = torch.optim.AdamW(module.parameters(), rate)
    updates = EPOCHS * len(loader)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    for _ in range(EPOCHS):
        module.train()
        losses = []
        for batch in loader:
            optimizer.zero_grad()
            loss = loss_of(batch)
            loss.backward()
            if clip_norm:
                nn.utils.clip_grad_norm_(module.parameters(), clip_norm)
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
        validate()
    torch.save(module.state_dict(), "plain.pt")
    return {"recipe's loss": statistics.fmean(losses)}


class _Classifier:
    """A model of Transformers, whose loaders serve its keyword arguments and the labels."""

    module: nn.Module
    batch_size: int
    smoothing = 0.0

    def loader(self, split: str, batch_size: int = 32) -> DataLoader[Any]:
        raise NotImplementedError

    def loss(self, batch: Any) -> Tensor:
        logits = self.module(**batch[0]).logits
        return cross_entropy(logits, batch[1], label_smoothing=self.smoothing)

    @torch.no_grad()
    def _outputs(self, split: str) -> tuple[Tensor, ...]:
        self.module.eval()
        pairs = [(self.module(**x).logits, y) for x, y in self.loader(split)]
        return tuple(map(torch.cat, zip(*pairs, strict=True)))

    def train(self) -> Result:
        loader = self.loader("train", self.batch_size)
        return _train(self.module, loader, self.loss, lambda: self.evaluate("val"), 5e-5)

    def evaluate(self, split: str = "test") -> Result:
        logits, y = self._outputs(split)
        loss = cross_entropy(logits, y, label_smoothing=self.smoothing)
        return {"loss": loss.item(), "accuracy": (logits.argmax(1) == y).float().mean().item()}

    def predict(self) -> Result:
        probabilities, found = self._outputs("test")[0].softmax(1).max(1)
        rows = list(zip(found.tolist(), probabilities.tolist(), strict=True))
        Path("plain.json").write_text(json.dumps(rows))
        return {"scores": sorted(probabilities.tolist())}


class Images(_Classifier):
    batch_size, smoothing = 16, 0.1

    def __init__(self) -> None:
        from transformers import AutoModelForImageClassification

        self.module = AutoModelForImageClassification.from_pretrained("weights")

    def loader(self, split: str, batch_size: int = 32) -> DataLoader[Any]:
        from torchvision import datasets, transforms

        steps = [transforms.Resize(256), transforms.CenterCrop(224)]
        if split == "train":
            steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
        steps += [transforms.ToTensor(), transforms.Normalize(0.5, 0.5)]
        steps.append(lambda image: {"pixel_values": image})
        data = datasets.ImageFolder(f"data/{split}", transforms.Compose(steps))
        return DataLoader(data, batch_size, shuffle=split == "train")


class Texts(_Classifier):
    batch_size = 32

    def __init__(self) -> None:
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        self.module = AutoModelForSequenceClassification.from_pretrained("weights")
        self.tokenizer = AutoTokenizer.from_pretrained("weights")

    def loader(self, split: str, batch_size: int = 32) -> DataLoader[Any]:
        def collate(rows: list[dict[str, str]]) -> tuple[Any, Tensor]:
            x = self.tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
            return x, torch.tensor([CLASSES.index(row["label"]) for row in rows])

        with open(f"data/{split}.csv", newline="") as file:
            rows: Any = list(csv.DictReader(file))
        return DataLoader(rows, batch_size, shuffle=split == "train", collate_fn=collate)


class Detector:
    """It borrows the application's network, data set, suppression and scorer, and nothing else."""

    def __init__(self) -> None:
        self.application: Any = ik.load_model("detector.pt")
        self.module = self.application.module

    def loader(self, split: str, batch_size: int = 8) -> DataLoader[Any]:
        data = self.application.load_data("data", split, augment=split == "train")
        return DataLoader(data, batch_size, shuffle=split == "train")

    def loss(self, batch: Any) -> Tensor:
        return detection_loss(self.module, self.module(*batch), *batch)

    def train(self) -> Result:
        loader, validation = self.loader("train", 4), self.loader("val", 4)
        return _train(self.module, loader, self.loss, lambda: self._score(validation), 7.5e-4, 10)

    @torch.no_grad()
    def _score(self, loader: Iterable[Any]) -> Result:
        from ipukeras.applications.yolo.metrics import MeanAveragePrecision

        self.module.eval()
        metric, losses = MeanAveragePrecision(), []
        for images, targets in loader:
            output = self.module(images, targets)
            losses.append(detection_loss(self.module, output, images, targets).item())
            metric.update(output, targets)
        return {"mean loss": statistics.fmean(losses), "map": float(metric.compute()["map"])}

    def evaluate(self) -> Result:
        return self._score(self.loader("test"))

    @torch.no_grad()
    def predict(self) -> Result:
        self.module.eval()
        threshold, found = float(Path("threshold").read_text()), []
        for images, _ in self.loader("test"):
            rows, counts = self.application.non_max_suppression(self.module(images), threshold)
            found += [each[:count].tolist() for each, count in zip(rows, counts, strict=True)]
        Path("plain.json").write_text(json.dumps(found))
        return {"best score": max(row[4] for rows in found for row in rows)}
