"""Ways around `optimizer.step()` must leave no trace."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import ipukeras as ik
from ipukeras.compiler_core.updater import Updater
from tests.support.training import compiled, fit, mlp, table


@pytest.mark.parametrize("seed", range(12))
def test_fused_adam_equals_its_own_step_bit_for_bit(seed, monkeypatch):
    rng = random.Random(seed)
    module = nn.Sequential(nn.Conv2d(3, 5, 2), nn.Linear(7, 2)).to(
        memory_format=torch.channels_last
    )
    groups = [
        {
            "lr": rng.choice([0.1, torch.tensor(0.2)]),
            "betas": (rng.random(), rng.random()),
            "weight_decay": rng.choice([0, 0.1]),
            "amsgrad": rng.random() < 0.5,
            "maximize": rng.random() < 0.5,
        }
        for _ in module
    ]
    kind, twin = rng.choice([torch.optim.Adam, torch.optim.AdamW]), copy.deepcopy(module)
    ours, theirs = (
        kind(
            [{"params": layer.parameters(), **g} for layer, g in zip(each, groups, strict=True)],
            fused=True,
        )
        for each in (module, twin)
    )
    updater = Updater(ours, None, rounds=False)
    for number in range(5):
        gradients = [
            None if number and rng.random() < 0.3 else torch.randn(weight.shape)
            for weight in module.parameters()
        ]
        for weight, gradient in zip(twin.parameters(), gradients, strict=True):
            weight.grad = None if gradient is None else torch.empty_like(weight).copy_(gradient)
        theirs.step()
        with torch.no_grad():
            updater.step(gradients)
        monkeypatch.setattr(updater, "_call_optimizer", None)  # only the first step needs it
    torch.testing.assert_close(module.state_dict(), twin.state_dict(), rtol=0, atol=0)
    states = (each.state_dict()["state"] for each in (ours, theirs))
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("is_global", [False, True])
def test_an_optimizers_hooks_see_every_step(is_global, jit_compile, captures):
    model, calls = compiled(mlp(), "adam", jit_compile=jit_compile), []
    own = model.optimizer.register_step_post_hook
    with (register_optimizer_step_post_hook if is_global else own)(lambda *_: calls.append(1)):
        fit(model, *table(12), batch_size=4)
    assert len(calls) == 3


def test_a_hook_that_comes_after_the_first_step_is_called():
    module, calls = mlp(), []
    optimizer = torch.optim.Adam(module.parameters(), fused=True)
    updater = Updater(optimizer, None, rounds=False)
    gradients = [torch.ones_like(weight) for weight in module.parameters()]
    with torch.no_grad():
        updater.step(gradients)
        optimizer.register_step_post_hook(lambda *_: calls.append(1))
        updater.step(gradients)
    assert calls == [1]


def test_lamb_steps_a_half_weight_in_float32():
    # The weight's norm is past the greatest float16, though no element is.
    half = nn.Parameter(torch.full((100,), 10000.0, dtype=torch.float16))
    half.grad = torch.ones_like(half)
    ik.optimizers.LAMB([half], lr=0.5, weight_decay=0).step()
    assert half.tolist() == [5000] * 100
