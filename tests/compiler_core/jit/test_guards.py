"""Whatever Python the step reads may change between updates, and the result is a plain loop's."""

import argparse
import collections
import copy
import dataclasses
import functools
import random
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ipukeras as ik
from ipukeras.compiler_core import CompileError
from ipukeras.compiler_core.jit import cost, policy
from tests.support.training import assert_same, causes, compiled, fit, mlp, notices, sgd, table

GAIN = 1.0
installed = types.ModuleType("installed")
installed.__file__ = "/usr/lib/python3/site-packages/installed.py"
installed.k = 1.0


@dataclasses.dataclass(slots=True)
class Slots:
    k: float = 1.0


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * Restless.strength


def with_default(x, k=1.0):
    return x * k


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(5, 4)
        self.heads = nn.ModuleList([nn.Linear(4, 3), nn.Linear(4, 3)])
        self.head, self.activation = self.heads[0], nn.ReLU
        self.long, self.recent = [1.0] * 2000, collections.deque([1.0], 1)
        self.slots, self.array, self.tensor = Slots(), np.ones(4, np.float32), torch.ones(4)
        self.choices = [argparse.Namespace(k=1.0), argparse.Namespace(k=0.5)]
        self.choice, self.partial = self.choices[0], functools.partial(with_default, k=1.0)

    def forward(self, x):
        x = Reversal.apply(self.activation()(self.body(x))) * self.tensor
        x = self.partial(with_default(x)) * torch.from_numpy(self.array)
        factors = GAIN, installed.k, Restless.k, self.long[1500], self.recent[0], self.slots.k
        for factor in (*factors, self.choice.k):
            x = x * factor
        return self.head(x)


class Penalised:
    def __init__(self):
        self.args = types.SimpleNamespace(loss=types.SimpleNamespace(beta=0.0))

    def __call__(self, output, target):
        return F.cross_entropy(output, target) + self.args.loss.beta * output.square().mean()


CHANGES = {
    "nested setting of the loss": lambda m, loss, k: setattr(loss.args.loss, "beta", k),
    "global": lambda m, loss, k: setattr(sys.modules[__name__], "GAIN", k),
    "installed module": lambda m, loss, k: setattr(installed, "k", k),
    "class attribute": lambda m, loss, k: setattr(Restless, "k", k),
    "read in backward": lambda m, loss, k: setattr(Restless, "strength", k),
    "default argument": lambda m, loss, k: setattr(with_default, "__defaults__", (k,)),
    "partial": lambda m, loss, k: m.partial.keywords.update(k=k),
    "long list": lambda m, loss, k: m.long.__setitem__(1500, k),
    "deque": lambda m, loss, k: m.recent.append(k),
    "slots": lambda m, loss, k: setattr(m.slots, "k", k),
    "array in place": lambda m, loss, k: m.array.fill(k),
    "tensor in place": lambda m, loss, k: m.tensor.fill_(k),
    "new tensor": lambda m, loss, k: setattr(m, "tensor", torch.full((4,), k)),
    "other head": lambda m, loss, k: setattr(m, "head", m.heads[m.head is m.heads[0]]),
    "other object": lambda m, loss, k: setattr(m, "choice", m.choices[m.choice is m.choices[0]]),
    "other class": lambda m, loss, k: setattr(m, "activation", nn.GELU),
    "frozen": lambda m, loss, k: m.body.bias.requires_grad_(False),
    "hook": lambda m, loss, k: m.body.register_forward_hook(lambda _, __, output: output * k),
}


def fresh():
    global GAIN
    GAIN = installed.k = Restless.k = Restless.strength = 1.0
    with_default.__defaults__ = (1.0,)
    torch.manual_seed(0)
    return Restless(), Penalised()


