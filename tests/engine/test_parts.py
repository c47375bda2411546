"""Whatever keeps, averages or saves weights, or sets modes, does so for all parts of a run."""

import copy
import functools
import inspect

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

import ipukeras as ik
from ipukeras.callbacks import (
    BackupAndRestore,
    EarlyStopping,
    LambdaCallback,
    ModelCheckpoint,
    WeightAveraging,
)
from ipukeras.diagnosis import NonFiniteError
from tests.support.training import assert_same, compiled, fit, mlp, table


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.heat, self.modes = nn.Parameter(torch.ones(3)), set()

    def forward(self, output, target):
        self.modes.add(self.training)
        return F.cross_entropy(output * self.heat, target)


class Holder(ik.Model):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        return self.score(y_pred, y)


class OfModule(Holder):
    def score(self, output, target):
        return self.held(output, target)


class OfList(Holder):
    def score(self, output, target):
        return self.held[0](output, target)


class OfWeight(Holder):
    def score(self, output, target):
        return F.cross_entropy(output * self.held, target)


def run_with(place):
    """Returns a compiled model, and a loss module whose weight is trained from that place."""
    torch.manual_seed(0)
    part, module = Tempered(), mlp()
    heat = part.heat
    losses = {
        "loss": part,
        "method": part.forward,
        "partial": functools.partial(part),
        "closure": lambda output, target: part(output, target),
        "closed weight": lambda output, target: F.cross_entropy(output * heat, target),
    }
    held = {"attribute": (OfModule, part), "list": (OfList, [part]), "weight": (OfWeight, heat)}
    model = held[place][0](module) if place in held else ik.Model(module)
    if place in held:
        model.held = held[place][1]
    optimizer = torch.optim.SGD([*module.parameters(), heat], 0.5)
    model.compile(optimizer, losses.get(place), jit_compile=False, device="cpu", seed=0)
    return model, part


MODULES = ["loss", "method", "partial", "closure", "attribute", "list"]
every_place = pytest.mark.parametrize("place", [*MODULES, "closed weight", "weight"])


def heats(model, part, *callbacks):
    """Trains towards a worse validation loss. Returns the weight after each epoch's updates."""
    x, seen = torch.randn(16, 5, generator=torch.Generator().manual_seed(0)), []
    y = x[:, :3].argmax(1)
    note = LambdaCallback(on_train_batch_end=lambda *_: seen.append(part.heat.detach().clone()))
    fit(model, x, y, epochs=4, validation_data=(x, (y + 1) % 3), callbacks=[note, *callbacks])
    return seen


@every_place
def test_the_best_epoch_comes_back(place):
    model, part = run_with(place)
    seen = heats(model, part, EarlyStopping(patience=9, restore_best_weights=True))
    assert torch.equal(part.heat, seen[0]) and not torch.equal(seen[0], seen[-1])


@every_place
def test_the_average_covers_it(place):
    model, part = run_with(place)
    seen = heats(model, part, WeightAveraging())
    torch.testing.assert_close(part.heat, sum(seen) / 4)


@every_place
def test_a_checkpoint_holds_it(place, tmp_path):
    seen = heats(*run_with(place), ModelCheckpoint(tmp_path / "best.pt", save_best_only=True))
    model, part = run_with(place)
    model.load_weights(tmp_path / "best.pt")
    assert torch.equal(part.heat, seen[0])


@every_place
def test_a_backup_holds_it(place, tmp_path):
    crash = LambdaCallback(on_epoch_begin=lambda epoch, _: 1 / (epoch - 2))
    with pytest.raises(ZeroDivisionError):
        heats(*run_with(place), crash, BackupAndRestore(tmp_path))
    resumed = heats(*run_with(place), BackupAndRestore(tmp_path))
    torch.testing.assert_close(resumed, heats(*run_with(place))[2:], rtol=0, atol=0)


def test_these_are_all_the_callbacks_that_keep_weights():
    kinds = [each for each in vars(ik.callbacks).values() if isinstance(each, type)]
    words = ("parts.", "module.state_dict", "module.load_state_dict", ".backups()")
    found = {kind for kind in kinds if any(word in inspect.getsource(kind) for word in words)}
    assert found == {EarlyStopping, WeightAveraging, ModelCheckpoint, BackupAndRestore}


@pytest.mark.parametrize("place", MODULES)
def test_a_part_is_in_eval_mode_only_for_scoring(place):
    model, part = run_with(place)
    model.evaluate(*table(), verbose=0), model.test_on_batch(*table())
    assert part.modes == {False} and part.training
    part.modes.clear()
    model.train_on_batch(*table())
    assert part.modes == {True}


