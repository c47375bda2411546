"""A .poptorch file holds no code and no rows, and reading one calls nothing that it names."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from ipukeras import poptorch

pytestmark = pytest.mark.usefixtures("in_own_folder")
MADE = []


class Noted(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)
        MADE.append(self)


class Call:
    def __init__(self, *reduction):
        self.reduction = reduction

    def __reduce__(self):
        return self.reduction


@pytest.mark.parametrize(
    "call",
    [
        Call(os.mkdir, ("ran",)),
        Call(Noted, ()),
        Call(torch.storage._load_from_bytes, (pickle.dumps(Call(os.mkdir, ("ran",))),)),
        Call(torch._tensor._rebuild_from_type_v2, (os.mkdir, torch.Tensor, ("ran",), {})),
    ],
)
def test_what_a_file_asks_for_is_not_called(call):
    MADE.clear()
    contents = {"version": poptorch.__version__, "format_version": 1, "options": call}
    Path("file").write_bytes(b"ipukeras.poptorch\n" + pickle.dumps(contents))
    with pytest.raises(AssertionError, match=r"no code is run|damaged"):
        poptorch.load("file")
    assert not Path("ran").exists()
    assert not MADE


def test_local_classes_and_functions_are_left_out_and_passed_in():
    class Local(nn.Linear):
        def forward(self, x):
            return super().forward(x) * 7654321e-7

    def loss(output, target):
        return (output - target).square().mean()

    x, y, module = torch.randn(4, 3), torch.randn(4, 2), Local(3, 2)
    optimizer = poptorch.optim.Adam(module.parameters(), 0.1)
    executor = poptorch.trainingModelWithLoss(module, loss, optimizer=optimizer)
    executor(x, y)
    executor.save("file")
    assert os.path.basename(__file__).encode() not in Path("file").read_bytes()
    with pytest.raises(AssertionError, match=r"Local.*model="):
        poptorch.load("file", loss=loss)
    with pytest.raises(AssertionError, match="does not fit"):
        poptorch.load("file", model=Local(3, 3), loss=loss)
    loaded = poptorch.load("file", model=Local(3, 2), loss=loss)
    for _ in range(2):
        torch.testing.assert_close(loaded(x, y), executor(x, y), rtol=0, atol=0)


def test_usual_attributes_come_back_and_a_view_comes_without_the_data_behind_it():
    rows, module = torch.randn(100, 3), nn.Linear(3, 2)
    module.register_buffer("anchors", rows[:2])
    module.more = {"f": torch.relu, "n": np.float32(2), "s": {1}, "d": torch.device("cpu")}
    module.array = np.arange(3.0)
    executor = poptorch.inferenceModel(module)
    executor.compileAndExport("file", rows[50:52])
    assert sum(row.numpy().tobytes() in Path("file").read_bytes() for row in rows) == 2
    loaded = poptorch.load("file").model
    assert (loaded.more, loaded.array.tolist()) == (module.more, [0, 1, 2])
