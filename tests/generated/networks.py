"""The modules and losses that a generated run is put together from."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

WIDTH, CLASSES, WORDS = 6, 4, 11


def dense():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.second(self.first(x).tanh())


class Normed(nn.Module):
    def __init__(self, is_asleep=False):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH, eps=0.1).train(not is_asleep)

    def forward(self, x):
        return self.norm(x.flatten(0, -2)).view_as(x)


class Stateful(nn.Module):
    """Rebinds one buffer and changes another in place, and reads both."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(WIDTH))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64), persistent=False)

    def forward(self, x):
        output = x - self.centre + 0.01 * self.calls
        if self.training:
            self.centre = 0.7 * self.centre + 0.3 * x.detach().flatten(0, -2).mean(0)
            self.calls += 1
        return output


class Growing(nn.Module):
    """Its buffer gets longer with each pass, as a memory bank does."""

    def __init__(self):
        super().__init__()
        self.register_buffer("bank", torch.zeros(1, WIDTH))

    def forward(self, x):
        output = x + 0.1 * self.bank.mean(0)
        if self.training:
            self.bank = torch.cat([self.bank, x.detach().flatten(0, -2).mean(0, keepdim=True)])
        return output


class Noisy(nn.Module):
    """Differs between its modes, without drawing numbers."""

    def forward(self, x):
        return x * 1.3 if self.training else x


class Lazy(nn.LazyLinear):
    """Gets the same weights, whenever it is first called."""

    def reset_parameters(self):
        for weight in () if self.has_uninitialized_params() else self.parameters():
            drawn = torch.rand(weight.shape, generator=torch.Generator().manual_seed(0))
            weight.data.copy_(0.8 * drawn - 0.4)


def pruned():
    block = dense()
    prune.l1_unstructured(block[0], "weight", amount=5)
    return block


def halve(layer, inputs, output):
    return output / 2


def hooked():
    block = dense()
    block[0].register_forward_hook(halve)
    return block


def with_spare_weight():
    block = dense()
    block[0].spare = nn.Parameter(torch.ones(2))
    return block


BLOCKS = {
    "dense": dense,
    "tied": Tied,
    "lazy": lambda: Lazy(WIDTH),
    "batch norm": Normed,
    "batch norm in eval mode": lambda: Normed(is_asleep=True),
    "stateful": Stateful,
    "growing": Growing,
    "two modes": Noisy,
    "pruned": pruned,
    "hooked": hooked,
    "frozen": lambda: dense().requires_grad_(False),
    "unused weight": with_spare_weight,
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)),
}
# These see one micro-batch at a time, so replicas learn something else with them.
COUPLING = {"batch norm", "stateful", "growing"}


class Network(nn.Module):
    """Its classes come last. A `gain` of NaN spoils the loss."""

    def __init__(self, task, blocks, outputs):
        super().__init__()
        self.task, self.outputs, self.gain = task, outputs, torch.ones(())
        if task == "images":
            pool = nn.AdaptiveAvgPool2d(1), nn.Flatten()
            self.stem = nn.Sequential(nn.Conv2d(2, WIDTH, 3, padding=1), nn.Tanh(), *pool)
        else:
            self.stem = nn.Embedding(WORDS, WIDTH) if task == "tokens" else nn.Linear(3, WIDTH)
        self.blocks = nn.Sequential(*(BLOCKS[name]() for name in blocks))
        self.head = nn.Linear(WIDTH, CLASSES)
        self.side = None if outputs == "one" else nn.Linear(WIDTH, CLASSES)

    def forward(self, x):
        features = self.blocks(self.stem(x)) * self.gain
        if self.side is None:
            return self.head(features)
        main, side = self.head(features), self.side(features)
        return (main, side) if self.outputs == "tuple" else {"main": main, "side": side}


def entropy(output, target, **options):
    return F.cross_entropy(output.flatten(0, -2), target.flatten(), **options)


class Prototypes(nn.Module):
    """A loss with a weight, a buffer and two modes."""

    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.eye(CLASSES))
        self.register_buffer("rows", torch.zeros((), dtype=torch.int64))

    def forward(self, output, target):
        if self.training:
            self.rows.add_(len(target))
        return entropy(output @ self.centres * (0.8 if self.training else 1), target)


class Objective:
    """`given` is for `compile`, and calling it is for the plain loop. `state` is what it holds."""

    def __init__(self, name):
        self.name, self.state, self.options = name, nn.Module(), {}
        self.given = name if name == "crossentropy" else entropy
        if name == "torch's, weighted":
            self.options = {"weight": torch.tensor([1, 2, 0.5, 1]), "label_smoothing": 0.1}
            self.given = nn.CrossEntropyLoss(**self.options)
        elif name == "module":
            self.given = self.state = Prototypes()
        elif name == "function of a module":
            inner = self.state = Prototypes()
            self.given = lambda output, target: inner(output, target)
        elif name == "function of a weight":
            heat = self.state.heat = nn.Parameter(torch.tensor(1.5))
            self.given = lambda output, target: entropy(output / heat, target)

    def __call__(self, output, target):
        is_named = self.name in ("crossentropy", "torch's, weighted")
        return entropy(output, target, **self.options) if is_named else self.given(output, target)

    def weighted(self, output, target, weights):
        each = entropy(output, target, reduction="none", **self.options).view(len(target), -1)
        return each.sum(1) @ weights / self.count(target)

    def count(self, target):
        """What a batch's mean is over, and so its weight in the epoch."""
        labels = target[target != -100]
        return float(self.options.get("weight", torch.ones(CLASSES))[labels].sum())


LOSSES = ["crossentropy", "torch's, weighted", "function", "module"]
LOSSES += ["function of a module", "function of a weight"]


def spread(output, target):
    """A metric that no mean over batches gives."""
    return output[target != -100][:, 0].std(unbiased=False)
