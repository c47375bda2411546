"""A batch norm and its activation give torch's gradients, whatever else the module does."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ipukeras.compiler_core.kernels import batch_norm, channels_last, eager, gemm
from ipukeras.compiler_core.kernels.selection import Kernels

pytestmark = [
    pytest.mark.usefixtures("every_shortcut"),
    pytest.mark.skipif(not gemm.is_available(), reason="needs AVX2 and a C++ compiler"),
]


@pytest.fixture
def shared(monkeypatch):
    """Lists, for each backward pass of our batch norm, whether it did an activation's too."""
    found, backward = [], batch_norm.backward
    monkeypatch.setattr(
        batch_norm, "backward", lambda *given: found.append(len(given) > 5) or backward(*given)
    )
    return found


def assert_torchs(program, dims=2, first_value=0.0):
    """`program` takes the norm, its input and a list, to which it may add more to compare."""
    kinds = (nn.Conv1d, nn.BatchNorm1d) if dims == 1 else (nn.Conv2d, nn.BatchNorm2d)
    layers, x = nn.Sequential(kinds[0](2, 21, 1), kinds[1](21)), torch.randn(3, 2, *[7, 5][:dims])
    x.view(-1)[0] = first_value
    nn.init.normal_(layers[1].weight, std=3)
    nn.init.normal_(layers[1].bias)
    factors = torch.randn(3, 21, *x.shape[2:])

    def outcome(layers):
        notes = []
        loss = (program(layers[1], layers[0](x), notes) * factors).sum()
        loss.backward()
        notes = [each() if callable(each) else each for each in notes]
        return loss, notes, [each.grad for each in layers.parameters()], list(layers.buffers())

    expected = outcome(copy.deepcopy(layers))
    with eager.using(Kernels()), channels_last.from_entries([layers[0]]):
        found = outcome(layers)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3, equal_nan=True)


@pytest.mark.parametrize("dims", [1, 2])
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("kind", [nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.Hardswish, nn.SiLU, nn.Mish])
def test_each_activation(kind, inplace, dims, shared):
    assert_torchs(lambda norm, x, notes: kind(inplace=inplace)(norm(x)), dims)
    assert shared == [True]


def test_nan_spreads_as_in_torch():
    assert_torchs(lambda norm, x, notes: norm(x).relu_(), first_value=torch.nan)


def hooks_it_afterwards(norm, x, notes):
    result = functional.silu(y := norm(x))
    y.register_hook(notes.append)
    return result


def asks_for_its_gradient(norm, x, notes):
    result = functional.silu(y := norm(x))
    notes.extend(torch.autograd.grad(result.sum(), y, retain_graph=True))
    return result


def keeps_its_gradient(norm, x, notes):
    (y := norm(x)).retain_grad()
    notes.append(lambda: y.grad)
    return y.relu()


def uses_it_again(norm, x, notes):
    return functional.mish(y := norm(x)) + y * y.relu()


def adds_to_it(norm, x, notes):
    return norm(x).add_(x).relu_()


def changes_it_without_gradients(norm, x, notes):
    y = norm(x)
    with torch.no_grad():
        y.sub_(1)
    return y.relu_()


def changes_the_bias_unseen(norm, x, notes):
    result = norm(x).relu_()
    norm.bias.data.add_(1)
    return result


def views_its_input(norm, x, notes):
    return functional.silu(norm(x), True) + x.view(-1)[0]


def penalises_a_gradient(norm, x, notes):
    result = functional.silu(norm(x), True)
    return result + torch.autograd.grad((result * result).sum(), x, create_graph=True)[0] / 10


def recomputes_the_activation(norm, x, notes):
    return checkpoint(functional.silu, norm(x), use_reentrant=False)


def recomputes_both(norm, x, notes):
    result = checkpoint(lambda x: norm(x).relu(), x, use_reentrant=False)
    return result + x.view(-1)[0]


def casts(norm, x, notes):
    y = norm(x)
    with torch.autocast("cpu"):
        return functional.silu(y)


@pytest.mark.parametrize(
    "program",
    [
        *(hooks_it_afterwards, asks_for_its_gradient, keeps_its_gradient, uses_it_again),
        *(adds_to_it, changes_it_without_gradients, changes_the_bias_unseen, views_its_input),
        *(penalises_a_gradient, recomputes_the_activation, recomputes_both, casts),
    ],
)
def test_a_module_that(program):
    assert_torchs(program)
