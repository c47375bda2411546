import copy

import torch
from torch import nn

import ipukeras as ik


class Residual(nn.Module):
    def __init__(self, width=8, inner=32, norm=nn.LayerNorm, dropout=0.0):
        super().__init__()
        self.norm, self.up = norm(width), nn.Linear(width, inner)
        self.dropout, self.down = nn.Dropout(dropout), nn.Linear(inner, width)

    def forward(self, x):
        return x + self.down(self.dropout(self.up(self.norm(x)).tanh()))


class Tower(nn.Module):
    def __init__(self, blocks, width=8):
        super().__init__()
        self.stem, self.blocks = nn.Linear(5, width), nn.ModuleList(blocks)
        self.head = nn.Linear(width, 3)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def tower(depth=4, **options):
    return Tower([Residual(**options) for _ in range(depth)])


def rows(count):
    return torch.randn(count, 5), torch.randint(3, (count,))


def compiled(module, optimizer="sgd", loss="crossentropy", **options):
    """A model of a copy of `module`."""
    model = ik.Model(copy.deepcopy(module))
    model.compile(optimizer, loss, **{"jit_compile": False, "device": "cpu", "seed": 0, **options})
    return model


def assert_same_state(module, reference, **tolerances):
    torch.testing.assert_close(module.state_dict(), reference.state_dict(), **tolerances)
