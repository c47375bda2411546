"""A user's own classes, as the files in this folder name them."""

import dataclasses
import functools

import torch
from torch import nn
from torch.nn import functional as F

from ipukeras import poptorch


@dataclasses.dataclass
class Settings:
    width: int = 4


class Classifier(nn.Module):
    """Has tied weights, block marks of both kinds, a function and a tensor as attributes."""

    def __init__(self):
        super().__init__()
        self.settings = Settings()
        self.body = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.25))
        self.activation = functools.partial(F.leaky_relu, negative_slope=0.2)
        self.mix = poptorch.BeginBlock(nn.Linear(4, 4), "mix", ipu_id=1)
        self.again = nn.Linear(4, 4)
        self.again.weight = self.mix.weight
        self.last = poptorch.Block("last", ipu_id=1)
        self.offset = torch.tensor([0.5, -0.5, 0.25, 0.0])
        self.register_buffer("scale", torch.rand(4), persistent=False)

    def forward(self, x, labels=None):
        x = self.mix(self.activation(self.body(x)))
        with self.last:
            logits = self.again(x.view(-1, self.settings.width)) * self.scale + self.offset
            return logits if labels is None else F.cross_entropy(logits, labels)


class Grouped(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(2, 3))

    def forward(self, batch, factor=1.0):
        return (batch["x"] * self.weight).sum(1) * factor + batch["pair"][0]