def assert_follows_the_loop(script, through_generator=False, **options):
    """`script` has, for each update, the changes made before it."""
    x, y = (part.split(4) for part in table(4 * len(script)))

    def change(update, module, loss):
        for name, k in script[update]:
            CHANGES[name](module, loss, k)

    twin, loss = fresh()
    optimizer = sgd(twin.parameters())
    for update in range(len(script)):
        change(update, twin, loss)
        optimizer.zero_grad()
        loss(twin(x[update]), y[update]).backward()
        optimizer.step()
    module, loss = fresh()
    model = compiled(module, sgd, loss, **options)

    def batches():
        for update in range(len(script)):
            change(update, module, loss)
            yield x[update], y[update]

    if through_generator:
        fit(model, batches)
    else:
        hook = ik.callbacks.LambdaCallback(
            on_train_batch_begin=lambda n, _: change(n, module, loss)
        )
        fit(model, torch.cat(x), torch.cat(y), batch_size=4, callbacks=[hook])
    assert_same(module, twin)
    return model


@pytest.mark.parametrize("name", sorted(CHANGES.keys() - {"hook"}))
def test_each_kind_of_change_is_seen_even_in_a_generator(name, captures):
    assert_follows_the_loop([[], [(name, 0.5)], []], through_generator=True, jit_compile=True)
    assert len(captures) == (1 if "tensor" in name else 2)


@pytest.mark.parametrize("seed", range(4))
def test_random_changes_between_updates(seed, captures, always_pays):
    rng = random.Random(seed)
    script = [
        [
            (name, rng.uniform(0.5, 1.2))
            for name in rng.sample(sorted(CHANGES), rng.choice([0, 0, 2]))
        ]
        for _ in range(9)
    ]
    options = {"jit_compile": "auto", "micro_batch_size": rng.choice([None, 2])}
    assert_follows_the_loop([[]] * 5 + script, seed % 2, **options)
    assert captures


@pytest.mark.parametrize("options", [{"pipeline": ["heads"]}, {"replicas": 2}], ids=str)
def test_changes_reach_every_rank(options):
    names = sorted(CHANGES.keys() - {"hook", "default argument", "installed module"})
    assert_follows_the_loop([[], [(name, 0.9) for name in names], [("global", 0.5)]], **options)


def test_predict_follows_a_head_that_is_swapped_and_swapped_back(captures):
    (module, _), x = fresh(), table(4)[0]
    model = compiled(module, jit_compile=True)
    for head in (0, 1, 0):
        module.head = module.heads[head]
        torch.testing.assert_close(torch.from_numpy(model.predict_on_batch(x)), module(x))
    assert len(captures) == 2


def test_a_value_that_keeps_changing_ends_in_the_eager_tier(captures, monkeypatch):
    monkeypatch.setattr(policy, "MOST_STATES", 3)
    script = [[("nested setting of the loss", n / 8)] for n in range(6)]
    with notices() as said:
        model = assert_follows_the_loop(script, jit_compile=True)
    assert causes(model) == ["first use", *["loss.args.loss.beta changed"] * 2]
    assert "goes on eagerly" in said[-1]


def test_an_attribute_of_the_model_and_a_tensor_among_the_loss_weights_are_followed(captures):
    (x, y), models = table(8), []
    for jit in (True, False):
        torch.manual_seed(0)
        model, weight = ik.Model(mlp()), torch.tensor(1.0)
        model.beta = 1.0

        def loss(output, target, model=model):
            return model.beta * F.cross_entropy(output, target)

        def anneal(epoch, logs, model=model, weight=weight):
            model.beta, _ = 0.5, weight.mul_(3)

        model.compile("sgd", [loss], loss_weights=[weight], learning_rate=0.1, jit_compile=jit)
        fit(model, x, y, epochs=3, callbacks=[ik.callbacks.LambdaCallback(on_epoch_end=anneal)])
        models.append(model)
    assert_same(*(model.module for model in models))
    assert models[0].history.history["loss"][2] > 3 * models[0].history.history["loss"][0]


class Reader(nn.Linear):
    def __init__(self, read):
        super().__init__(5, 3)
        self.read, self.k = read, torch.tensor(4.0)
        self.inner = types.SimpleNamespace(calls=0, rng=random.Random(0), seen=[])

    def forward(self, x):
        return super().forward(x) * self.read(self)


