"""Denormal results are zero in a backward pass and an update, on every thread, and nowhere else."""

import concurrent.futures
import functools
import multiprocessing
import platform

import pytest
import torch
from torch import nn
from torch.nn import functional

import ipukeras as ik
from ipukeras.compiler_core.utils import openmp
from tests.support.training import assert_same, compiled, fit, mlp, plain_loop, sgd, table

pytestmark = pytest.mark.skipif(
    (platform.machine(), platform.libc_ver()[0]) != ("x86_64", "glibc"), reason="needs x86-64 glibc"
)
SHARE = 2**15  # of an operator's elements, which repay a thread
THREADS = 3


def tiny(count):
    return torch.ones(count, dtype=torch.int32).view(torch.float32)


def flushing():
    """Whether each thread of the team flushes, from the caller on."""
    products = (tiny(SHARE * torch.get_num_threads()) * 2).view(torch.int32)
    return (products[SHARE // 2 :: SHARE] == 0).tolist()


@pytest.fixture(autouse=True)
def several_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(THREADS)
    yield
    torch.set_flush_denormal(False)
    torch.set_num_threads(before)


class Probed(nn.Linear):
    """`probe` gets a gradient only from denormals."""

    def __init__(self):
        super().__init__(5, 3)
        self.probe = nn.Parameter(torch.zeros(3))

    def forward(self, x):
        return super().forward(x) + self.probe * 1e19 * 1e19 * 1e-19 * 1e-20


@pytest.mark.parametrize(
    "options",
    [{}, {"jit_compile": True}, {"jit_compile": True, "micro_batch_size": 3}, {"replicas": 2}],
    ids=str,
)
def test_every_way_to_train_flushes(options, captures):
    module, (x, y) = Probed(), table(48)
    plain = plain_loop(
        module, torch.optim.SGD, lambda m, at: functional.cross_entropy(m(x[at]), y[at]), 48, 8
    )
    fit(compiled(module, **options), x, y, batch_size=8)
    assert plain.probe.all() and not module.probe.any()
    assert not any(flushing())


def test_forward_passes_callbacks_and_data_are_left_alone_and_so_is_all_that_follows_an_error():
    within, outside, module = [], [], mlp()

    def batches():
        for inputs in (5, 5, 4):
            outside.extend(flushing())
            yield table(4, inputs)

    module.register_forward_pre_hook(lambda *_: outside.extend(flushing()))
    next(module.parameters()).register_hook(lambda _: within.extend(flushing()))
    look = ik.callbacks.LambdaCallback(on_train_batch_end=lambda *_: outside.extend(flushing()))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fit(compiled(module), batches(), callbacks=[look])
    assert within == [True] * 2 * THREADS
    assert outside + flushing() == [False] * 9 * THREADS


@pytest.mark.parametrize("options", [{}, {"jit_compile": True}, {"recompute": ["0"]}], ids=str)
def test_a_denormal_may_keep_a_logarithm_finite(options, captures):
    class Logarithm(nn.Linear):
        def forward(self, x):
            share = super().forward(x).relu()
            return share * (share + 1e-38).log()

    module, (x, y) = nn.Sequential(Logarithm(5, 3)), table(16)
    plain = plain_loop(module, sgd, lambda m, at: functional.cross_entropy(m(x[at]), y[at]), 16, 8)
    fit(compiled(module, sgd, **options), x, y, batch_size=8)
    assert_same(module, plain)


def test_a_tiny_step_starts_no_threads_that_go_on_flushing():
    def train():
        torch.set_num_threads(4)
        module = nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 3))
        compiled(module).train_on_batch(*table(32, 128))
        return flushing()

    with concurrent.futures.ThreadPoolExecutor(1) as new_thread:
        assert not any(new_thread.submit(train).result())


def test_a_thread_that_the_team_gains_meanwhile_is_put_back_too():
    def grow():
        torch.set_num_threads(THREADS + 2)
        return flushing()

    assert openmp.flushed(grow) == [True] * (THREADS + 2)
    assert flushing() == [False] * (THREADS + 2)


def test_the_users_own_choice_comes_back():
    assert not any(flushing())
    torch.set_flush_denormal(True)
    assert all(openmp.flushed(flushing))
    assert flushing() == [True, False, False]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_does_not_wait_for_its_parents_team():
    openmp.flushed(flushing)
    child = multiprocessing.get_context("fork").Process(target=openmp.flushed, args=(int,))
    child.start()
    child.join(20)
    code = child.exitcode
    child.kill()
    assert code == 0


class Signs(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight -= 0.01 * (weight.grad * 1e-20).sign()


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("optimizer", [functools.partial(torch.optim.Adam, eps=1e-30), Signs])
def test_an_optimizer_to_which_they_matter_keeps_them(optimizer, jit_compile, captures):
    module, (x, y) = nn.Linear(5, 3), table(16)

    def loss(output, target):
        return functional.cross_entropy(output, target) * 1e-18

    plain = plain_loop(module, optimizer, lambda m, at: loss(m(x[at]), y[at]), 16, 8)
    fit(compiled(module, optimizer, loss, jit_compile=jit_compile), x, y, batch_size=8)
    assert_same(module, plain)


def test_float16_keeps_its_own_denormals_and_its_loss_scale(monkeypatch):
    def trained():
        torch.manual_seed(0)
        module, (x, y) = nn.Linear(5, 3), table(16)
        nn.init.normal_(module.weight, std=1e-6)
        options = {"precision": "float16", "learning_rate": 1e-6, "loss_scaling": 64.0}
        fit(compiled(module, **options), x, y, batch_size=8)
        return module

    ours = trained()
    monkeypatch.setattr(openmp, "_library", None)
    assert 0 < ours.weight.abs().max() < torch.finfo(torch.float16).tiny
    assert_same(ours, trained(), tolerance=0)
