"""Real processes are killed, and others that share nothing with them but the folder go on."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.files import assert_same, network, points, table

KILLED = -signal.SIGKILL


@pytest.fixture(scope="module")
def launchers():
    command = [sys.executable, "-m", "tests.saving.training_script"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    root = Path(__file__).parents[2]
    with (
        subprocess.Popen(command, cwd=root, **pipes) as first,
        subprocess.Popen(command, cwd=root, **pipes) as second,
    ):
        yield first, second


def launch(launcher, folder, **options):
    print(json.dumps({"folder": str(folder), **options}), file=launcher.stdin, flush=True)
    return int(launcher.stdout.readline())


def assert_same_run(folder, unbroken, jit):
    ours, theirs = (torch.load(each / "result.pt") for each in (folder, unbroken))
    assert_same(ours, theirs)
    assert ours["was_compiled"] == jit
    assert table(folder / "log.csv") == table(unbroken / "log.csv")
    for tag in ("epoch_loss", "batch_loss", "batch_gradient_norm", "epoch_learning_rate"):
        assert points(folder / "logs/train", tag) == points(unbroken / "logs/train", tag)
    left = {path.name for path in folder.iterdir()}
    assert left == {"log.csv", "logs", "result.pt", "weights.safetensors"}
    bare = network()
    bare.load_state_dict(load_file(folder / "weights.safetensors"), strict=True)
    assert_same(bare.state_dict(), ours["weights"])


def test_eager_runs_end_as_if_unbroken(launchers, tmp_path):
    first, second = launchers
    assert launch(first, tmp_path / "unbroken", jit=False, seed=0) == 0
    deaths = {
        "in an update": ({"step": 8, "number": signal.SIGKILL}, KILLED),
        "after an epoch": ({"step": 11, "number": signal.SIGKILL}, KILLED),
        "in a save": ({"save": 3}, KILLED),
        "between renames": ({"rename": True}, KILLED),
        "ctrl-c": ({"step": 2, "number": signal.SIGINT}, 130),
        "ctrl-c with workers": ({"step": 2, "number": signal.SIGINT, "workers": 1}, 130),
        "sigterm": ({"step": 2, "number": signal.SIGTERM}, 143),
        "sigterm with workers": ({"step": 2, "number": signal.SIGTERM, "workers": 1}, 143),
        "sigterm in the last update": ({"step": 20, "number": signal.SIGTERM}, 143),
    }
    for name, (death, status) in deaths.items():
        folder = tmp_path / name
        assert launch(first, folder, jit=False, seed=0, **death) == status, name
        if status != KILLED:
            assert torch.load(folder / "backup/backup.pt")["progress"]["updates"] == death["step"]
        assert launch(second, folder, jit=False) == 0, name
        assert_same_run(folder, tmp_path / "unbroken", jit=False)


@pytest.mark.slow
def test_a_compiled_run_killed_twice_ends_as_if_unbroken(launchers, tmp_path):
    first, second = launchers
    folder = tmp_path / "killed"
    assert launch(first, tmp_path / "unbroken", jit=True, seed=0) == 0
    assert launch(first, folder, jit=True, seed=0, step=8, number=signal.SIGKILL) == KILLED
    assert launch(second, folder, jit=True, save=2) == KILLED
    assert launch(second, folder, jit=True) == 0
    assert_same_run(folder, tmp_path / "unbroken", jit=True)

    # From arrays, several updates run in one native call, and a resume groups them differently.
    folder, options = tmp_path / "killed with arrays", {"jit": True, "arrays": True}
    assert launch(first, tmp_path / "arrays", seed=0, **options) == 0
    assert launch(first, folder, seed=0, save=3, **options) == KILLED
    assert launch(second, folder, **options) == 0
    assert_same_run(folder, tmp_path / "arrays", jit=True)
