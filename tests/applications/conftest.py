import json
from types import SimpleNamespace

import pytest

from ipukeras.applications.cli import main


@pytest.fixture
def ipukeras(capsys, tmp_path, monkeypatch):
    """Runs the command in a folder of its own. Gives its results, or else its error."""
    monkeypatch.chdir(tmp_path)

    def run(line, fails=False):
        capsys.readouterr()
        status = main([*line.split(), "--json"])
        out, err = capsys.readouterr()
        assert bool(status) == fails, err
        if fails:
            return err
        return SimpleNamespace(**json.loads(out.splitlines()[-1]), notes=err, printed=out)

    return run
