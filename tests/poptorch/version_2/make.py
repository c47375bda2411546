"""Wrote this folder's files, with the release 1741afc: version 1's, and some more.

Run as `python -m tests.poptorch.version_2.make`.
"""

import copy
import lzma
from pathlib import Path

import torch
from torch import nn

from ipukeras import poptorch
from tests.poptorch.version_1 import make
from tests.support.old_files import anonymous_folder

HERE = Path(__file__).parent
OPTIMIZERS = {
    "SGD": {"momentum": 0.9, "loss_scaling": 4.0},
    "Adam": {},
    "AdamW": {"weight_decay": 0.1},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "LAMB": {},
}


def training(name, rate=0.05):
    module = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    optimizer = getattr(poptorch.optim, name)(module.parameters(), rate, **OPTIMIZERS[name])
    return module, optimizer, poptorch.trainingModelWithLoss(module, nn.MSELoss(), None, optimizer)


def batch():
    x = torch.arange(24.0).view(8, 3).sin()
    return x, x[:, :2].cos()


def train(executor):
    for _ in range(2):
        executor(*batch())


def main():
    make.main(HERE)
    checkpoints = {}
    for name in OPTIMIZERS:
        module, optimizer, executor = training(name)
        train(executor)
        states = {"module": dict(module.state_dict()), "optimizer": optimizer.state_dict()}
        checkpoints[name] = copy.deepcopy(states)
        train(executor)
        checkpoints[name]["next"] = dict(module.state_dict())
    *_, executor = training("Adam")
    executor.compileAndExport("exported", *batch())
    (HERE / "exported.poptorch.xz").write_bytes(lzma.compress(Path("exported").read_bytes()))
    train(executor)
    checkpoints["exported"] = dict(executor.state_dict())
    torch.save(checkpoints, HERE / "checkpoints.pt")


if __name__ == "__main__":
    with anonymous_folder():
        main()
