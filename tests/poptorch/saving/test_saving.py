import copy
import pickle

import pytest
import torch
from torch import nn

from ipukeras import poptorch
from ipukeras.compiler_core import CompileError
from ipukeras.compiler_core.jit.build import Build
from ipukeras.compiler_core.utils import torch_private
from ipukeras.poptorch.saving import archive
from tests.poptorch.support import (
    Calls,
    Regression,
    assert_same_state,
    batching,
    plain_step,
    rows,
    with_twin,
)


def trainer(kind=poptorch.optim.Adam):
    model = Regression(nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 2)))
    return poptorch.trainingModel(model, batching(2).randomSeed(4), kind(model.parameters(), 0.1))


@pytest.mark.parametrize("kind", [poptorch.optim.Adam, torch.optim.RMSprop])
@pytest.mark.parametrize("place", ["new/folder/file.poptorch", "."])
def test_a_loaded_executor_carries_on_exactly(tmp_path, kind, place):
    executor, batch = trainer(kind), rows(8)
    with pytest.raises(poptorch.Error, match="not been compiled"):
        executor.save(tmp_path / place)
    executor(*batch)
    executor.save(tmp_path / place)
    assert (tmp_path / "model.poptorch").exists() == (place == ".")
    loaded = poptorch.load(tmp_path / place)
    assert loaded.isCompiled()
    torch.testing.assert_close(loaded(*batch), executor(*batch), atol=0, rtol=0)
    assert_same_state(loaded.model, executor.model, atol=0, rtol=0)
    with pytest.raises(poptorch.Error, match="Shape mismatch for x"):
        loaded(*rows(4))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda e: pickle.loads(pickle.dumps(e))])
def test_a_copy_of_an_executor_carries_on_by_itself(duplicate):
    executor, batch = trainer(), rows(8)
    executor(*batch)
    twin = duplicate(executor)
    torch.testing.assert_close(twin(*batch), executor(*batch), atol=0, rtol=0)
    assert_same_state(twin.model, executor.model, atol=0, rtol=0)


def test_the_generator_s_state_is_optional(tmp_path):
    executor = poptorch.inferenceModel(nn.Dropout(), poptorch.Options().randomSeed(1))
    first = executor(torch.ones(99))
    executor.save(tmp_path, save_rng_state=False)
    assert torch.equal(poptorch.load(tmp_path)(torch.ones(99)), first)


def test_an_offline_export_runs_when_loaded_and_its_options_can_be_edited(tmp_path):
    model, x = Regression(Calls(lambda self, x: self.layer(x), layer=nn.Linear(3, 2))), rows(2)[0]
    options = poptorch.Options().useOfflineIpuTarget()
    poptorch.inferenceModel(model, options).compileAndExport(tmp_path, x=x)
    loaded = poptorch.load(tmp_path, lambda options: options.useIpuId(1), model=model)
    assert loaded.options.ipu_id == 1
    torch.testing.assert_close(loaded(x), model(x))


def test_an_executable_without_its_model_keeps_the_modes_of_its_compilation(tmp_path):
    model, (x, y) = Regression(nn.Sequential(nn.Dropout(), nn.Linear(3, 2))), rows(8)
    poptorch.inferenceModel(model.eval()).compileAndExport(tmp_path, x, export_model=False)
    with pytest.raises(AssertionError, match="export_model=False"):
        poptorch.load(tmp_path)
    training = poptorch.trainingModel(model.train())
    with pytest.raises(poptorch.Error, match="holds an executor for inference"):
        training.loadExecutable(tmp_path)
    inference = poptorch.inferenceModel(training)
    inference.loadExecutable(tmp_path)
    training(x, y)
    torch.testing.assert_close(inference(x), model.eval()(x))


def test_other_files_are_refused_by_name(tmp_path, monkeypatch):
    path = tmp_path / "model.poptorch"
    poptorch.inferenceModel(nn.ReLU()).compileAndExport(path, torch.ones(1))
    with monkeypatch.context() as patch, pytest.raises(AssertionError, match="version mismatch"):
        patch.setattr(archive, "VERSION", "4.0")
        poptorch.load(path)
    for contents, message in ((path.read_bytes()[:-40], "damaged"), (b"PopEF", "not saved by")):
        path.write_bytes(contents)
        with pytest.raises(AssertionError, match=f"model.poptorch: it .*{message}"):
            poptorch.load(path)


def test_a_failed_save_leaves_the_earlier_file(tmp_path):
    executor = poptorch.inferenceModel(nn.ReLU())
    executor.compileAndExport(tmp_path, torch.ones(1))
    executor.model.unsaveable = (number for number in range(3))
    with pytest.raises(TypeError, match="pickle"):
        executor.save(tmp_path)
    assert poptorch.load(tmp_path)(-torch.ones(1)) == 0 and len(list(tmp_path.iterdir())) == 1


def test_a_short_run_never_waits_for_the_compiler(monkeypatch):
    monkeypatch.setattr(torch_private, "fake_mode", lambda: pytest.fail("it began a capture"))
    executor, batch = poptorch.trainingModel(Regression()), rows(2)
    executor.compile(*batch)
    assert executor(*batch)[1] > [executor(*batch)[1] for _ in range(20)][-1]


@pytest.mark.parametrize("caches", [False, True])
def test_compile_builds_an_inference_step_only_for_a_cache(tmp_path, monkeypatch, caches):
    def finish(build):
        built.append(build)
        raise CompileError("no compiler")

    built = []
    monkeypatch.setattr(Build, "finish", finish)
    options = poptorch.Options().enableExecutableCaching(tmp_path if caches else None)
    executor = poptorch.inferenceModel(nn.ReLU(), options)
    executor.compile(-torch.ones(1))
    assert len(built) == caches and executor(-torch.ones(1)) == 0


def test_compile_fills_the_cache_and_the_next_executor_reads_it(tmp_path, monkeypatch, debug_log):
    def train(model):
        executor = poptorch.trainingModel(model, options)
        executor.compile(x, y)
        with monkeypatch.context() as patch:
            patch.setattr(torch.autograd, "grad", lambda *_, **__: pytest.fail("it ran eagerly"))
            return executor(x, y)

    options, (x, y) = batching(iterations=2).enableExecutableCaching(tmp_path / "cache"), rows(4)
    model, twin = with_twin(Regression())
    again = copy.deepcopy(model)
    results = train(model)
    assert "set enableEngineCaching to value true" in debug_log()
    assert len(list((tmp_path / "cache").iterdir())) == 1
    for piece in zip(x.split(2), y.split(2), strict=True):
        plain_step(twin, twin(*piece)[1])
    assert_same_state(model, twin)

    monkeypatch.setattr("ipukeras.compiler_core.jit.build._loaded", {})
    monkeypatch.setattr(torch_private, "generate_code", lambda *_: pytest.fail("it built again"))
    torch.testing.assert_close(train(again), results)
