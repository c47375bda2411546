import copy
import random
import types

import pytest
import torch
from torch import nn

from benchmarks.tensor_memory import measure
from ipukeras.compiler_core.introspection import submodules
from tests.support.towers import Residual, Tower, assert_same_state, compiled, rows, tower


def assert_recomputing_changes_nothing(module, recompute, **options):
    x, y = rows(14)
    models = [compiled(module, "adam", recompute=chosen, **options) for chosen in (None, recompute)]
    for model in models:
        random.seed(0)
        model.fit(x, y, batch_size=9, epochs=2, verbose=0)
    assert_same_state(models[1].module, models[0].module, rtol=0, atol=0)
    assert not torch.equal(*(next(m.parameters()).float() for m in (models[1].module, module)))
    assert not any("forward" in vars(layer) for layer in models[1].module.modules())


@pytest.mark.parametrize(
    "recompute",
    [True, ["blocks.[02]"], ["blocks"], [Residual], [nn.BatchNorm1d, nn.Dropout], [Tower]],
    ids=str,
)
@pytest.mark.parametrize("options", [{}, {"precision": "bfloat16", "micro_batch_size": 3}], ids=str)
def test_weights_masks_and_buffers_are_the_same(recompute, options):
    module = tower(3, norm=nn.BatchNorm1d, dropout=0.3)
    assert_recomputing_changes_nothing(module, recompute, **options)


def test_behind_frozen_layers_the_update_is_the_plain_loops():
    module, (x, y) = tower(3, norm=nn.BatchNorm1d), rows(11)
    module.stem.requires_grad_(False)
    model = compiled(module, recompute=True, learning_rate=0.5)
    model.train_on_batch(x, y)
    nn.functional.cross_entropy(module(x), y).backward()
    torch.optim.SGD(module.parameters(), lr=0.5).step()
    assert module.blocks[0].up.weight.grad.any()
    assert_same_state(model.module, module)


class Awkward(Residual):
    """Overwrites its input, draws from Python's generator and keeps a buffer of its own."""

    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.ones(()))
        self.up = nn.utils.parametrizations.spectral_norm(self.up)

    def forward(self, x):
        self.level = self.level + 0.1
        return super().forward(x.mul_(self.level * random.random())) * 1


