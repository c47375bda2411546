import os
import subprocess
import sys
from pathlib import Path

import pytest

from ipukeras.poptorch.__main__ import main

ROOT = Path(__file__).parents[3]

DATASET = """
import popart
import poptorch.optim
import torch
from poptorch.enums import OutputMode


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index + int(OutputMode.All) + int(popart.RecomputationType.Standard)
"""

SCRIPT = """
import sys

import poptorch
from neighbour import Rows
from poptorch.poptorch_core import Error

if __name__ == "__main__":
    import ipukeras.poptorch

    assert poptorch is ipukeras.poptorch and Error is poptorch.Error
    assert sys.modules["poptorch.optim"] is ipukeras.poptorch.optim
    try:
        import poptorch.nothing
    except ModuleNotFoundError:
        print(sys.argv[1:])
    options = poptorch.Options().deviceIterations(2)
    loader = poptorch.DataLoader(options, Rows(), num_workers=1, mode=poptorch.DataLoaderMode.Async)
    print([batch.tolist() for batch in loader])
    sys.exit(7)
"""


def test_an_unedited_script_runs_with_its_worker_processes(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/neighbour.py").write_text(DATASET)
    (tmp_path / "code/train.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, "-m", "ipukeras.poptorch", "code/train.py", "--help", "two words"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=600,
    )
    lines = ["['--help', 'two words']", "[[3, 4], [5, 6]]"]
    assert (done.stdout.splitlines(), done.returncode) == (lines, 7), done.stderr


@pytest.mark.parametrize(
    ("arguments", "code", "text"),
    [(["--help"], 0, "usage:"), ([], 2, "usage:"), (["absent.py"], 2, "cannot open 'absent.py'")],
)
def test_the_command_explains_itself(capsys, arguments, code, text):
    assert main(arguments) == code
    assert text in capsys.readouterr()[code != 0]


def test_no_top_level_package_is_installed():
    with pytest.raises(ModuleNotFoundError):
        import poptorch  # noqa: F401
