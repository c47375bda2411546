"""Trains a GAN on Fashion-MNIST, with two optimizers, and draws its images to gan.png."""

import argparse

import torch
from fashion_mnist import load
from torch import Tensor, nn
from torch.nn import functional
from torchvision.utils import save_image

import ipukeras as ik

NOISE = 64


class GAN(ik.Model):
    def __init__(self) -> None:
        generator = nn.Sequential(
            *(nn.Linear(NOISE, 256), nn.ReLU(), nn.Linear(256, 512), nn.ReLU()),
            *(nn.Linear(512, 784), nn.Sigmoid(), nn.Unflatten(1, (1, 28, 28))),
        )
        critic = nn.Sequential(
            *(nn.Flatten(), nn.Linear(784, 512), nn.LeakyReLU(0.2)),
            *(nn.Linear(512, 256), nn.LeakyReLU(0.2), nn.Linear(256, 1)),
        )
        super().__init__(nn.ModuleDict({"g": generator, "d": critic}))
        self.generator, self.critic = generator, critic

    def fakes(self, count: int, device: torch.device) -> Tensor:
        return self.generator(torch.randn(count, NOISE, device=device))

    def critic_loss(self, images: Tensor) -> Tensor:
        real = self.critic(images)
        fake = self.critic(self.fakes(len(images), images.device).detach())
        ik.log("fooled", fake > 0)
        return functional.softplus(-real).mean() + functional.softplus(fake).mean()

    def generator_loss(self, images: Tensor) -> Tensor:
        return functional.softplus(-self.critic(self.fakes(len(images), images.device))).mean()

    def train_step(self, data: Tensor) -> dict[str, Tensor]:
        return {
            "d": self.minimize(self.critic_loss, data, optimizer="d"),
            "g": self.minimize(self.generator_loss, data, optimizer="g"),
        }

    def predict_step(self, data: Tensor) -> Tensor:
        return self.generator(data)


def adam(parameters: list[nn.Parameter]) -> torch.optim.Adam:
    return torch.optim.Adam(parameters, 2e-4, betas=(0.5, 0.999))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--rows", type=int, default=60_000, help="of the training images")
    parser.add_argument("--micro-batch-size", type=int)
    parser.add_argument("--replicas", type=int)
    arguments = parser.parse_args()
    options = {"micro_batch_size": arguments.micro_batch_size, "replicas": arguments.replicas}

    torch.manual_seed(0)
    model = GAN()
    model.compile({"d": adam, "g": adam}, **options)  # each gets the submodule of its name
    model.fit(load(train=True)[0][: arguments.rows], batch_size=128, epochs=arguments.epochs)
    save_image(torch.from_numpy(model.predict(torch.randn(64, NOISE))), "gan.png")


if __name__ == "__main__":
    main()
