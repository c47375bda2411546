"""The folders under version_1/ are never written again: every release must use them as they are."""

import json
import tarfile
from pathlib import Path

import pytest

from tests.support.commands import command

HERE = Path(__file__).parent / "version_1"
RECORDED = json.loads((HERE / "recorded.json").read_text())
pytestmark = [
    pytest.mark.usefixtures("in_own_folder", "torchs_dropout"),
    pytest.mark.filterwarnings("ignore"),
]


def unpack(name, monkeypatch):
    """Returns the folder, in the archive, of that task's runs."""
    application = name if name in ("resnet", "yolo") else "bert"
    with tarfile.open(HERE / f"{application}.tar.xz") as archive:
        archive.extractall(filter="data")
    monkeypatch.chdir(application)
    return "." if name == application else name


def assert_agree(found, recorded):
    if isinstance(recorded, dict):
        for key in recorded.keys() - {
            "checkpoint",
            "picture",
            "box",
        }:  # boxes of equal score may swap
            assert_agree(found[key], recorded[key])
    elif isinstance(recorded, list):
        for pair in zip(found, recorded, strict=True):
            assert_agree(*pair)
    else:
        assert found == (pytest.approx(recorded, rel=2e-3) if type(recorded) is float else recorded)


@pytest.mark.parametrize("name", RECORDED)
def test_a_finished_run_scores_and_predicts_as_it_did(name, monkeypatch):
    runs, recorded = unpack(name, monkeypatch), RECORDED[name]
    for action in ("evaluate", "predict"):
        found = command(f"{recorded['commands'][action]} --checkpoint {runs}/finished")
        assert_agree(found, recorded[action])


@pytest.mark.parametrize("state", ["finished", "interrupted"])
@pytest.mark.parametrize("name", RECORDED)
def test_a_run_goes_on_with_the_rows_that_it_held_out(name, state, monkeypatch):
    runs, recorded = unpack(name, monkeypatch), RECORDED[name]
    found = command(f"{recorded['commands']['train']} --output {runs}/{state}")
    assert_agree(found, recorded["train"])


def test_a_checkpoint_of_the_cnn_trainer_is_scored_and_restored(monkeypatch):
    unpack("resnet", monkeypatch)
    given = "--checkpoint saved/resnet18_pets_1.pt --data pets"
    assert_agree(command(f"resnet validate {given}"), RECORDED["resnet"]["validate"])
    assert_agree(command(f"resnet restore {given}"), RECORDED["resnet"]["trainer"])
