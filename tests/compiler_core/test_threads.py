"""What belongs to one pass is not seen by another thread's."""

import concurrent.futures
import contextlib
import copy
import os
import threading

import pytest
import torch
from torch import nn

import ipukeras as ik
from ipukeras.compiler_core.kernels import channels_last, native
from ipukeras.compiler_core.utils import allocator, torch_private
from tests.support.training import assert_same, compiled, fit, mlp, table


def together(*calls):
    with concurrent.futures.ThreadPoolExecutor(len(calls)) as pool:
        return [each.result(120) for each in [pool.submit(call) for call in calls]]


def test_a_pass_that_ends_leaves_a_later_ones_images_alone(every_shortcut):
    layers = [nn.Conv2d(3, 4, 1), nn.Conv2d(3, 4, 1)]
    passes = [channels_last.from_entries([layer]) for layer in layers]
    for each in passes:
        each.__enter__()
    first, second = (layer(torch.randn(2, 3, 4, 4)) for layer in layers)
    passes[0].__exit__(None, None, None)
    assert type(first) is torch.Tensor and type(second) is not torch.Tensor
    passes[1].__exit__(None, None, None)


@pytest.mark.parametrize("kind", ["images", "tokens"])
def test_another_thread_that_calls_our_layer_gets_plain_tensors(kind, every_shortcut):
    layer = nn.Conv2d(3, 4, 1) if kind == "images" else nn.Embedding(9, 4)
    x = torch.randn(2, 3, 4, 4) if kind == "images" else torch.tensor([[5, 6, 7], [8, 0, 0]])
    seen, seen_here = set(), []

    class Shares(nn.Sequential):
        def forward(self, x):
            seen_here.append(type(result := self[0](x)))
            seen.update(map(type, together(lambda: self[0](x))))
            return self[1](result)[:, 0]

    ik.Model(Shares(layer, nn.Linear(4, 4))).predict(x, verbose=0)
    assert seen == {torch.Tensor} and seen_here[-1] is not torch.Tensor


def test_a_kernel_and_its_override_are_made_once(monkeypatch):
    made, meeting = [], threading.Barrier(2)

    def make(*arguments):
        made.append(arguments)
        with contextlib.suppress(threading.BrokenBarrierError):
            meeting.wait(0.1)
        meeting.reset()
        return object()

    for owner, function, kept in (
        (native, "_load", "_libraries"),
        (torch_private, "_override_operators", "_overrides"),
    ):
        monkeypatch.setattr(owner, function, make)
        monkeypatch.setattr(owner, kept, {})
    together(*[lambda: (native.library("gemm"), torch_private.override_operators({}))] * 2)
    assert len(made) == 2


def wait_for_lingering():
    while timer := allocator._lingering.timer:
        timer.join()
    with allocator._lock:  # which the last one may still hold
        assert not allocator._calls


@pytest.fixture
def settings(monkeypatch):
    """All that the allocator is told."""
    wait_for_lingering()
    monkeypatch.setattr(allocator, "_apply", (found := []).append)
    return found


@pytest.mark.skipif(not allocator._glibc(), reason="needs glibc's allocator, untuned")
@pytest.mark.parametrize("method", ["train_on_batch", "test_on_batch"])
def test_a_loop_of_single_batches_keeps_its_memory_and_then_gives_it_back(
    method, settings, monkeypatch
):
    monkeypatch.setattr(allocator, "_LONG_CALL", 0)
    monkeypatch.setattr(allocator, "_LINGER", 0.05)
    call = getattr(compiled(nn.Sequential(nn.Conv1d(1, 3, 5), nn.Flatten())), method)
    with allocator._lock:  # so that no timer rings meanwhile
        for _ in range(3):
            call(torch.randn(4, 1, 5), torch.randint(3, (4,)))
        assert settings == [allocator._KEEPING, allocator._LINGERING] * 3
        if not (child := os.fork()):
            os._exit(settings[6:] != [allocator._USUAL])
    assert os.waitpid(child, 0)[1] == 0
    wait_for_lingering()
    assert settings[6:] == [allocator._USUAL]


def test_a_memory_limit_holds_for_as_long_as_its_call_runs(settings):
    free, limited = allocator.keeping_memory(), allocator.keeping_memory(True)
    free.__enter__()
    with limited:
        free.__exit__(None, None, None)
    assert settings == [allocator._KEEPING, allocator._RETURNING, allocator._USUAL]


def test_models_that_are_traced_at_once_learn_what_they_learn_alone(captures):
    module, rows, call = mlp(), table(), nn.Module.__call__
    models = [compiled(copy.deepcopy(module), jit_compile=True, seed=0) for _ in range(4)]
    fit(models[0], *rows, epochs=2)
    together(*(lambda model=model: fit(model, *rows, epochs=2) for model in models[1:]))
    for model in models[1:]:
        assert_same(model.module, models[0].module, 0)
    assert nn.Module.__call__ is call and len(captures) == 4
