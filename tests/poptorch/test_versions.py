"""The files under version_*/ are never written again: every release must read them as they are."""

import functools
import lzma
from pathlib import Path

import pytest
import torch
from torch import nn

from ipukeras import poptorch
from tests.poptorch.version_1 import make, networks
from tests.poptorch.version_2 import make as make_2

pytestmark = pytest.mark.usefixtures("in_own_folder")
CLOSE = {"rtol": 2e-3, "atol": 2e-3}  # another machine wrote them
NEED_A_MODULE = {"pickled_code", "inference_without_model", "training_without_model"}
# The gradient of a bias before batch norm is only rounding, which these optimizers scale up to a
# whole step. It differs between processors, and so does the mean that the norm sees next.
ADAPTIVE = {
    "lamb": ["0.bias"],
    "torch_rmsprop": ["0.bias"],
    "training": ["body.0.bias", "body.1.running_mean"],
}


@pytest.fixture(params=[make.HERE, make_2.HERE], ids=lambda folder: folder.name)
def version(request):
    if request.param == make.HERE:
        request.getfixturevalue("torchs_dropout")
    return request.param


@functools.cache
def recorded(version):
    return torch.load(version / "expected.pt")


def unpacked(version, name):
    Path(name).write_bytes(lzma.decompress((version / f"{name}.poptorch.xz").read_bytes()))
    return name


def assert_goes_on(executor, version, name):
    expected = recorded(version)[name]
    if "saved" in expected:
        torch.testing.assert_close(dict(executor.state_dict()), expected["saved"], rtol=0, atol=0)
    output = make.plain(executor(*expected["args"], **expected["kwargs"]))
    torch.testing.assert_close(output, expected["output"], **CLOSE)
    if "next" in expected:
        found = dict(executor.state_dict())
        if name in ADAPTIVE:
            found |= {key: expected["next"][key] for key in found.keys() & ADAPTIVE[name]}
        torch.testing.assert_close(found, expected["next"], **CLOSE)


@pytest.mark.parametrize("name", sorted(recorded(make.HERE).keys() - NEED_A_MODULE))
def test_an_executor_goes_on_as_the_release_did(version, name):
    assert_goes_on(poptorch.load(unpacked(version, name)), version, name)


def test_pickled_code_is_not_run_but_its_weights_and_optimizer_are_taken(version):
    with pytest.raises(AssertionError, match="model="):
        poptorch.load(unpacked(version, "pickled_code"))
    scope = {"__name__": "script", "nn": nn}
    exec(make.SCRIPT, scope)
    assert_goes_on(poptorch.load("pickled_code", model=scope["model"]), version, "pickled_code")


def test_the_callers_module_takes_the_place_of_a_known_one(version):
    module = networks.Classifier()
    assert_goes_on(poptorch.load(unpacked(version, "training"), model=module), version, "training")
    assert module.again.weight is module.mix.weight


def test_files_without_a_model_compile_the_callers(version):
    module = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.GELU(), nn.Linear(4, 2)).eval()
    module.load_state_dict(recorded(version)["inference_without_model"]["saved"])
    executor = poptorch.inferenceModel(module, poptorch.Options().deviceIterations(2))
    executor.loadExecutable(unpacked(version, "inference_without_model"))
    assert_goes_on(executor, version, "inference_without_model")
    options = poptorch.load(unpacked(version, "training")).options
    executor = poptorch.trainingModel(networks.Classifier(), options)
    executor.loadExecutable(unpacked(version, "training_without_model"))
    assert executor.isCompiled()


@pytest.mark.parametrize("name", make_2.OPTIMIZERS)
def test_a_checkpoint_with_the_optimizers_state_dict_goes_on(name):
    stored = torch.load(make_2.HERE / "checkpoints.pt")[name]
    module, optimizer, executor = make_2.training(name, rate=0.5)
    module.load_state_dict(stored["module"])
    optimizer.load_state_dict(stored["optimizer"])
    make_2.train(executor)
    torch.testing.assert_close(dict(module.state_dict()), stored["next"], rtol=1e-3, atol=1e-4)


def test_an_executor_that_was_exported_before_its_first_call_trains():
    executor = poptorch.load(unpacked(make_2.HERE, "exported"))
    make_2.train(executor)
    expected = torch.load(make_2.HERE / "checkpoints.pt")["exported"]
    torch.testing.assert_close(dict(executor.state_dict()), expected, rtol=1e-3, atol=1e-4)