def test_loading_weights_leaves_a_losss_constants_alone(tmp_path):
    compiled(mlp(), loss=nn.CrossEntropyLoss(torch.ones(3))).save(tmp_path / "model.pt")
    loss = nn.CrossEntropyLoss(torch.arange(3.0))
    compiled(mlp(), loss=loss).load_weights(tmp_path / "model.pt")
    assert loss.weight.tolist() == [0, 1, 2]


class Annealed(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)
        self.register_buffer("heat", torch.tensor(1.5))
        self.register_buffer("mask", torch.ones(3))

    def forward(self, x):
        if self.training:
            self.mask[1] = 1 - self.mask[1]
        return super().forward(x) * self.heat * self.mask


@pytest.mark.parametrize("decay", [None, 0.9])
@pytest.mark.parametrize("hook", ["on_epoch_begin", "on_epoch_end", "on_train_batch_end"])
def test_averaging_keeps_masks_and_what_callbacks_set(hook, decay):
    def trained(*averaging):
        torch.manual_seed(0)
        module = prune.identity(Annealed(), "weight")

        def change(*_):
            module.heat.mul_(0.9)
            prune.custom_from_mask(module, "weight", torch.rand(3, 5) > 0.1)

        callbacks = [LambdaCallback(**{hook: change}), *averaging]
        fit(compiled(module, seed=0), *table(), batch_size=13, epochs=3, callbacks=callbacks)
        return dict(module.named_buffers())

    torch.testing.assert_close(trained(WeightAveraging(decay)), trained())


def test_a_model_that_was_first_pruned_after_its_best_epoch_keeps_its_newest_weights():
    model, part = run_with("loss")
    newest = []
    cut = LambdaCallback(
        on_epoch_begin=lambda epoch, _: epoch == 2 and prune.identity(model.module[0], "weight"),
        on_train_end=lambda _: newest.append(copy.deepcopy(model.module[2])),
    )
    with pytest.raises(ValueError, match=r"has no 0\.weight"):
        heats(model, part, cut, EarlyStopping(patience=9, restore_best_weights=True))
    assert_same(model.module[2], newest[0], 0)


def test_a_plan_changes_no_tensor_that_the_loss_counts_in():
    counts = torch.zeros(300, 300)

    def loss(output, target):
        counts.add_(1)
        return F.cross_entropy(output, target)

    compiled(mlp(), loss=loss).plan(*table())
    assert not counts.any()


class Lookahead(torch.optim.Optimizer):
    """Skips the base's constructor, as published wrappers do."""

    def __init__(self, inner):
        self.inner, self.state, self.defaults = inner, inner.state, inner.defaults
        self.param_groups = inner.param_groups

    def step(self):
        self.inner.step()


def test_an_optimizer_that_wraps_another_trains_as_that_does():
    module, data = mlp(), table()
    twin = copy.deepcopy(module)
    fit(compiled(module, Lookahead(torch.optim.SGD(module.parameters(), 0.1))), *data)
    fit(compiled(twin, torch.optim.SGD(twin.parameters(), 0.1)), *data)
    assert_same(module, twin)


class Matching(ik.Model):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        with torch.no_grad():
            keys = (self.held[0] if isinstance(self.held, list) else self.held)(x)
        return F.cross_entropy(y_pred @ keys.T, torch.arange(len(keys)))


def test_a_split_loss_that_compares_rows_treats_a_listed_part_as_an_attribute():
    def run(hold):
        torch.manual_seed(0)
        model, part = Matching(mlp()), nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3))
        model.held = hold(part)
        model.compile("sgd", jit_compile=False, device="cpu", micro_batch_size=4)
        fit(model, *table(32), batch_size=16)
        return nn.ModuleList([model.module, part])

    assert_same(run(lambda part: [part]), run(lambda part: part), 0)


class Summing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, output, target):
        loss = F.mse_loss(output, target)
        self.total += loss.detach()
        return loss


class Overflowing(torch.utils.data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, row):
        return torch.full((5,), 1e30 if row == 48 else row / 64), torch.ones(3)


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_refused_update_takes_a_losss_buffers_back(replicas):
    loss, totals = Summing(), []
    note = LambdaCallback(on_train_batch_begin=lambda *_: totals.append(loss.total.item()))
    model = compiled(nn.Linear(5, 3), loss=loss, replicas=replicas)
    with pytest.raises(NonFiniteError, match="batch 7"):
        fit(model, Overflowing(), batch_size=8, callbacks=[note])
    assert loss.total.item() == totals[-1] > 0
