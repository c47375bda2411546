import functools
import types

import numpy as np
import pandas as pd
import pytest
import torch
from torchvision import transforms

from ipukeras.compiler_core import Outline, WideReach

SETTINGS = {"crop": 8}


class Store:
    """It owns a resource, so no copy would be made of it."""

    mode = "rgb"

    def __del__(self):
        pass


class Images:
    size = 4

    def __init__(self):
        self.paths, self.labels = [f"{n}.png" for n in range(5000)], np.zeros(5000)
        self.transform = transforms.Compose([transforms.RandomHorizontalFlip()])
        self.options = functools.partial(print, types.SimpleNamespace(rate=0.5))
        self.weights, self.frame = (
            torch.ones(3),
            pd.DataFrame({"label": [0, 1], "text": ["a", "b"]}),
        )
        self.store, self.rows = Store(), [{"label": 0} for _ in range(5000)]

    def __getitem__(self, row):
        return [SETTINGS["crop"] for _ in range(self.size)]


@pytest.mark.parametrize(
    "change",
    [
        lambda data, patch: data.paths.reverse(),
        lambda data, patch: data.paths.__setitem__(1234, "other.png"),
        lambda data, patch: data.labels.put(4321, 1),
        lambda data, patch: data.weights.mul_(2),
        lambda data, patch: data.frame.loc.__setitem__((1, "label"), 5),
        lambda data, patch: data.frame.__setitem__("text", ["a", "c"]),
        lambda data, patch: data.transform.transforms.pop(),
        lambda data, patch: setattr(data.transform.transforms[0], "p", 0.1),
        lambda data, patch: setattr(data.options.args[0], "rate", 0.25),
        lambda data, patch: setattr(data.store, "mode", "grey"),
        lambda data, patch: [row.update(label=1) for row in data.rows],
        lambda data, patch: patch.setattr(Images, "size", 5),
        lambda data, patch: patch.setitem(SETTINGS, "crop", 9),
        lambda data, patch: patch.setitem(globals(), "SETTINGS", {"crop": 9}),
    ],
)
def test_a_change_is_noticed_and_a_reading_is_not(change, monkeypatch):
    found = WideReach(data := Images())
    before = Outline.of(found, 10_000)
    data[0], data.transform(torch.ones(1, 2, 2)), setattr(data.options.args[0], "rate", 1 / 2)
    assert before.matches(Outline.of(found, 10_000))
    change(data, monkeypatch)
    assert not before.matches(Outline.of(found, 10_000))
