"""Mistakes are refused before any worker starts, and marks and counts become stages."""

import functools
import threading

import pytest
import torch
from torch import nn

import ipukeras as ik
from ipukeras import poptorch
from tests.support import meshes
from tests.support.meshes import STAGES, Skips, assert_same, fit, plain_loop, rows, runner_of

compiled = functools.partial(meshes.compiled, keeps_workers=False)


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [(["lats"], "no 'lats'. Did you mean 'last'"), (["last", "last"], "twice"), ([""], "no ''")],
)
def test_wrong_names_fail_at_compile(pipeline, message):
    with pytest.raises(ValueError, match=message):
        compiled(Skips(), pipeline=pipeline)


class Branching(Skips):
    def forward(self, x):
        return super().forward(-x if x.sum() > 0 else x)


class Aliasing(Skips):
    def forward(self, x):
        early = self.first[0](x)
        view = early[:, :4]
        late = self.last(early)  # changes both in place
        return self.head(torch.cat([late, view, view], 1))


class SharedNorm(Skips):
    def forward(self, x):
        early = self.first(x)
        return self.head(torch.cat([early, self.first[1](self.last(early.clone()))], 1))


def with_spare():
    module = Skips()
    module.spare = nn.Linear(2, 2)
    return module


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (Skips, {"pipeline": ["head", "middle"]}, "out of order"),
        (with_spare, {"pipeline": ["spare"]}, "never calls 'spare'"),
        (Skips, {"pipeline": 40}, "40"),
        (Branching, STAGES, r"depend on the data \(test_refusals.py"),
        (Aliasing, STAGES, "a tensor and a view of it"),
        (SharedNorm, STAGES, "first.1.num_batches_tracked is changed in place"),
        (Skips, {"pipeline": ["last"], "loss": "mse"}, "shape"),
    ],
)
def test_a_module_that_cannot_be_split(make, options, message, no_workers):
    with pytest.raises(ValueError, match=message):
        fit(compiled(make(), **options), *rows(12))


def test_what_cannot_be_copied_to_a_replica(no_workers):
    model = compiled(Skips(), replicas=2)
    model.module.lock = threading.Lock()
    with pytest.raises(ValueError, match=r"cannot be sent to the other processes.*lock"):
        fit(model, *rows(12))
    del model.module.lock
    model.module.head.bias.register_hook(torch.neg)
    with pytest.raises(ValueError, match=r"head\.bias has a gradient hook"):
        fit(model, *rows(12))


def test_a_mesh_must_fill_the_group_of_torchrun(monkeypatch):
    launch = {"RANK": "0", "WORLD_SIZE": "6", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    for name, value in launch.items():
        monkeypatch.setenv(name, value)
    assert runner_of(compiled(Skips(), **STAGES)).plan.replicas == 3
    with pytest.raises(ValueError, match=r"replicas=2 with 2 stage.* 6 processes"):
        compiled(Skips(), replicas=2, **STAGES)


def test_a_count_of_stages_gives_a_printed_split_of_twelve_layers(no_workers):
    layers = (nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(12))
    x, _ = rows(32)
    report = compiled(nn.Sequential(*layers), loss="mse", pipeline=4).plan(x, x, batch_size=32)
    assert report.pipeline == ("3", "6", "9")
    assert 3 / 11 <= report.idle_share < 1 / 3  # equal stages would give the first
    assert "Stage 4" in str(report) and f"{report.idle_share:.0%}" in str(report)


def test_layer_counts_with_the_wrong_total_give_both_numbers():
    from ipukeras.applications.bert.recipes import stage_starts

    with pytest.raises(ValueError, match="covers 6 layers, but the model has 12"):
        stage_starts([str(number) for number in range(12)], [3, 3])


class Blocks(Skips):
    def forward(self, x):
        with poptorch.Block(ipu_id=0):
            early = poptorch.recomputationCheckpoint(self.first(x))
            middle = self.middle(early)
        with poptorch.Block(ipu_id=1):
            return self.head(torch.cat([early, self.last(middle)], 1))


def begun():
    module = Skips()
    poptorch.BeginBlock(module.last, ipu_id=1)
    return module


@pytest.mark.parametrize(
    ("make", "recompute"), [(begun, None), (Blocks, ("first", "middle", "last"))]
)
def test_poptorchs_marks_stand_for_the_options(make, recompute):
    module, (x, y) = make(), rows(24)
    meshes.compiled(module, replicas=2, pipeline=1)  # keeps two workers
    model = compiled(module)
    fit(model, x, y)
    runner = runner_of(model)
    assert (runner.plan.pipeline, runner.plan.recompute) == (("last",), recompute)
    assert len(runner.process_ids) == 1
    assert_same(model.module, plain_loop(module, x, y))


def test_marks_give_way_to_arguments_and_need_no_workers_to_predict(no_workers):
    module, (x, y) = begun(), rows(12)
    fit(compiled(module, pipeline=1), x, y)
    assert ik.Model(module).predict(x, verbose=0).shape == (12, 5)
