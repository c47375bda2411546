"""A plain PyTorch loop to compare with, and small models."""

import contextlib
import copy
import logging

import torch
from torch import nn

import ipukeras as ik


def mlp(inputs=5, outputs=3):
    return nn.Sequential(nn.Linear(inputs, 7), nn.Tanh(), nn.Linear(7, outputs))


def normed(inputs=5, outputs=3):
    return nn.Sequential(
        nn.Linear(inputs, 7, bias=False), nn.BatchNorm1d(7), nn.Tanh(), nn.Linear(7, outputs)
    )


def table(rows=37, inputs=5, classes=3):
    return torch.randn(rows, inputs), torch.randint(classes, (rows,))


def compiled(module, optimizer="sgd", loss="crossentropy", metrics=None, **options):
    model = ik.Model(module)
    model.compile(optimizer, loss, metrics, **{"jit_compile": False, "device": "cpu", **options})
    return model


def fit(model, *data, **options):
    return model.fit(*data, **{"shuffle": False, "verbose": 0, **options}).history


def plain_loop(module, make_optimizer, loss_of, rows, batch_size, epochs=1, after_step=None):
    """Trains a copy. `loss_of(module, rows)` is the loss of a slice of the data."""
    module = copy.deepcopy(module)
    optimizer = make_optimizer(module.parameters())
    for _ in range(epochs):
        for start in range(0, rows, batch_size):
            optimizer.zero_grad()
            loss_of(module, slice(start, start + batch_size)).backward()
            optimizer.step()
            if after_step:
                after_step(optimizer)
    return module


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)


def assert_same(ours, theirs, tolerance=1e-5):
    """Weights and buffers."""
    torch.testing.assert_close(
        ours.state_dict(), theirs.state_dict(), rtol=tolerance, atol=tolerance
    )


@contextlib.contextmanager
def notices():
    """What the user is told."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("ipukeras").addHandler(handler)
    try:
        yield lines
    finally:
        logging.getLogger("ipukeras").removeHandler(handler)


def causes(model):
    """Why each program was made."""
    return list(model._state.setup.runner.jit.compilations)
