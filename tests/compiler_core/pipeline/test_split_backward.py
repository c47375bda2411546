"""A stage sends its input's gradient before it works out those of its weights."""

import random

import pytest
import torch
from torch import nn

from ipukeras.compiler_core.distributed.pipeline_stage import BACKWARD, POSTPONED
from tests.support.meshes import assert_same, compiled, fit, plain_loop, runner_of


def last_stage(model):
    ((_, entry),) = runner_of(model)._splits._entries
    return entry.split.programs[-1].pieces


def calls(piece, operator):
    return [each for each in piece.instructions if each.operator == f"aten.{operator}.default"]


def test_only_the_inputs_gradient_is_on_the_way_to_the_stage_before():
    block = [nn.Conv2d(4, 4, 3, padding=1), nn.GELU(), nn.Tanh()]
    module = nn.Sequential(nn.Conv2d(3, 4, 1), *block, nn.Flatten(), nn.Linear(4 * 36, 5))
    x, y = torch.randn(12, 3, 6, 6), torch.randint(5, (12,))
    model = compiled(module, pipeline=["1"])
    fit(model, x, y)
    assert_same(model.module, plain_loop(module, x, y))
    pieces = last_stage(model)
    wanted = [[c.args[-1] for c in calls(p, "convolution_backward")] for p in pieces[BACKWARD:]]
    assert wanted == [[[True, False, False]], [[False, True, True]]]


def test_postponing_does_not_undo_recomputation():
    blocks = [nn.Sequential(nn.Linear(6, 48), nn.Tanh(), nn.Linear(48, 6)) for _ in range(8)]
    module = nn.Sequential(nn.Linear(6, 6), *blocks)
    x, y = torch.randn(800, 6), torch.randint(6, (800,))
    model = compiled(module, pipeline=["1"], recompute=list("12345678"), micro_batch_size=400)
    fit(model, x, y, batch_size=800)
    assert_same(model.module, plain_loop(module, x, y, 800, 400))
    assert 1 <= len(calls(last_stage(model)[POSTPONED], "mm")) <= 2  # of 16


class Residual(nn.Linear):
    def forward(self, x):
        result = super().forward(x)
        result += x
        return result.relu_()


class Halving(torch.autograd.Function):
    """Changes a gradient in place, after the weight's product has read it."""

    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        gradient = gradient.clone()
        of_weight = x.T @ gradient
        return gradient.mul_(0.5) @ weight.T, of_weight


class Halved(nn.Linear):
    def forward(self, x):
        return Halving.apply(x, self.weight) + self.bias


@pytest.mark.parametrize("seed", range(4))
def test_random_stages_learn_what_a_plain_loop_learns(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    kinds = [nn.Linear, Residual, lambda width, _: nn.LayerNorm(width)]
    layers = [rng.choice(kinds)(6, 6) for _ in range(4)]
    layers.insert(rng.randint(0, 4), layers[0])
    module = nn.Sequential(nn.Linear(6, 6), Halved(6, 6), *layers, nn.Tanh())
    x, y = torch.randn(50, 6), torch.randint(6, (50,))
    model = compiled(module, pipeline=["1"], micro_batch_size=16, recompute=["1"] * (seed % 2))
    fit(model, x, y, batch_size=50)
    assert_same(model.module, plain_loop(module, x, y, 50, 16))
