"""Small networks, and the plain PyTorch loop that meshes are compared with."""

import copy
import functools
import os
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import ipukeras as ik
from ipukeras.compiler_core.distributed import launcher

KEPT = {}  # workers by the size of their mesh, since starting one takes seconds
SGD = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9)
CLASSES = 5


class Skips(nn.Module):
    """The first block's output, and a mask, pass over the middle to the head."""

    def __init__(self, norm=nn.BatchNorm1d):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(6, 8), norm(8), nn.Tanh())
        self.middle = nn.Sequential(nn.Linear(8, 8), norm(8))
        self.last = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 8), nn.Tanh())
        self.head = nn.Linear(16, CLASSES)

    def forward(self, x):
        mask = x[:, :1] > -1
        early = self.first(x)
        late = self.last(self.middle(early))
        return self.head(torch.cat([early, late * mask], 1))


class Tied(nn.Module):
    def __init__(self, words=CLASSES, width=8, **options):
        super().__init__()
        self.words = nn.Embedding(words, width, **options)
        self.body = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.GELU())
        self.decoder = nn.Linear(width, words)
        self.decoder.weight = self.words.weight

    def forward(self, ids):
        return self.decoder(self.body(self.words(ids).mean(1)))


def rows(count):
    generator = torch.Generator().manual_seed(count)
    x = torch.randn(count, 6, generator=generator)
    return x, torch.randint(CLASSES, (count,), generator=generator)


def ids(count, words=CLASSES):
    generator = torch.Generator().manual_seed(count)
    x = torch.randint(words, (count, 3), generator=generator)
    return x, torch.randint(CLASSES, (count,), generator=generator)


def compiled(module, optimizer=SGD, loss="crossentropy", keeps_workers=True, **options):
    """A model of a copy of `module`."""
    model = ik.Model(copy.deepcopy(module))
    defaults = {"jit_compile": False, "seed": 0, "device": "cpu", "micro_batch_size": 4}
    model.compile(optimizer, loss, **(defaults | options))
    plan = runner_of(model).plan
    if keeps_workers and (size := plan.replicas * plan.stages) > 1:
        KEPT[size] = launcher.started(size, plan.device)
    return model


def runner_of(model):
    return model._state.setup.runner


def fit(model, *data, **options):
    return model.fit(*data, **({"batch_size": 12, "shuffle": False, "verbose": 0} | options))


def plain_loop(module, x, y, batch_size=12, micro=4, epochs=1, optimizer=SGD, clip_norm=None):
    """Trains a copy of `module` in this process, on the same micro-batches."""
    module = copy.deepcopy(module)
    optimizer = optimizer(list(module.parameters()))
    for _ in range(epochs):
        for inputs, labels in zip(x.split(batch_size), y.split(batch_size), strict=True):
            for part, wanted in zip(inputs.split(micro), labels.split(micro), strict=True):
                total = functional.cross_entropy(module(part), wanted, reduction="sum")
                (total / len(labels)).backward()
            if clip_norm:
                nn.utils.clip_grad_norm_(module.parameters(), clip_norm)
            optimizer.step()
            optimizer.zero_grad()
    return module


def assert_same(module, expected, tolerance=1e-5):
    ours, theirs = module.state_dict(), expected.state_dict()
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)


def is_running(process_id):
    """A process that has ended may linger as a zombie where no init collects it."""
    try:
        os.kill(process_id, 0)
        with open(f"/proc/{process_id}/stat") as status:
            return status.read().rpartition(")")[2].split()[0] != "Z"
    except ProcessLookupError:
        return False
    except FileNotFoundError:
        return not os.path.isdir("/proc")


def listening(process_id):
    """The addresses on which a process listens, as Linux prints them."""
    links = {os.path.realpath(each) for each in Path(f"/proc/{process_id}/fd").iterdir()}
    tables = [Path(f"/proc/{process_id}/net/{name}") for name in ("tcp", "tcp6")]
    lines = [line.split() for t in tables if t.exists() for line in t.read_text().splitlines()[1:]]
    return {
        fields[1].partition(":")[0]
        for fields in lines
        if fields[3] == "0A" and any(link.endswith(f"socket:[{fields[9]}]") for link in links)
    }


LOOPBACK = {"0100007F", "00000000000000000000000001000000"}
REPLICAS = {"replicas": 2}
STAGES = {"pipeline": ["last"]}
BOTH = REPLICAS | STAGES
