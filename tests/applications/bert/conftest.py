import json

import pytest

from ipukeras.applications.cli import main
from tests.applications.bert import samples


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return samples.write_checkpoint(tmp_path_factory.mktemp("encoder"))


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def command(words, *more, fails=False):
        capsys.readouterr()
        status = main(["bert", *words.split(), *map(str, more), "--json", "--verbose", "0"])
        printed = capsys.readouterr()
        assert bool(status) == fails, printed.err
        return printed.err if fails else json.loads(printed.out.splitlines()[-1])

    return command
