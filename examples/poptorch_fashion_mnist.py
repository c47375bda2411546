"""Trains a two-stage pipeline on Fashion-MNIST in float16, written as a PopTorch script.

The import of `poptorch` is the only line that differs from a script for an IPU. The weights and
activations are float16, with stochastic rounding and automatic loss scaling.
"""

import argparse

import torch
from fashion_mnist import load
from torch import nn

from ipukeras import poptorch


def convolution(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.GroupNorm(4, outputs), nn.ReLU()
    )


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(convolution(1, 16), convolution(16, 32))
        self.head = nn.Sequential(
            nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)
        )
        self.loss = nn.CrossEntropyLoss()

    def forward(self, images, labels=None):
        logits = self.head(self.features(images))
        return logits if labels is None else (logits, self.loss(logits, labels))


def dataset(train: bool, rows: int | None) -> torch.utils.data.Dataset:
    images, labels = (torch.from_numpy(array[:rows]) for array in load(train))
    return torch.utils.data.TensorDataset(images.half(), labels)


def train(model: Classifier, data: torch.utils.data.Dataset, epochs: int) -> None:
    options = poptorch.Options().deviceIterations(5).outputMode(poptorch.OutputMode.All)
    options.Training.gradientAccumulation(3)  # two stages need at least three micro-batches
    options.Training.setAutomaticLossScaling(True)
    options.Precision.enableStochasticRounding(True)
    loader = poptorch.DataLoader(options, data, batch_size=40, shuffle=True)
    optimizer = poptorch.optim.AdamW(model.parameters(), lr=3e-3, loss_scaling=256.0)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(loader))

    training_model = poptorch.trainingModel(model.train(), options, optimizer)
    for epoch in range(epochs):
        losses = []
        for images, labels in loader:
            _, loss = training_model(images, labels)
            losses.append(loss.float())
            schedule.step()
            training_model.setOptimizer(optimizer)
        print(f"Epoch {epoch + 1}: loss {torch.cat(losses).mean():.4f}")
    training_model.destroy()


def accuracy(model: Classifier, data: torch.utils.data.Dataset) -> float:
    options = poptorch.Options().deviceIterations(5)
    inference_model = poptorch.inferenceModel(model.eval(), options)
    hits = [
        inference_model(images).argmax(1) == labels
        for images, labels in poptorch.DataLoader(options, data, batch_size=100)
    ]
    return torch.cat(hits).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--rows", type=int, help="use only so many images, at least 600")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model = Classifier().half()
    poptorch.BeginBlock(model.head, "head", ipu_id=1)
    train(model, dataset(True, arguments.rows), arguments.epochs)
    print(f"Test accuracy: {accuracy(model, dataset(False, arguments.rows)):.4f}")


if __name__ == "__main__":
    main()
