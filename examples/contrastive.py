"""Learns features of Fashion-MNIST without labels, as SimCLR does.

Each image is compared with all 1,024 of its batch, though only 32 are in the network at a time.
"""

import argparse

import torch
from fashion_mnist import load
from torch import Tensor, nn
from torch.nn import functional

import ipukeras as ik


def view(images: Tensor) -> Tensor:
    """Each image zoomed, shifted, mirrored and dimmed by chance."""
    zoom, across, down, side, gain = torch.rand(5, len(images), device=images.device)
    zoom, zero = 0.6 + 0.4 * zoom, torch.zeros_like(zoom)
    rows = [zoom * (side - 0.5).sign(), zero, across / 2 - 0.25, zero, zoom, down / 2 - 0.25]
    grid = functional.affine_grid(torch.stack(rows, 1).view(-1, 2, 3), images.shape, False)
    return functional.grid_sample(images, grid, align_corners=False) * (
        0.4 + gain.view(-1, 1, 1, 1)
    )


class Contrastive(ik.Model):
    def __init__(self) -> None:
        encoder = nn.Sequential(
            *(nn.Conv2d(1, 32, 3, padding=1), nn.GroupNorm(4, 32), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(32, 64, 3, padding=1), nn.GroupNorm(4, 64), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(64 * 7 * 7, 256), nn.ReLU()),
        )
        super().__init__(nn.Sequential(encoder, nn.Linear(256, 64)))

    def loss(self, images: Tensor) -> Tensor:
        first, second = (functional.normalize(self.module(view(images))) for _ in range(2))
        logits, twins = first @ second.T / 0.1, torch.arange(len(images), device=images.device)
        ik.log("matched", logits.argmax(1) == twins)
        return functional.cross_entropy(logits, twins)

    def train_step(self, data: Tensor) -> dict[str, Tensor]:
        return {"loss": self.minimize(self.loss, data)}

    def predict_step(self, data: Tensor) -> Tensor:
        return functional.normalize(self.module[0](data))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--rows", type=int, default=60_000, help="of the training images")
    parser.add_argument("--micro-batch-size", type=int, default=32)
    parser.add_argument("--replicas", type=int)
    arguments = parser.parse_args()
    options = {"micro_batch_size": arguments.micro_batch_size, "replicas": arguments.replicas}

    torch.manual_seed(0)
    x, y = (each[: arguments.rows] for each in load(train=True))
    model = Contrastive()
    model.compile("adam", **options)
    model.fit(x, batch_size=1024, epochs=arguments.epochs)
    test_x, test_y = (each[:2000] for each in load(train=False))
    known, unknown = (model.predict(each, 500, verbose=0) for each in (x[:10_000], test_x))
    accuracy = (y[(unknown @ known.T).argmax(1)] == test_y).mean()
    print(f"Test accuracy of the nearest neighbour: {accuracy:.4f}")


if __name__ == "__main__":
    main()
