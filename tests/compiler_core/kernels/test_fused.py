"""Convolutions that wait for what follows them give what torch gives, whatever the module does."""

import concurrent.futures
import copy
import random
import sys
import warnings

import numpy as np
import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional

import ipukeras as ik
from ipukeras.compiler_core.kernels import activation_kinds, channels_last, eager, gemm, sweeps
from ipukeras.compiler_core.kernels.selection import Kernels
from tests.support.draws import for_draws, lengths

pytestmark = [
    pytest.mark.usefixtures("every_shortcut"),
    pytest.mark.skipif(not gemm.is_available(), reason="needs AVX2 and a C++ compiler"),
]


@pytest.fixture
def epilogues(monkeypatch):
    """Lists what followed the sums in each call of a kernel that gave its result."""
    found, sweep = [], sweeps.Job.sweep

    def noted(job, *given):
        is_done = sweep(job, *given)
        found.extend([given[4:]] * is_done)
        return is_done

    monkeypatch.setattr(sweeps.Job, "sweep", noted)
    return found


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * 2


def activated(rng, x):
    function = rng.choice(list(activation_kinds.OF_CALLS))
    numbers = {functional.hardtanh: (-0.3, 2), functional.leaky_relu: (rng.choice([0.2, -3]),)}
    is_functional = getattr(function, "__module__", None) == functional.__name__
    options = {"inplace": rng.random() < 0.5} if is_functional else {}
    return function(x, *numbers.get(function, ()), **options)


