"""Trains a small network on scikit-learn's bundled digits. Nothing is downloaded."""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import ipukeras as ik

digits = load_digits()
images = digits.images[:, None] / 16
x, test_x, y, test_y = train_test_split(images, digits.target, test_size=0.2, random_state=0)

torch.manual_seed(0)
module = nn.Sequential(
    *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
    *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
    *(nn.Flatten(), nn.Dropout(0.25), nn.Linear(32 * 4 * 4, 10)),
)
model = ik.Model(module)
model.compile(optimizer="adamw", loss="crossentropy", metrics=["accuracy"], learning_rate=3e-3)
model.fit(x, y, batch_size=32, epochs=10, validation_split=0.1)

loss, accuracy = model.evaluate(test_x, test_y)
print(f"Accuracy on held-out digits: {accuracy:.4f}")
