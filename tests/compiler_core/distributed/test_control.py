"""What callbacks, schedules and files do on rank 0 reaches every rank."""

import functools
import importlib

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import Subset, TensorDataset

import ipukeras as ik
from ipukeras.compiler_core.distributed.launcher import Request
from ipukeras.compiler_core.distributed.rank import Rank
from ipukeras.compiler_core.distributed.rpc import Session
from tests.support.meshes import (
    BOTH,
    REPLICAS,
    STAGES,
    Skips,
    Tied,
    assert_same,
    compiled,
    fit,
    ids,
    plain_loop,
    rows,
    runner_of,
)

ADAM = functools.partial(torch.optim.Adam, lr=0.01, eps=1e-3)
MESHES = pytest.mark.parametrize("options", [REPLICAS, BOTH], ids=str)


class Meddler(ik.callbacks.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, batch, logs=None):
        module, optimizer = self.model.module, self.model.optimizer
        self.seen.append(module.head.weight.detach().clone())
        if batch == 0:
            self.model.learning_rate = 0.03
            module.head.weight.data.neg_()
            module.first[0].bias.data.zero_()
        elif batch == 1:
            optimizer.state[module.head.bias]["exp_avg"].add_(1)
            module.middle[1].momentum = 0.5
        elif batch == 2:
            module.last[2] = nn.Sigmoid()
        elif batch == 4:
            self.model.stop_training = True


@MESHES
def test_a_callback_sees_and_changes_the_whole_model(options):
    module, (x, y) = Skips(), rows(80)
    models = [compiled(module, ADAM, **each) for each in (options, {})]
    meddlers = [Meddler(), Meddler()]
    for model, meddler in zip(models, meddlers, strict=True):
        fit(model, x, y, callbacks=[meddler])
    assert len(meddlers[0].seen) == 5
    torch.testing.assert_close(meddlers[0].seen, meddlers[1].seen)
    assert_same(models[0].module, models[1].module)
    torch.testing.assert_close(*(model.optimizer.state_dict()["state"] for model in models))


@MESHES
def test_nothing_is_sent_again_when_nothing_has_changed(options, monkeypatch):
    model, (x, y) = compiled(Skips(), ADAM, **options), rows(24)
    fit(model, x, y)
    requests, call = [], Session.call
    monkeypatch.setattr(
        Session, "call", lambda s, sent: requests.extend(sent.values()) or call(s, sent)
    )
    fit(model, x, y, epochs=2)
    assert {each.method for each in requests} - {Rank.give} == {Rank.step}


@MESHES
def test_a_torch_scheduler_moves_the_rate_and_momentum_everywhere(options):
    module, (x, y), modules = Skips(), rows(48), []
    for each in (options, {}):
        model = compiled(module, **each)
        optimizer = model.optimizer
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.2, total_steps=8)
        common = {"learning_rate": scheduler, "micro_batch_size": 4, "jit_compile": False}
        model.compile(optimizer, "crossentropy", device="cpu", **common, **each)
        fit(model, x, y)
        modules.append(model.module)
    assert_same(*modules)


@MESHES
def test_an_overflow_on_one_replica_is_one_skip_for_all(options):
    module, (x, y) = Skips(), rows(24)
    spoiled = x[:8].clone()
    spoiled[5] = 1e6  # in the second replica's share
    common = {"precision": "mixed_float16", "learning_rate": lambda update: 0.01 / (1 + update)}
    models = [compiled(module, ADAM, **common, **options) for _ in range(2)]
    for model, scale in zip(models, (64.0, 32.0), strict=True):
        runner_of(model).scale.value = scale
    logs = fit(models[0], torch.cat([spoiled, x]), torch.cat([y[:8], y]), batch_size=8).history
    fit(models[1], x, y, batch_size=8)
    assert (logs["skipped_updates"], logs["loss_scale"]) == ([1], [32.0])
    assert models[0].learning_rate == 0.01 / 4
    assert_same(models[0].module, models[1].module, 0)
    states = (model.optimizer.state_dict()["state"] for model in models)
    torch.testing.assert_close(*states, atol=0, rtol=0)


