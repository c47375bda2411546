"""A script for an IPU, after PopTorch's tutorials, and the plain loop that it stands for."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.table import flops
from benchmarks.table.data import classes
from benchmarks.table.loops import Result
from benchmarks.table.turns import Turns
from ipukeras import poptorch

BATCH_SIZE, DEVICE_ITERATIONS = 32, 10


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs in ((1, 32), (32, 64)):
            layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(4, outputs)]
            layers += [nn.ReLU(), nn.MaxPool2d(2)]
        layers += [nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)]
        self.layers, self.loss = nn.Sequential(*layers), nn.CrossEntropyLoss()

    def forward(self, images: Tensor, labels: Tensor | None = None) -> Any:
        logits = self.layers(images)
        return logits if labels is None else (logits, self.loss(logits, labels))


class Script(NamedTuple):
    """A turn is an epoch."""

    module: nn.Module
    data: TensorDataset


def script() -> Script:
    rows = 2 * DEVICE_ITERATIONS * BATCH_SIZE
    return Script(Classifier(), TensorDataset(torch.rand(rows, 1, 28, 28), classes(rows)))


def survey(case: Script) -> dict[str, float]:
    forward, both = flops.count(lambda: case.module(*case.data.tensors)[1])
    return {"train": both, "predict": forward}


def _plain_training(case: Script, turns: Turns) -> Result:
    optimizer, losses = torch.optim.AdamW(case.module.parameters()), []
    loader = DataLoader(case.data, BATCH_SIZE)
    for _ in turns:
        for images, labels in loader:
            optimizer.zero_grad()
            _, loss = case.module(images, labels)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return {"first losses": losses[DEVICE_ITERATIONS - 1 : len(loader) : DEVICE_ITERATIONS]}


def _training(case: Script, turns: Turns) -> Result:
    options = poptorch.Options().deviceIterations(DEVICE_ITERATIONS)
    loader = poptorch.DataLoader(options, case.data, BATCH_SIZE)
    optimizer = poptorch.optim.AdamW(case.module.parameters())
    model = poptorch.trainingModel(case.module, options, optimizer)
    losses = [model(images, labels)[1].item() for _ in turns for images, labels in loader]
    return {"first losses": losses[: len(loader)]}


@torch.no_grad()
def _plain_inference(case: Script, turns: Turns) -> Result:
    module, loader = case.module.eval(), DataLoader(case.data, BATCH_SIZE)
    for _ in turns:
        output = torch.cat([module(images) for images, _ in loader])
    return {"output": output.numpy()}


def _inference(case: Script, turns: Turns) -> Result:
    options = poptorch.Options().deviceIterations(DEVICE_ITERATIONS)
    loader = poptorch.DataLoader(options, case.data, BATCH_SIZE)
    model = poptorch.inferenceModel(case.module.eval(), options)
    for _ in turns:
        output = torch.cat([model(images) for images, _ in loader])
    return {"output": output.numpy()}


METHODS = {"train": (_plain_training, _training), "predict": (_plain_inference, _inference)}
