"""Trains a small convolutional network on Fashion-MNIST, through the compiled step.

The images come from Debian's `dataset-fashion-mnist` package where that is installed, and
otherwise from torchvision's download.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
from torch import nn

import ipukeras as ik

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")


def _read_idx(name: str, header_bytes: int) -> np.ndarray:
    data = gzip.decompress((DEBIAN_FOLDER / name).read_bytes())
    return np.frombuffer(data, np.uint8, offset=header_bytes)


def load(train: bool) -> tuple[np.ndarray, np.ndarray]:
    """Images from 0 to 1, of shape (N, 1, 28, 28), and their labels."""
    if DEBIAN_FOLDER.is_dir():
        stem = "train" if train else "t10k"
        images = _read_idx(f"{stem}-images-idx3-ubyte.gz", 16)
        labels = _read_idx(f"{stem}-labels-idx1-ubyte.gz", 8)
    else:
        from torchvision.datasets import FashionMNIST

        dataset = FashionMNIST("data", train=train, download=True)
        images, labels = dataset.data.numpy(), dataset.targets.numpy()
    return images.reshape(-1, 1, 28, 28).astype(np.float32) / 255, labels.astype(np.int64)


def network() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.5), nn.Linear(64 * 5 * 5, 10)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--precision", default="float32")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model = ik.Model(network())
    model.compile(
        "adam",
        "crossentropy",
        ["accuracy"],
        learning_rate=ik.schedules.CosineDecay(3e-3, decay_steps=469 * arguments.epochs),
        precision=arguments.precision,
        jit_compile=True,
    )
    model.fit(*load(train=True), batch_size=128, epochs=arguments.epochs)
    _, accuracy = model.evaluate(*load(train=False), batch_size=500)
    print(f"Test accuracy: {accuracy:.4f}")


if __name__ == "__main__":
    main()