def test_a_worker_holds_only_its_own_stage():
    model, (x, y) = compiled(Skips(), ADAM, **STAGES), rows(12)
    fit(model, x, y)
    session = runner_of(model)._session
    names = [name for name, _ in (*model.module.named_parameters(), *model.module.named_buffers())]
    held = session.call({1: Request(lambda rank: sorted(rank._held))})[1]
    assert [names[i] for i in held] == ["last.1.weight", "last.1.bias", "head.weight", "head.bias"]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_only_activations_and_their_gradients_pass_with_each_micro_batch(precision):
    model = compiled(Tied(words=1000), precision=precision, pipeline=["body"])
    fit(model, *ids(12))
    for loaded in runner_of(model)._session.own._programs.values():
        forward, backward = loaded.program.pieces
        for layouts in (forward.sends, backward.receives):
            assert [each.shape for each in layouts.values() if len(each.shape) > 1] == [(4, 8)]
        assert precision == "bfloat16" or [term.rows is None for term in loaded.program.terms] == [
            False
        ]


def test_a_file_from_one_mesh_goes_on_in_any_other(tmp_path):
    module, (x, y) = Skips(), rows(24)
    unbroken = compiled(module, ADAM)
    fit(unbroken, x, y, epochs=4)
    for number, options in enumerate((BOTH, REPLICAS, {"pipeline": ["middle"]}, {})):
        model = compiled(module, ADAM, **options)
        if number:
            saved = torch.load(tmp_path / "model.pt", weights_only=True)
            model.load_weights(tmp_path / "model.pt")
            model.optimizer.load_state_dict(saved["optimizer_state_dict"])
        fit(model, x, y)
        model.save(tmp_path / "model.pt")
    assert_same(model.module, unbroken.module)


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 36

    def __getitem__(self, row):
        return torch.randn(6) + row % 5, row % 5


class Crash(ik.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        if runner_of(self.model).progress.batches_trained == 4:
            raise ZeroDivisionError


def test_resume_on_the_same_mesh_is_exact(tmp_path):
    module = Skips(lambda width: nn.Sequential(nn.BatchNorm1d(width), nn.Dropout(0.2)))

    def run(folder, *callbacks):
        model = compiled(module, "adamw", **BOTH)
        backup = ik.callbacks.BackupAndRestore(tmp_path / folder, save_freq=2)
        fit(model, Noisy(), epochs=2, shuffle=True, callbacks=[backup, *callbacks])
        return model.module

    with pytest.raises(ZeroDivisionError):
        run("broken", Crash())
    assert_same(run("broken"), run("unbroken"), 0)


PACKAGE = """
import torch
SCALES = [1.0]

class Scaled(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * Helper().scale

class Helper:
    def __init__(self):
        self.scale = SCALES[0]
"""


def test_a_setting_reaches_the_replicas_wherever_its_module_is_installed(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "scaled_package.py").write_text(PACKAGE)
    monkeypatch.syspath_prepend(folder)
    package = importlib.import_module("scaled_package")
    package.SCALES[0] = 3.0
    module, (x, y) = package.Scaled(6, 5), rows(24)
    model = compiled(module, **REPLICAS)
    fit(model, x, y)
    assert_same(model.module, plain_loop(module, x, y))


OWN_MODULE = """
import torch
import own_settings

class Dispatching(torch.nn.Linear):
    def forward(self, x, options=own_settings.OPTIONS):
        return getattr(self, "forward_" + options["way"])(x)

    def forward_scaled(self, x):
        return super().forward(x) * own_settings.SCALE
"""


def test_a_setting_of_the_scripts_own_reaches_the_replicas_by_any_way(tmp_path, monkeypatch):
    (tmp_path / "own_settings.py").write_text("SCALE, OPTIONS = 1.0, {'way': 'none'}")
    (tmp_path / "own_module.py").write_text(OWN_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    package = importlib.import_module("own_module")
    package.own_settings.SCALE, package.own_settings.OPTIONS["way"] = 3.0, "scaled"
    module, (x, y) = package.Dispatching(6, 5), rows(24)
    model = compiled(module, **REPLICAS)
    fit(model, x, y)
    assert_same(model.module, plain_loop(module, x, y))


class Counting(Skips):
    def forward(self, x):
        self.calls.append(len(x))
        return super().forward(x)


def test_rank_0s_module_runs_once_for_each_of_its_own_micro_batches():
    module, (x, y) = Counting(), rows(24)
    module.calls = []
    model = compiled(module, loss=lambda *pair: functional.cross_entropy(*pair), **REPLICAS)
    fit(model, Subset(TensorDataset(x, y), range(24)))
    assert model.module.calls == [4, 4] * 2
