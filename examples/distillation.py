"""Distils a convolutional network into a small dense one, on Fashion-MNIST."""

import argparse

import torch
from fashion_mnist import load, network
from torch import Tensor, nn
from torch.nn import functional

import ipukeras as ik

TEMPERATURE = 3


class Distiller(ik.Model):
    def __init__(self, student: nn.Module, teacher: nn.Module) -> None:
        super().__init__(student)
        self.teacher = teacher.eval()

    def student_loss(self, data: tuple[Tensor, Tensor]) -> Tensor:
        images, labels = data
        with torch.no_grad():
            wanted = (self.teacher(images) / TEMPERATURE).softmax(1)
        logits = self.module(images)
        soft = functional.cross_entropy(logits / TEMPERATURE, wanted) * TEMPERATURE**2
        ik.log("agreement", logits.argmax(1) == wanted.argmax(1))
        return (soft + self.compute_loss(images, labels, logits)) / 2

    def train_step(self, data: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        return {"loss": self.minimize(self.student_loss, data)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--rows", type=int, default=60_000, help="of the training images")
    parser.add_argument("--micro-batch-size", type=int)
    parser.add_argument("--replicas", type=int)
    arguments = parser.parse_args()
    options = {"micro_batch_size": arguments.micro_batch_size, "replicas": arguments.replicas}

    torch.manual_seed(0)
    x, y = (each[: arguments.rows] for each in load(train=True))
    test = load(train=False)

    def train(name: str, model: ik.Model) -> nn.Module:
        model.compile("adam", "crossentropy", ["accuracy"], learning_rate=3e-3, **options)
        model.fit(x, y, batch_size=128, epochs=arguments.epochs)
        print(f"{name}'s test accuracy: {model.evaluate(*test, batch_size=500, verbose=0)[1]:.4f}")
        return model.module

    teacher = train("Teacher", ik.Model(network()))
    student = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
    train("Student", Distiller(student, teacher))


if __name__ == "__main__":
    main()
