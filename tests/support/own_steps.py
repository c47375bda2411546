"""A GAN, distillation and a contrastive model, each with its plain PyTorch loop."""

import copy

import torch
from torch import nn
from torch.nn import functional as F

import ipukeras as ik
from tests.support.training import mlp, sgd

ROWS, BATCH = 29, 12


def batches(*data, epochs=2):
    return [each for _ in range(epochs) for each in zip(*(d.split(BATCH) for d in data))]  # noqa: B905


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def adam(parameters):
    return torch.optim.Adam(parameters, 0.01, eps=1e-3)


def critic_loss(parts, real, noise):
    fake = parts["g"](noise).detach()
    return F.softplus(-parts["d"](real)).mean() + F.softplus(parts["d"](fake)).mean()


def generator_loss(parts, noise):
    return F.softplus(-parts["d"](parts["g"](noise))).mean()


class GAN(ik.Model):
    """Its noise comes as `y`. The critic is updated twice in a step."""

    def __init__(self):
        super().__init__(nn.ModuleDict({"g": mlp(3, 5), "d": mlp(5, 1)}))

    def compiled(self, **options):
        self.compile({"d": adam, "g": sgd(self.module["g"].parameters())}, **options)
        return self

    def critic_loss(self, data):
        return critic_loss(self.module, *data)

    def train_step(self, data):
        self.minimize(self.critic_loss, data, optimizer="d")
        d = self.minimize(self.critic_loss, data, optimizer="d")
        g = self.minimize(lambda noise: generator_loss(self.module, noise), data[1], optimizer="g")
        return {"d": d, "g": g}

    def plain_loop(self, x, noise):
        parts, found = copy.deepcopy(self.module), []
        d, g = adam(parts["d"].parameters()), sgd(parts["g"].parameters())
        for real, z in batches(x, noise):
            descend(d, critic_loss(parts, real, z))
            of_critic = descend(d, critic_loss(parts, real, z))
            found.append({"d": of_critic, "g": descend(g, generator_loss(parts, z))})
        return parts, found


def distance(student, teacher, x):
    with torch.no_grad():
        wanted = teacher(x).softmax(1)
    return F.kl_div(student(x).log_softmax(1), wanted, reduction="batchmean")


@torch.no_grad()
def follow(teacher, student):
    for theirs, ours in zip(teacher.parameters(), student.parameters(), strict=True):
        theirs.lerp_(ours, 0.2)


class Distiller(ik.Model):
    """A moving-average teacher beside the module, and a share that falls at each step."""

    def __init__(self):
        super().__init__(mlp())
        self.teacher, self.share = mlp(), torch.tensor(1.0)

    def compiled(self, **options):
        self.compile(sgd, "mse", **options)
        return self

    def loss(self, data):
        x, y = data
        soft = distance(self.module, self.teacher, x)
        ik.log("soft", soft)
        return self.compute_loss(x, y, self.module(x)) + self.share * soft

    def train_step(self, data):
        loss = self.minimize(self.loss, data)
        follow(self.teacher, self.module)
        self.share = self.share * 0.9
        return {"loss": loss}

    def plain_loop(self, x, y):
        student, teacher, found = copy.deepcopy(self.module), copy.deepcopy(self.teacher), []
        optimizer = sgd(student.parameters())
        for step, (rows, wanted) in enumerate(batches(x, y)):
            soft = distance(student, teacher, rows)
            loss = descend(optimizer, F.mse_loss(student(rows), wanted) + 0.9**step * soft)
            found.append({"loss": loss, "soft": soft.item()})
            follow(teacher, student)
        return student, found


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.scale = mlp(5, 4), mlp(3, 4), nn.Parameter(torch.tensor(1.0))

    def forward(self, x, y):
        logits = F.normalize(self.left(x)) @ F.normalize(self.right(y)).T * self.scale.exp()
        return F.cross_entropy(logits, torch.arange(len(x)))


class Contrastive(ik.Model):
    def __init__(self):
        super().__init__(Towers())

    def compiled(self, **options):
        self.compile(sgd, **options)
        return self

    def train_step(self, data):
        return {"loss": self.minimize(lambda rows: self.module(*rows), data)}

    def plain_loop(self, x, y):
        towers = copy.deepcopy(self.module)
        optimizer = sgd(towers.parameters())
        return towers, [{"loss": descend(optimizer, towers(*rows))} for rows in batches(x, y)]


KINDS = [GAN, Distiller, Contrastive]


def data():
    generator = torch.Generator().manual_seed(1)
    return torch.randn(ROWS, 5, generator=generator), torch.randn(ROWS, 3, generator=generator)


def epoch_means(found):
    """Of the last epoch, over its rows."""
    sizes = [len(part) for part in torch.arange(ROWS).split(BATCH)]
    pairs = list(zip(found[-len(sizes) :], sizes, strict=True))
    return {name: sum(logs[name] * n for logs, n in pairs) / ROWS for name in found[0]}
