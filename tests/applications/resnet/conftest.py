import json
from types import SimpleNamespace

import pytest
import torch
import torchvision

from ipukeras.applications.cli import main
from tests.applications.resnet import samples


class NarrowResNet(torchvision.models.ResNet):
    """The real layers, 32 channels wide, so that a run takes a fraction of a second."""

    def __init__(self, block, layers, classes, **options):
        super().__init__(block, layers, classes, **options)
        self.fc = torch.nn.Linear(32 * block.expansion, classes)

    def _make_layer(self, block, planes, *args, **options):
        return super()._make_layer(block, 32, *args, **options)


@pytest.fixture
def narrow(monkeypatch):
    """Makes ResNet-18 narrow, with one block a stage."""
    from ipukeras.applications.resnet import network

    stock = torchvision.models.resnet
    blocks = {"BasicBlock": stock.BasicBlock, "Bottleneck": stock.Bottleneck}
    monkeypatch.setattr(network, "resnet", SimpleNamespace(ResNet=NarrowResNet, **blocks))
    monkeypatch.setitem(network.BLOCK_COUNTS, 18, (1, 1, 1, 1))


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """train/ and val/ folders that no test changes."""
    return samples.write_splits(tmp_path_factory.mktemp("data") / "colours")


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs `ipukeras resnet LINE` in a folder of its own, and checks its exit status."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        capsys.readouterr()
        words = line.split()
        actual = main(["resnet", *words])
        out, err = capsys.readouterr()
        assert actual == status, err
        if status:
            assert err.count("error:") == 1 and "Traceback" not in err
            return err.splitlines()[-1]
        results = json.loads(out.splitlines()[-1]) if "--json" in words else None
        return SimpleNamespace(out=out, err=err, results=results)

    return run
