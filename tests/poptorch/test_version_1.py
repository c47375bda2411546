"""The files under version_1/ are never written again: every release must read them as they are."""

import lzma
from pathlib import Path

import pytest
import torch
from torch import nn

from ipukeras import poptorch
from tests.poptorch.version_1 import make, networks

pytestmark = pytest.mark.usefixtures("in_own_folder", "torchs_dropout")
CLOSE = {"rtol": 2e-3, "atol": 2e-3}  # another machine wrote them
EXPECTED = torch.load(make.HERE / "expected.pt")
NEED_A_MODULE = {"pickled_code", "inference_without_model", "training_without_model"}
# The gradient of a bias before batch norm is only rounding, which these optimizers scale up to a
# whole step. It differs between processors, and so does the mean that the norm sees next.
ADAPTIVE = {
    "lamb": ["0.bias"],
    "torch_rmsprop": ["0.bias"],
    "training": ["body.0.bias", "body.1.running_mean"],
}


def unpacked(name):
    Path(name).write_bytes(lzma.decompress((make.HERE / f"{name}.poptorch.xz").read_bytes()))
    return name


def assert_goes_on(executor, name):
    expected = EXPECTED[name]
    if "saved" in expected:
        torch.testing.assert_close(dict(executor.state_dict()), expected["saved"], rtol=0, atol=0)
    output = make.plain(executor(*expected["args"], **expected["kwargs"]))
    torch.testing.assert_close(output, expected["output"], **CLOSE)
    if "next" in expected:
        found = dict(executor.state_dict())
        if name in ADAPTIVE:
            found |= {key: expected["next"][key] for key in found.keys() & ADAPTIVE[name]}
        torch.testing.assert_close(found, expected["next"], **CLOSE)


@pytest.mark.parametrize("name", sorted(EXPECTED.keys() - NEED_A_MODULE))
def test_an_executor_goes_on_as_the_release_did(name):
    assert_goes_on(poptorch.load(unpacked(name)), name)


def test_pickled_code_is_not_run_but_its_weights_and_optimizer_are_taken():
    with pytest.raises(AssertionError, match="model="):
        poptorch.load(unpacked("pickled_code"))
    scope = {"__name__": "script", "nn": nn}
    exec(make.SCRIPT, scope)
    assert_goes_on(poptorch.load("pickled_code", model=scope["model"]), "pickled_code")


def test_the_callers_module_takes_the_place_of_a_known_one():
    module = networks.Classifier()
    assert_goes_on(poptorch.load(unpacked("training"), model=module), "training")
    assert module.again.weight is module.mix.weight


def test_files_without_a_model_compile_the_callers():
    module = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.GELU(), nn.Linear(4, 2)).eval()
    module.load_state_dict(EXPECTED["inference_without_model"]["saved"])
    executor = poptorch.inferenceModel(module, poptorch.Options().deviceIterations(2))
    executor.loadExecutable(unpacked("inference_without_model"))
    assert_goes_on(executor, "inference_without_model")
    options = poptorch.load(unpacked("training")).options
    executor = poptorch.trainingModel(networks.Classifier(), options)
    executor.loadExecutable(unpacked("training_without_model"))
    assert executor.isCompiled()
