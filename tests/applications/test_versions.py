"""The folders under version_*/ are never written again: every release must use them as they are."""

import json
from pathlib import Path

import pytest

from tests.applications.version_2.make import summary
from tests.support import old_files
from tests.support.commands import command

HERE = Path(__file__).parent
RECORDED = {n: json.loads((HERE / f"version_{n}/recorded.json").read_text()) for n in (1, 2)}
RUNS = [(version, name) for version, runs in RECORDED.items() for name in runs]
PATHS = {"checkpoint", "best_checkpoint", "picture"}
SLOW = {(2, "resnet", "finished"), (2, "yolo", "finished")}
pytestmark = [pytest.mark.usefixtures("in_own_folder"), pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def unpack(monkeypatch, request):
    def of(version, name):
        """Returns the folder, in the archive, of that task's runs, and what they gave."""
        if version == 1:
            request.getfixturevalue("torchs_dropout")
        recorded = RECORDED[version][name]
        application = recorded["commands"]["train"].split()[0]
        old_files.unpack(HERE / f"version_{version}/{application}.tar.xz")
        monkeypatch.chdir(application)
        return "." if name == application else name, recorded

    return of


def assert_agree(found, recorded):
    ignored = {*PATHS, "input_wait", "box"}  # boxes of equal score may swap
    old_files.assert_agree(found, recorded, 2e-3, 1e-12, ignored)


@pytest.mark.parametrize(("version", "name"), RUNS)
def test_a_finished_run_opens_whole_and_scores_and_predicts_as_it_did(version, name, unpack):
    runs, recorded = unpack(version, name)
    for file, contents in recorded.get("files", {}).items():
        old_files.assert_agree(summary(f"{runs}/{file}"), contents, 1e-9, place=file)
    for action in ("evaluate", "predict"):
        found = command(f"{recorded['commands'][action]} --checkpoint {runs}/finished")
        assert_agree(found, recorded[action])


@pytest.mark.parametrize(
    ("version", "name", "state"),
    [
        pytest.param(*run, state, marks=[pytest.mark.slow] * ((*run, state) in SLOW))
        for run in RUNS
        for state in ("finished", "interrupted")
    ],
)
def test_a_run_goes_on_with_the_rows_that_it_held_out(version, name, state, unpack):
    runs, recorded = unpack(version, name)
    found = command(f"{recorded['commands']['train']} --output {runs}/{state}")
    assert_agree(found, recorded["train"])
    if files := recorded.get("files"):
        ended = summary(f"{runs}/{state}/model.pt")
        assert_agree(ended, files["finished/model.pt"])
        # A run that had started afresh would end the same, but for this measured time.
        before = files[f"{state}/{'model.pt' if state == 'finished' else 'backup/backup.pt'}"]
        assert ended["history"]["input_wait"][0] == before["history"]["input_wait"][0]


@pytest.mark.parametrize("version", RECORDED)
def test_a_checkpoint_of_the_cnn_trainer_is_scored_and_restored(version, unpack):
    _, recorded = unpack(version, "resnet")
    given = "--checkpoint saved/resnet18_pets_1.pt --data pets"
    assert_agree(command(f"resnet validate {given}"), recorded["validate"])
    assert_agree(command(f"resnet restore {given}"), recorded["trainer"])