def program(rng, entry, x):
    """Calls functions at random on a few tensors, drops some, and overwrites its weights."""
    kept, dims = [entry(x)], x.ndim - 2
    channels, numbers = kept[0].shape[1], torch.Generator().manual_seed(rng.getrandbits(32))

    def convolved(x):
        taps, groups = rng.choice([1, 3]), rng.choice([1, 1, channels])
        filters = torch.randn(channels, channels // groups, *[taps] * dims, generator=numbers) / 4
        bias = rng.choice([None, torch.randn(channels, generator=numbers)])
        if rng.random() < 0.2:
            function = getattr(torch, f"conv_transpose{dims}d")
            result = function(x, filters, bias, 1, taps // 2, 0, groups, 1)
        else:
            padding = rng.choice([taps // 2, [taps // 2] * dims, np.int64(taps // 2), "same"])
            result = getattr(torch, f"conv{dims}d")(x, filters, bias, 1, padding, 1, groups)
        filters.data.zero_()
        return result

    def normalised(x):
        vectors = torch.rand(4, channels, generator=numbers) + 0.5
        result = functional.batch_norm(x, *vectors[: rng.choice([2, 4, 4, 4])], eps=0.1)
        vectors.data.zero_()
        return result

    usual = [convolved, normalised, lambda x: x + rng.choice(kept), lambda x: activated(rng, x)]
    others = [
        lambda x: x.add_(rng.choice(kept)),
        lambda x: torch.add(rng.choice(kept), x, **rng.choice([{}, {"alpha": 2}])),
        lambda x: x + x.mean(1, True),
        lambda x: x.mul_(0.5),
        lambda x: x.view(-1)[:3].zero_().sum() + x,
        Doubles.apply,
    ]
    for _ in range(rng.randint(1, 4)):
        x = rng.choice(kept)
        for step in usual:
            x = rng.choice([step] * 6 + [lambda x: x] * 3 + [rng.choice(usual + others)] * 2)(x)
            kept += [x] * (rng.random() < 0.25)
        kept.append(x)
    return kept[rng.choice([0, -1]) :]


@lengths
def test_random_programs(length, epilogues):
    def check(rng):
        kind, channels = rng.choice([nn.Conv1d, nn.Conv2d, nn.Conv2d]), rng.choice([3, 16, 20, 80])
        entry, seed = kind(2, channels, 1), rng.random()
        x = torch.randn(2, 2, *(rng.choice([1, 2, 7]) for _ in entry.kernel_size))
        x.view(-1)[0] = rng.choice([0, 0, 0, 0, 0, 30, torch.nan])
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            expected = program(random.Random(seed), entry, x)
            with eager.using(Kernels()), channels_last.from_entries([entry]):
                found = program(random.Random(seed), entry, x)
        for ours, theirs in zip(found, expected, strict=True):
            assert type(ours) is torch.Tensor
            assert ours.is_contiguous() == theirs.is_contiguous()
            error = 2e-4 * max(theirs.nan_to_num().abs().max().item(), 1)
            torch.testing.assert_close(ours, theirs, rtol=0, atol=error, equal_nan=True)

    for_draws(150 * length, check)
    assert {each[0].activation[0] for each in epilogues} == set(range(6))
    assert any(len(each) == 2 for each in epilogues)


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small", "densenet121"])
def test_real_networks_fuse_their_norms(name, epilogues):
    module, x = torchvision.models.get_model(name, num_classes=3), torch.randn(3, 3, 45, 70)
    torch.optim.swa_utils.update_bn([x], module)
    found = torch.from_numpy(ik.Model(module).predict(x, verbose=0))
    expected = copy.deepcopy(module).double().eval()(x.double()).float()
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
    norms = [layer for layer in module.modules() if isinstance(layer, nn.BatchNorm2d)]
    assert sum(each[0].statistics is not None for each in epilogues) >= len(norms)


def overwrites(x):
    return x.zero_()


def test_a_script_may_overwrite_a_convolutions_input():
    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.script(overwrites)

    class Overwriting(nn.Sequential):
        def forward(self, x):
            result = self[1](x := self[0](x).tanh())
            scripted(x)
            return result

    module, x = Overwriting(nn.Conv2d(2, 4, 1), nn.Conv2d(4, 3, 3)), torch.randn(2, 2, 5, 5)
    torch.testing.assert_close(torch.from_numpy(ik.Model(module).predict(x, verbose=0)), module(x))


def assigns_data(x):
    other = torch.zeros(1)
    other.data = x
    return other + 0


def exports(x):
    return torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)) + 0


def in_threads(x):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        return sum(pool.map(lambda _: torch.no_grad()(torch.relu)(x) + x, range(8)))


@pytest.mark.parametrize("trick", [assigns_data, exports, in_threads, lambda x: x.to(x.device)])
def test_a_result_may_go_anywhere_after_a_batch_too_small_for_kernels(trick, monkeypatch):
    class Tricky(nn.Conv2d):
        def forward(self, x):
            return trick(inner(x))

    monkeypatch.setattr(channels_last, "_LEAST_PRODUCTS", 4000)
    module, inner, x = Tricky(1, 1, 1), nn.Conv2d(2, 4, 3), torch.randn(8, 2, 5, 5)
    module.inner, model = inner, ik.Model(module)
    for rows in (x[:1], x, x):
        with torch.no_grad():
            torch.testing.assert_close(torch.from_numpy(model.predict_on_batch(rows)), module(rows))


def test_threads_that_share_a_result_do_not_meet_in_a_change_of_its_layout():
    class Sharing(nn.Sequential):
        def forward(self, x):
            return in_threads(self[0](x))

    module, x = Sharing(nn.Conv2d(2, 4, 3)), torch.randn(8, 2, 5, 5)
    model, expected, interval = ik.Model(module), module(x), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for _ in range(150):
            torch.testing.assert_close(torch.from_numpy(model.predict_on_batch(x)), expected)
    finally:
        sys.setswitchinterval(interval)


def test_a_kept_result_is_a_plain_tensor_after_a_function_has_held_it():
    class Keeping(nn.Sequential):
        def forward(self, x):
            self.kept = self[0](x)
            return Doubles.apply(self.kept)

    module, x = Keeping(nn.Conv2d(2, 4, 3)), torch.randn(2, 2, 5, 5)
    ik.Model(module).predict(x, verbose=0)
    assert type(module.kept) is torch.Tensor
    torch.testing.assert_close(module.kept, module[0](x))


def test_a_frozen_part_feeds_a_function_that_keeps_its_input():
    class Scales(torch.autograd.Function):
        @staticmethod
        def forward(context, x, factor):
            context.save_for_backward(x)
            return x * factor

        @staticmethod
        def backward(context, gradient):
            return None, (gradient * context.saved_tensors[0]).view(-1).sum()

    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.frozen = nn.Conv2d(2, 3, 3).requires_grad_(False)
            self.factor = nn.Parameter(torch.tensor(1.0))

        def forward(self, x):
            return Scales.apply(self.frozen(x).relu(), self.factor)

    module, x, y = Scaled(), torch.randn(2, 2, 5, 5), torch.randn(2, 3, 3, 3)
    (gradient,) = torch.autograd.grad(functional.mse_loss(module(x), y), module.factor)
    model = ik.Model(module)
    model.compile("sgd", "mse", learning_rate=0.5)
    model.train_on_batch(x, y)
    torch.testing.assert_close(module.factor.detach(), 1 - 0.5 * gradient)
