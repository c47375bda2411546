"""A pass on a disposable copy, or one that a snapshot takes back, leaves nothing behind."""

import collections
import copy
import functools
import gc
import itertools
import queue
import random
import tempfile
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from ipukeras.compiler_core import disposable
from ipukeras.compiler_core.introspection.reach import Reach
from ipukeras.compiler_core.introspection.snapshot import Snapshot
from tests.support.training import compiled

SEEN, calls, settings = [], 0, types.ModuleType("settings")
settings.step = 0


class ReadOnly(collections.OrderedDict):
    def __setitem__(self, key, value):
        if getattr(self, "is_frozen", False):
            raise TypeError("read-only")
        super().__setitem__(key, value)

    update = clear = None


class Slotted:
    __slots__ = ("count",)


class Scaled(nn.Parameter):
    pass


def bump():
    global calls
    calls += 1
    settings.step += 1


class Restless(nn.Module):
    """Each pass changes every kind of state, and its result depends on them all."""

    passes = 0

    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.BatchNorm1d(3), nn.Linear(3, 3)
        self.scale = Scaled(torch.ones(3), requires_grad=False)
        self.scale.factor = 2.0
        self.config = ReadOnly([("gain", 3.0)])
        self.config.is_frozen = True
        self.history, self.inner = collections.deque(maxlen=2), types.SimpleNamespace(count=0)
        self.note = self.history.append
        self.power = functools.partial(torch.pow, exponent=2)
        self.generators = random.Random(0), np.random.default_rng(0), torch.Generator()
        self.lock, self.queue = threading.Lock(), queue.Queue()

    def forward(self, x):
        bump()
        SEEN.append(1)
        type(self).passes += 1
        self.inner.count += 1
        self.note(self.inner.count)
        self.scale.factor *= 2
        ours = self.generators
        noise = ours[0].random() + ours[1].random() + torch.rand((), generator=ours[2])
        noise = noise + random.random() + np.random.rand() + torch.rand(())
        counts = calls + settings.step + len(SEEN) + self.passes + sum(self.history)
        with self.lock:
            x = self.power(self.linear(self.norm(x)) + self.norm.running_mean)
        return x * self.scale.factor * self.config["gain"] + counts + noise


def test_a_snapshot_bears_a_variable_that_has_been_deleted_since_the_walk():
    kept, gone = [1], 2

    def function():
        return kept, gone  # noqa: F821

    found = Reach(function)
    Snapshot(found, nn.Identity())
    del gone
    snapshot = Snapshot(found, nn.Identity())
    kept.clear()
    snapshot.restore()
    assert kept == [1]


def test_a_copy_gives_back_the_collectors_settings():
    before = gc.get_threshold()
    with pytest.raises(KeyError), disposable(nn.Identity()), disposable(nn.Identity()):
        raise KeyError
    assert gc.get_threshold() == before


@pytest.mark.parametrize("way", ["copy", "snapshot"])
def test_the_next_pass_is_as_if_there_had_been_none(way):
    module, x = Restless(), torch.randn(4, 3)
    if way == "copy":
        with disposable(module) as copies:
            first = copies.of(module)(x)
            assert copies.of(module).linear.weight.data_ptr() == module.linear.weight.data_ptr()
    else:
        snapshot = Snapshot(Reach(module), module)
        first = module(x)
        snapshot.restore()
    torch.testing.assert_close(module(x), first, rtol=0, atol=0)
    assert (module.config, module.norm.num_batches_tracked) == ({"gain": 3.0}, 1)


def test_a_copy_keeps_ties_and_a_closure_reaches_the_copy():
    module = nn.Sequential(nn.Embedding(4, 3, max_norm=0.1), nn.Linear(3, 4))
    module[1].weight = module[0].weight
    before, state, counter = copy.deepcopy(module), Slotted(), itertools.count()
    state.count, state_of_hook = 0, []
    module.register_forward_hook(lambda layer, *_: state_of_hook.append(layer))

    def loss():
        state.count += 1 + next(counter)
        module(torch.tensor([1, 2])).sum().backward()
        return module

    with disposable(loss):
        twin = loss()
        assert twin[0].weight is twin[1].weight and twin[0].weight.grad is not None
    assert twin is not module and module[0].weight.grad is None
    assert (state.count, next(counter), state_of_hook) == (0, 0, [])
    torch.testing.assert_close(module.state_dict(), before.state_dict(), rtol=0, atol=0)


class Finalised(nn.BatchNorm1d):
    def __del__(self):
        """A copy would run this too, and might close what the original still uses."""


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", [lambda n: torch.jit.script(nn.BatchNorm1d(n)), Finalised])
def test_what_cannot_be_copied_is_shared_and_unharmed(make):
    module = nn.Sequential(make(3), nn.utils.weight_norm(nn.Linear(3, 1)))
    with tempfile.NamedTemporaryFile() as module.file:
        with disposable(module) as copies:
            copies.of(module)(torch.randn(4, 3))
            copies.of(module).eval()
        del copies
        open(module.file.name).close()
    assert module[0].training and not module[0].running_mean.any()


@pytest.mark.filterwarnings("ignore")
def test_a_frozen_script_gets_no_train_flag():
    frozen = torch.jit.freeze(torch.jit.script(nn.Linear(3, 3)).eval())
    with disposable(nn.Sequential(frozen)):
        pass
    assert not hasattr(frozen, "training")


class Closing:
    count = 0

    def __del__(self):
        self.count = "closed"


class Empty:
    pass


def test_state_is_found_wherever_python_keeps_it():
    module, seen = nn.Linear(3, 3), []
    module.mean = nn.Parameter(torch.zeros(3), requires_grad=False)
    module.holders = Closing(), Empty(), types.SimpleNamespace(), collections.UserDict()
    module.itself = weakref.ref(module)

    def hook(layer, args, output, store=seen, *, again=seen):
        store.append(1)
        again.append(2)
        hook.calls += 1
        layer.itself().was_called = True
        for holder in layer.holders:
            holder.count = 1
        nn.functional.batch_norm(output, layer.mean, torch.ones(3), training=True)

    hook.calls = 0
    module.register_forward_hook(hook)
    with disposable(module) as copies:
        copies.of(module)(torch.randn(4, 3))
        assert copies.of(seen) == [1, 2] and copies.of(module).was_called
    del copies
    gc.collect()
    assert not (seen or hook.calls or hasattr(module, "was_called") or module.mean.any())
    assert not any("count" in vars(holder) for holder in module.holders)


def test_a_plan_leaves_no_tensor_without_values_in_a_cache():
    positions = functools.cache(lambda count: torch.arange(count) / count)

    class Positioned(nn.Linear):
        def forward(self, x):
            return super().forward(x + positions(3))

    module, x = Positioned(3, 1), torch.randn(4, 3)
    compiled(module, loss="mse").plan(x, x[:, :1])
    assert positions(3).tolist() == pytest.approx([0, 1 / 3, 2 / 3])
