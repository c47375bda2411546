import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from ipukeras import poptorch
from tests.poptorch.support import Calls, Regression, assert_same_state, plain_step, rows, with_twin


def count_downloads(executor):
    downloads, download = [], executor.copyWeightsToHost
    executor.copyWeightsToHost = lambda: downloads.append(download())
    return downloads


def saved_and_loaded(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file)


READS = {
    "attribute": lambda model, held: model.weight,
    "parameters": lambda model, held: next(model.parameters()),
    "state_dict": lambda model, held: saved_and_loaded(model.state_dict())["weight"],
    "forward": lambda model, held: (model(torch.eye(3)) - model(torch.zeros(3))).T,
    "held": lambda model, held: held + 0,
    "held data": lambda model, held: held.data,
    "held in a list": lambda model, held: torch.cat([held]),
    "held and copied": lambda model, held: copy.deepcopy(held),
    "held and saved": lambda model, held: saved_and_loaded(held),
    "copy": lambda model, held: copy.deepcopy(model).weight,
    "pickle": lambda model, held: pickle.loads(pickle.dumps(model)).weight,
}


@pytest.mark.parametrize("read", READS)
def test_the_first_read_downloads_once_and_leaves_the_module_as_built(read):
    model, twin = with_twin(nn.Linear(3, 2))
    held, optimizer = model.weight, torch.optim.SGD(model.parameters(), lr=0.01)
    executor = poptorch.trainingModelWithLoss(model, F.mse_loss, optimizer=optimizer)
    downloads = count_downloads(executor)
    for round_number in range(2):
        for _ in range(2):
            x, y = rows(2)
            optimizer.zero_grad()
            executor(x, y)
            executor.setOptimizer(optimizer)
            plain_step(twin, F.mse_loss(twin(x), y))
        assert len(downloads) == round_number
        for _ in range(2):
            torch.testing.assert_close(READS[read](model, held), twin.weight)
            assert len(downloads) == round_number + 1
    assert model.weight is held and type(held) is nn.Parameter
    assert {k: type(v) for k, v in vars(model).items() if k != "destroy"} == {
        k: type(v) for k, v in vars(twin).items()
    }


@pytest.mark.parametrize("dtype", [torch.float, torch.half])
def test_an_inference_executor_picks_up_trained_weights(dtype):
    model = nn.Linear(3, 2).to(dtype)
    trainer = poptorch.trainingModelWithLoss(model, F.mse_loss)
    downloads, predictor = count_downloads(trainer), poptorch.inferenceModel(trainer)
    assert predictor.model is trainer.model is model and trainer.in_features == 3
    x, y = rows(2, dtype)
    last = predictor(x)
    for round_number in (1, 2):
        trainer(x, y)
        if round_number == 2:
            model.state_dict()
        outputs = [predictor(x), predictor(x)]
        assert len(downloads) == round_number and not torch.equal(outputs[0], last)
        torch.testing.assert_close(outputs, [model(x).detach()] * 2)
        last = outputs[0]


def test_host_edits_are_invisible_until_uploaded():
    model, x = nn.Linear(3, 2), torch.randn(2, 3)
    executor = poptorch.inferenceModel(model)
    executor.copyWeightsToDevice()
    before = executor(x)
    nn.init.zeros_(model.weight)
    assert torch.equal(executor(x), before)
    executor.copyWeightsToDevice()
    torch.testing.assert_close(executor(x), model(x).detach())
    other = nn.Linear(3, 2)
    executor.load_state_dict(other.state_dict())
    torch.testing.assert_close(executor(x), other(x).detach())


def test_an_upload_discards_training_that_was_not_read():
    model, twin = with_twin(Regression())
    executor, (x, y) = poptorch.trainingModel(model), rows(2)
    first = executor(x, y)
    executor.copyWeightsToDevice()
    assert_same_state(model, twin)
    torch.testing.assert_close(executor(x, y), first)


def test_only_named_buffers_are_uploaded():
    model = Calls(lambda self: (self.a, self.b))
    model.a, model.b = nn.Buffer(torch.zeros(())), nn.Buffer(torch.zeros(()))
    executor = poptorch.inferenceModel(model, poptorch.Options().updatableNamedBuffers(["b"]))
    executor()
    model.a += 1
    model.b += 1
    executor.copyNamedBuffersToDevice()
    assert executor() == (0, 1)
    with pytest.raises(poptorch.Error, match="'c', which is not"):
        poptorch.inferenceModel(model, poptorch.Options().updatableNamedBuffers(["c"]))()


def test_tied_weights_and_weights_held_in_a_list_train():
    def forward(self, x):
        output = self.second(self.first(x)) @ self.aside[0]
        return poptorch.identity_loss(output**2, "mean")

    model = Calls(forward, first=nn.Linear(3, 3), second=nn.Linear(3, 3))
    model.second.weight = model.first.weight
    model.aside = [model.first.weight]
    twin, x = copy.deepcopy(model), torch.randn(2, 3)
    executor = poptorch.trainingModel(model)
    downloads = count_downloads(executor)
    for _ in range(3):
        executor(x)
        plain_step(twin, twin(x))
    assert not downloads
    assert_same_state(model, twin)
    assert model.second.weight is model.first.weight


def test_compile_changes_nothing():
    model, twin = with_twin(Regression(nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))))
    executor = poptorch.trainingModel(model)
    executor.compile(*rows(4))
    executor.copyWeightsToHost()
    assert_same_state(model, twin, atol=0, rtol=0)


def test_destroy_brings_the_weights_home_and_unwraps():
    model, twin = with_twin(Regression())
    options = poptorch.Options().useIpuId(1)
    executor, (x, y) = poptorch.trainingModel(model, options), rows(2)
    predictor = poptorch.inferenceModel(model, options)
    with pytest.raises(RuntimeError, match="Model has already been wrapped"):
        poptorch.trainingModel(model)
    for _ in range(2):
        executor(x=x, y=y)
        executor.destroy()
        plain_step(twin, twin(x, y)[1])
        assert not executor.isCompiled()
        torch.testing.assert_close(predictor(x), twin(x).detach())
    for method in (executor.copyWeightsToDevice, executor.copyWeightsToHost):
        with pytest.raises(poptorch.Error, match="not been compiled or has been destroyed"):
            method()
    poptorch.trainingModel(executor)(x, y)


def test_detaching_loses_nothing():
    model, twin = with_twin(Regression(nn.Sequential(nn.Dropout(), nn.Linear(3, 2))))
    interrupted, steady = (
        poptorch.trainingModel(each, optimizer=torch.optim.Adam(each.parameters()))
        for each in (model, twin)
    )
    for _ in range(3):
        x, y = rows(4)
        torch.testing.assert_close(interrupted(x, y), steady(x, y))
        with pytest.raises(poptorch.Error, match="Device is already attached"):
            interrupted.attachToDevice()
        interrupted.detachFromDevice()
        assert not interrupted.isAttachedToDevice()
        with pytest.raises(poptorch.Error, match="Device is not attached"):
            interrupted.detachFromDevice()
    assert_same_state(model, twin)


def test_an_error_in_a_later_iteration_keeps_the_earlier_updates():
    model, twin = with_twin(nn.Linear(3, 2))
    options = poptorch.Options().deviceIterations(2)
    x = torch.randn(2, 3)
    with pytest.raises(IndexError):
        poptorch.trainingModelWithLoss(model, F.cross_entropy, options)(x, torch.tensor([1, 7]))
    plain_step(twin, F.cross_entropy(twin(x[:1]), torch.tensor([1])))
    assert_same_state(model, twin)
    assert not poptorch.isRunningOnIpu()
