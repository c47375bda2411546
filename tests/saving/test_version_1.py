"""The files under version_1/ are never written again: every release must read them as they are."""

import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import ipukeras as ik
from ipukeras.saving import formats
from tests.saving import old_runs
from tests.support.files import assert_same, points, state, table

VERSION_1 = Path(__file__).parent / "version_1"
CLOSE = {"rtol": 1e-3, "atol": 1e-3}  # another machine wrote them


@pytest.mark.parametrize("name", ["compiled", "replicated", "logged", "plateau", "scheduled"])
def test_an_archive_opens_whole(name):
    file = VERSION_1 / ("scheduled.pt" if name == "scheduled" else f"{name}/backup/backup.pt")
    stored = torch.load(file)
    loaded = ik.load_model(file, old_runs.network(7))
    assert stored["format_version"] == 1
    assert_same(state(loaded), stored["model_state_dict"])
    assert_same(loaded.optimizer.state_dict()["state"], stored["optimizer_state_dict"]["state"])
    assert loaded.learning_rate == stored["optimizer_state_dict"]["param_groups"][0]["lr"]
    assert loaded.history.history == stored["history"]["history"]


def test_the_migration_drops_the_jits_state_on_every_rank():
    content = formats.read_archive(VERSION_1 / "replicated/backup/backup.pt")
    runner = content["progress"]["runner"]
    assert content["format_version"] == 3
    assert not {"tiers", "jit"} & runner.keys()
    assert runner["grid"]["choices"] == {1: {"kernels": {}}}


def test_a_scheduler_and_a_loss_go_on_as_they_were():
    models = (
        ik.load_model(VERSION_1 / "scheduled.pt", old_runs.network(7)),
        old_runs.scheduled_run(),
    )
    loaded, unbroken = (old_runs.fit(model, [], 37) for model in models)
    assert loaded.learning_rate == pytest.approx(0.1 * 0.5 ** (30 // 4))
    torch.testing.assert_close(state(loaded), state(unbroken), **CLOSE)


def resumed_and_unbroken(name, monkeypatch):
    """Each run gets a folder, and the resumed one starts from other weights."""
    run, models, updates = getattr(old_runs, f"{name}_run"), [], []
    shutil.copytree(VERSION_1 / name, "resumed")
    Path("unbroken").mkdir()
    counter = ik.callbacks.LambdaCallback(on_train_batch_end=lambda *_: updates.append(None))
    for folder, seed in (("resumed", 7), ("unbroken", 0)):
        with monkeypatch.context() as patch:
            patch.chdir(folder)
            models.append(run(counter, seed=seed))
    assert len(updates) == (15 - 7) + 15
    torch.testing.assert_close(*map(state, models), **CLOSE)
    torch.testing.assert_close(*(model.history.history for model in models), **CLOSE)
    return models


@pytest.mark.filterwarnings("ignore:Resuming replays")
@pytest.mark.parametrize("name", ["replicated", "plateau"])
def test_a_backup_resumes(name, monkeypatch):
    resumed, unbroken = resumed_and_unbroken(name, monkeypatch)
    assert resumed.learning_rate == unbroken.learning_rate


def test_a_compiled_run_resumes_and_tells_the_jit_what_is_left(monkeypatch):
    from ipukeras.compiler_core.runners.base import Runner

    told, expect = [], Runner.expect
    monkeypatch.setattr(Runner, "expect", lambda *given: (told.append(given[1:]), expect(*given)))
    resumed_and_unbroken("compiled", monkeypatch)
    assert [ahead for kind, ahead in told if kind == "training"] == [15 - 7, 15]


def test_the_logs_and_the_best_file_go_on(monkeypatch):
    resumed_and_unbroken("logged", monkeypatch)

    def files(folder):
        curves = [("train", "batch_loss"), ("train", "epoch_loss"), ("validation", "epoch_loss")]
        return (
            [{key: float(cell) for key, cell in row.items()} for row in table(f"{folder}/log.csv")],
            [points(f"{folder}/logs/{part}", tag) for part, tag in curves],
            safetensors.torch.load_file(f"{folder}/best.safetensors"),
        )

    torch.testing.assert_close(files("resumed"), files("unbroken"), **CLOSE)