class Gathering(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.layer = nn.Linear(5 * count, 5)

    def forward(self, *, features):
        return self.layer(torch.cat(features, 1)).tanh()


class Dense(nn.Module):
    """Goes on adding to the list that it gave a block, as DenseNet does."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Gathering(count) for count in (1, 2, 3))

    def forward(self, x):
        features = [x]
        for block in self.blocks:
            features.append(block(features=features))
        return features[-1]


def chain(seed):
    pick, shared = random.Random(seed).choice, nn.Tanh()
    extras = (lambda: shared, lambda: nn.ReLU(inplace=True), nn.Dropout, lambda: nn.BatchNorm1d(5))
    return nn.Sequential(
        *(m for _ in range(pick(range(2, 10))) for m in (nn.Linear(5, 5), pick(extras)()))
    )


@pytest.mark.parametrize("make", [Dense, lambda: Tower([Awkward(), Awkward()])])
def test_blocks_with_side_effects(make):
    assert_recomputing_changes_nothing(make(), True)


@pytest.mark.parametrize("seed", range(8))
def test_any_choice_of_layers_in_a_chain(seed):
    module = chain(seed)
    names = random.Random(seed).sample(range(len(module)), len(module) * 3 // 4)
    assert_recomputing_changes_nothing(module, [str(name) for name in names] if seed % 2 else True)


def test_a_flat_chain_saves_memory_too():
    module = nn.Sequential(*(m for _ in range(16) for m in (nn.Linear(5, 5), nn.GELU())))
    plain, recomputed = (
        measure(compiled(module, recompute=r), *rows(500))[1] for r in (None, True)
    )
    assert recomputed < plain / 4


def test_the_compiler_does_not_undo_the_saving():
    module, (x, y) = tower(4, inner=128, norm=nn.Identity), rows(1000)
    model = compiled(module, recompute=True, jit_compile=True)
    model.train_on_batch(x, y)
    assert measure(model, x, y)[0] < 0.8 * measure(compiled(module), x, y)[0]


def test_an_input_that_the_caller_overwrites_is_named():
    class Adding(Tower):
        def forward(self, x):
            x = self.stem(x)
            x += self.blocks[0](x)
            return self.head(x)

    module = Adding([nn.Sequential(nn.Tanh(), nn.Linear(8, 8))])
    model = compiled(module, recompute=["blocks.0"])
    with pytest.raises(RuntimeError, match=r"input of 'blocks\.0' was later changed"):
        model.train_on_batch(*rows(4))
    assert_same_state(model.module, module)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Residual() for _ in range(3))


def test_true_finds_the_repeated_blocks():
    assert submodules.select(tower(2), True) == ["blocks.0", "blocks.1"]
    stacks = nn.ModuleDict({"encoder": Stack(), "decoder": Stack()})
    assert submodules.select(stacks, True) == [f"{s}.layers.{n}" for s in stacks for n in range(3)]
    features = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(2, 2), nn.ReLU())))
    vgg = nn.ModuleDict({"features": features, "top": copy.deepcopy(features[:2])})
    halves = [[f"features.{n}" for n in range(start, start + 4)] for start in (0, 4)]
    assert submodules.groups(vgg, submodules.select(vgg, True)) == [*halves, ["top"]]


@pytest.mark.parametrize(
    ("recompute", "message"),
    [(["block.*"], "matches nothing"), ([nn.Conv2d], "holds no Conv2d"), ([3], "holds 3")],
)
def test_a_choice_of_nothing_is_refused(recompute, message):
    with pytest.raises(ValueError, match=message):
        compiled(tower(1), recompute=recompute)


class Masked(nn.Module):
    """Keeps the output of a dropout block whose input is a weight."""

    def __init__(self):
        super().__init__()
        self.inputs = nn.Parameter(torch.ones(16, 32))
        self.block = nn.Sequential(nn.Dropout(0.5), nn.Tanh())
        self.register_buffer("seen", torch.zeros(16, 32))

    def forward(self, x):
        output = self.block(self.inputs * x)
        self.seen.copy_(output.detach())
        return output.sum()


@pytest.mark.parametrize("jit_compile", [False, True])
def test_the_gradient_is_zero_exactly_where_the_forward_mask_was(jit_compile):
    """In float16 with a falling scale, so that one build also shows those in the compiled tier."""
    options = {"precision": "float16", "recompute": ["block"], "jit_compile": jit_compile}
    model = compiled(Masked(), loss=None, learning_rate=0.1, **options)
    module, x = model.module, torch.ones(16, 32)
    masks = []
    for _ in range(3):
        nn.init.constant_(module.inputs, 0.125)
        logs = model.fit(x, batch_size=16, verbose=0).history
        masks.append(module.seen != 0)
    if not jit_compile or torch.__version__ >= "2.14":  # an older Inductor fuses the overflow away
        assert (logs["loss_scale"], logs["skipped_updates"]) == ([2**15], [1])
    assert torch.equal(module.inputs != 0.125, masks[2])
    assert 0.35 < masks[2].float().mean() < 0.65
    assert not torch.equal(masks[1], masks[2])
    assert len(model._state.setup.runner.jit.compilations) == jit_compile


class Remembering(nn.Linear):
    def forward(self, x, memory):
        memory.states.append(x)
        memory.depth += 1
        return super().forward(sum(memory.states) / memory.depth).tanh()


class WithMemory(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.blocks = nn.ModuleList(Remembering(width, width) for _ in range(3))

    def forward(self, x):
        memory = types.SimpleNamespace(states=[], depth=0)
        for block in self.blocks:
            x = block(x, memory)
        return x


def test_a_block_finds_a_cache_among_its_arguments_as_it_first_did():
    width = rows(1)[0].shape[1]
    module = nn.Sequential(WithMemory(width), tower(1))
    assert_recomputing_changes_nothing(module, [Remembering])
