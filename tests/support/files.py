import contextlib
import copy
import csv
import random
import resource

import numpy as np
import torch
from torch import nn

import ipukeras as ik


def network(seed=0):
    if seed is not None:
        torch.manual_seed(seed)
    layers = [nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 3)]
    return nn.Sequential(*layers)


def compiled(module=None, optimizer="adam", loss="crossentropy", metrics=("accuracy",), **options):
    model = ik.Model(network() if module is None else module)
    model.compile(optimizer, loss, list(metrics), **{"jit_compile": False, **options})
    return model


def arrays(rows=37, seed=1):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 4, generator=generator)
    return x, x[:, :3].argmax(1)


class Augmented:
    """Draws from all three global generators."""

    def __init__(self, num_workers=0):
        self.x, self.y = arrays()
        self.num_workers = num_workers

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        noise = torch.randn(4) + random.random() + float(np.random.rand())
        return self.x[row] + 0.1 * noise, self.y[row]


def fit(model, *callbacks, epochs=3, data=None, **options):
    """Five updates an epoch, of which the last is short."""
    options = {"batch_size": 8, "verbose": 0, **options}
    return model.fit(*(data or arrays()), epochs=epochs, callbacks=callbacks, **options)


def state(model):
    return copy.deepcopy(model.module.state_dict())


def assert_same(these, those):
    torch.testing.assert_close(these, those, rtol=0, atol=0)


def scripted(values, name="val_loss"):
    return ik.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: logs.update({name: values[epoch]})
    )


class Recorder(ik.callbacks.Callback):
    """The module's state and the learning rate after each epoch."""

    def __init__(self):
        self.states, self.rates = [], []

    def on_epoch_end(self, epoch, logs=None):
        self.states.append(state(self.model))
        self.rates.append(self.model.learning_rate)


class Crash(Exception):
    pass


def at_call(hook, count, action):
    """Raises `action` if it is an exception's class, or else calls it, at that call of `hook`."""
    calls = []

    def function(*arguments):
        calls.append(None)
        if len(calls) == count:
            if isinstance(action, type):
                raise action
            action()

    return ik.callbacks.LambdaCallback(**{hook: function})


def table(path, **dialect):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, **dialect))


def events(folder):
    """Everything in the files, with no purging of doubled steps."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    guidance = dict.fromkeys(("scalars", "histograms", "images", "tensors"), 0)
    return EventAccumulator(str(folder), guidance, purge_orphaned_data=False).Reload()


def points(folder, tag):
    return [(event.step, event.value) for event in events(folder).Scalars(tag)]


def steps(folder, tag):
    return [step for step, _ in points(folder, tag)]


@contextlib.contextmanager
def files_limited_to(size):
    """Writes fail part of the way through, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