def counts(self):
    self.inner.calls += 1
    return 1 / self.inner.calls


def is_first(self):
    first, self.is_new = getattr(self, "is_new", True), False
    return 3.0 if first else 1.0


@pytest.mark.filterwarnings("ignore:__array_wrap__")
@pytest.mark.parametrize(
    "read",
    [
        counts,
        lambda self: self.inner.rng.random(),
        lambda self: self.inner.seen.append(1) or len(self.inner.seen),
        lambda self: self.k.item(),
        lambda self: (self.k * 2).item(),
        lambda self: torch.arange(self.k).sum(),
        lambda self: float(np.sqrt(self.k)),
        lambda self: 1 + 0 * np.random.default_rng().random(),
    ],
)
def test_what_no_guard_can_cover_stays_eager(read, captures, always_pays):
    (x, y), module = table(32), Reader(read)
    models = [compiled(copy.deepcopy(module), sgd, jit_compile=jit) for jit in ("auto", False)]
    with notices() as said:
        for model in models:
            fit(model, x, y, batch_size=4)
    assert_same(*(model.module for model in models))
    assert (captures, len(said)) == ([], 1)
    with pytest.raises(CompileError):
        fit(compiled(module, jit_compile=True), x, y)


def test_a_first_step_that_differs_is_made_eagerly(captures):
    (x, y), module = table(12), Reader(is_first)
    models = [compiled(copy.deepcopy(module), sgd, jit_compile=jit) for jit in (True, False)]
    for model in models:
        fit(model, x, y, batch_size=4)
    assert_same(*(model.module for model in models))
    assert len(captures) == 1


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(
            nn.Linear(5, 8), nn.Dropout(0.4), nn.Linear(8, 8), nn.Dropout1d()
        )
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x = self.block(x)
        x = (x + torch.randn_like(x) + torch.rand_like(x))[:, None, None].expand(-1, 1, 3, -1)
        return self.head(F.scaled_dot_product_attention(x, x, x, dropout_p=0.3).mean((1, 2)))


@pytest.mark.parametrize(
    "options", [{}, {"recompute": ["block"]}, {"micro_batch_size": 3}], ids=str
)
def test_both_tiers_draw_the_same_numbers(options, captures):
    (x, y), module = table(18), Noisy()
    models = [
        compiled(copy.deepcopy(module), sgd, jit_compile=jit, seed=seed, **options)
        for jit, seed in ((True, 1), (False, 1), (False, 2))
    ]
    losses = [fit(model, x, y, batch_size=6, epochs=2)["loss"] for model in models]
    assert_same(models[0].module, models[1].module)
    assert losses[1] != pytest.approx(losses[2], rel=0.01)


def test_a_recomputed_block_draws_again_from_a_generator_of_its_own():
    class Jitter(nn.Linear):
        def forward(self, x):
            return super().forward(x * torch.rand(x.shape, generator=self.generator)).tanh()

    (x, y), modules = table(8), []
    for recompute in (["0"], None):
        torch.manual_seed(0)
        modules.append(nn.Sequential(Jitter(5, 4), nn.Linear(4, 3)))
        modules[-1][0].generator = torch.Generator().manual_seed(1)
        fit(compiled(modules[-1], sgd, recompute=recompute), x, y, batch_size=4)
    assert_same(*modules)


def test_the_tier_changes_at_an_update_that_counts_decide(captures, monkeypatch):
    monkeypatch.setattr(cost, "seconds_to_capture", lambda layers: 0)
    monkeypatch.setattr(cost, "seconds_to_build", lambda size: 0.01)
    monkeypatch.setattr(policy.time, "perf_counter", lambda: 1e9 * random.random())
    for updates, is_compiled in ((20, False), (300, True)):
        model = compiled(mlp(), jit_compile="auto")
        fit(model, *table(updates), batch_size=1)
        assert bool(causes(model)) == is_compiled
