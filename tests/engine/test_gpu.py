"""Faults that only a GPU can show, and what other platforms and releases of torch get."""

import copy
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ipukeras as ik
from benchmarks.families import FAMILIES
from ipukeras.compiler_core import torch_private
from ipukeras.compiler_core.jit import executables
from tests.generated.networks import Growing
from tests.support.gpus import assert_no_capture_is_under_way, counted_waits
from tests.support.training import assert_same, compiled, fit, mlp, notices, table

gpu = pytest.mark.gpu
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")


def assert_as_on_the_cpu(module, *data, optimizer="adam", fitting=(), **options):
    alone = {**options, "device": "cpu", "jit_compile": False}
    models = [
        compiled(copy.deepcopy(module), optimizer, **copy.deepcopy(o))
        for o in ({"device": "cuda"} | options, alone)
    ]
    ours, theirs = (fit(model, *data, **{"epochs": 2} | dict(fitting)) for model in models)
    assert ours == {name: pytest.approx(values, abs=1e-4) for name, values in theirs.items()}
    assert_same(models[0].module.cpu(), models[1].module, 1e-4)


def loader(rows=400):
    return DataLoader(TensorDataset(*table(rows)), 4)


@gpu
@two_gpus
def test_a_compiled_step_learns_on_each_device():
    for device in ("cuda:0", "cuda:1"):
        assert_as_on_the_cpu(mlp(), loader(40), device=device, jit_compile=True)


@gpu
@two_gpus
def test_a_module_stays_on_its_gpu():
    model = compiled(mlp().to("cuda:1"), device="auto")
    assert {weight.device.index for weight in model.module.parameters()} == {1}


class Noisy(nn.Sequential):
    def forward(self, x):
        return super().forward(x + 1e-7 * torch.randn(x.shape).to(x.device))


@gpu
def test_work_on_the_host_runs_without_a_graph():
    assert_as_on_the_cpu(Noisy(*mlp()), loader(40), jit_compile=True)


@gpu
def test_a_step_that_cannot_be_recorded_runs_without_a_graph(monkeypatch):
    def refuse(*_):
        raise RuntimeError("not today")

    monkeypatch.setattr(torch.cuda, "graph", refuse)
    with notices() as said:
        assert_as_on_the_cpu(mlp(), loader(40), jit_compile=True)
    assert sum("without a CUDA graph: not today" in line for line in said) == 1


@gpu
def test_a_short_batch_does_not_run_beside_the_graphs_memory():
    peaks = []
    for jit_compile in (False, True):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        # So wide that cuBLAS's workspace for the graph's stream, 32 MiB on an H100, counts little.
        module = nn.Sequential(nn.Linear(5, 4096), nn.Tanh(), nn.Linear(4096, 3))
        model = compiled(module, device="cuda", jit_compile=jit_compile)
        fit(model, *table(5 * 8192 - 200), batch_size=8192)
        peaks.append(torch.cuda.max_memory_reserved())
    assert peaks[1] < 1.15 * peaks[0]


@gpu
def test_a_graph_is_recorded_again_on_the_stream_that_it_had(monkeypatch):
    streams, record = [], torch.cuda.graph
    monkeypatch.setattr(
        torch.cuda, "graph", lambda *given: streams.append(given[2]) or record(*given)
    )
    monkeypatch.setattr(executables, "_LEAST_POOL_BYTES", -1)
    assert_as_on_the_cpu(mlp(), loader(82), jit_compile=True)
    assert len(streams) > 1 and len(set(streams)) == 1


@gpu
def test_an_unused_weight_and_a_batch_hook_cause_no_new_graphs(monkeypatch):
    module, graphs, record = mlp(), [], torch.cuda.graph
    module[0].unused = nn.Parameter(torch.zeros(3))
    monkeypatch.setattr(torch.cuda, "graph", lambda *given: graphs.append(1) or record(*given))
    hook = ik.callbacks.LambdaCallback(on_train_batch_end=lambda *_: None)
    assert_as_on_the_cpu(module, loader(160), jit_compile=True, fitting={"callbacks": [hook]})
    assert 1 <= len(graphs) <= 2


class Counted(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weights", torch.tensor([1.0, 2.0, 3.0]))

    def loss_denominators(self, x, y):
        return {"loss": (self.weights[y] + x[:, 0] * 0).sum()}

    def forward(self, output, y):
        return {"loss": nn.functional.cross_entropy(output, y, self.weights, reduction="sum")}


def with_numpy(output, y):
    return (np.argmax(np.asarray(output), 1) == np.asarray(y)).mean()


def with_a_tensor(output, y, costs=torch.tensor([1.0, 2.0, 3.0])):  # noqa: B008
    return (output.softmax(1) * costs).mean()


@gpu
@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "adagrad"},
        {"loss": Counted(), "micro_batch_size": 3},
        {"metrics": [with_numpy, with_a_tensor, "f1"]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_nothing_is_left_on_the_wrong_device(options):
    assert_as_on_the_cpu(mlp(), loader(40), **options)


@gpu
def test_lazy_layers_and_an_optimizer_with_state_from_the_cpu():
    module = nn.Sequential(nn.LazyLinear(3))
    fit(compiled(module, device="cuda"), *table())
    optimizer = torch.optim.Adam(module.cpu().parameters())
    for device in ("cpu", "cuda"):
        fit(compiled(module, optimizer, device=device), *table())
    assert all(state["exp_avg"].is_cuda for state in optimizer.state.values())


@gpu
@pytest.mark.parametrize("kind", ["arrays", "loader"])
@pytest.mark.parametrize(
    ("options", "most"),
    [({}, 0.25), ({"micro_batch_size": 1}, 0.25), ({"jit_compile": True}, 0.25)],
)
def test_the_host_waits_rarely(kind, options, most):
    options = {"jit_compile": False, "clip_norm": 1.0, "steps_per_execution": 1000} | options
    module = nn.Sequential(nn.Dropout(), mlp())
    model = compiled(module, "adam", metrics=["accuracy"], device="cuda", **options)
    data = table(400) if kind == "arrays" else [loader()]
    fit(model, *data, batch_size=4, steps_per_epoch=3)
    with counted_waits() as found:
        fit(model, *data, batch_size=4)
    assert 0 < len(found) <= 100 * most + 2, sorted(set(found))


@gpu
@pytest.mark.parametrize(
    "options", [{"optimizer": "rmsprop"}, {"jit_compile": True}], ids=["eager", "compiled"]
)
def test_a_loader_is_read_before_a_wait_and_its_error_keeps_its_turn(options):
    updates_then = []

    def batches():
        for batch in loader(40):
            updates_then.append(model._state.setup.main.progress.updates)
            yield batch
        raise KeyError("the eleventh")

    model = compiled(mlp(), device="cuda", steps_per_execution=100, **options)
    with counted_waits(), pytest.raises(KeyError, match="eleventh"):
        fit(model, batches())
    assert updates_then[9] < 9 and model._state.setup.main.progress.updates == 10


@gpu
@pytest.mark.parametrize("options", [{}, {"jit_compile": True}, {"micro_batch_size": 2}], ids=str)
def test_a_bad_label_is_named_and_costs_nothing(options):
    model, (x, y) = compiled(mlp(), device="cuda", **options), table(4)
    fit(model, x, y, epochs=3)
    before = copy.deepcopy(model.module)
    with pytest.raises(ValueError, match="is out of range: the output has 3 classes"):
        fit(model, x, y + 3)
    assert_same(model.module, before, 0)


@gpu
def test_a_bad_index_in_a_compiled_step_does_not_reach_the_gpu(captures):
    module = nn.Sequential(nn.Embedding(4, 3), nn.Flatten())
    model, y = compiled(module, device="cuda", jit_compile=True), torch.arange(3)
    with pytest.raises(IndexError, match="An index or a label"):
        fit(model, y[:, None] + 2, y)
    assert np.isfinite(fit(model, y[:, None], y)["loss"][0])


@gpu
@pytest.mark.parametrize("where", ["host", "pinned", "cuda"])
@pytest.mark.parametrize("options", [{}, {"optimizer": "rmsprop"}, {"jit_compile": True}], ids=str)
def test_a_generator_may_refill_its_arrays(options, where):
    module, rows = nn.Linear(5, 1), torch.randn(12, 8, 5)
    batches = list(zip(rows, (rows[..., 0] > 0).float(), strict=True))

    def refilled():
        place = {"device": "cuda" if where == "cuda" else "cpu", "pin_memory": where == "pinned"}
        x, y = (torch.empty_like(each, **place) for each in batches[0])
        for inputs, labels in batches:
            yield x.copy_(inputs), y.copy_(labels)

    ends = []
    for data in (lambda: iter(batches), refilled):
        metrics = [] if options.get("jit_compile") else ["auc"]
        model = compiled(
            copy.deepcopy(module), loss="bce", metrics=metrics, device="cuda", **options
        )
        with counted_waits():
            history = fit(model, data, validation_data=data)
            ends.append((history, model.predict(data, verbose=0), model.module.state_dict()))
    torch.testing.assert_close(*ends)


@gpu
def test_a_large_batch_is_uploaded_beside_the_passes(monkeypatch):
    streams, upload = [], torch.Tensor.to

    def note(tensor, *given, **options):
        if tensor.is_cpu and tensor.nbytes > 2**20:
            streams.append((torch.cuda.current_stream(), tensor.is_pinned(), options))
        return upload(tensor, *given, **options)

    monkeypatch.setattr(torch.Tensor, "to", note)
    assert_as_on_the_cpu(mlp(70000), *table(12, 70000), optimizer="sgd", fitting={"batch_size": 4})
    uploads = [each for each in streams if each[2] == {"non_blocking": True}]
    assert len(uploads) == 6
    assert all(
        stream != torch.cuda.default_stream() and is_pinned for stream, is_pinned, _ in uploads
    )


@gpu
@two_gpus
@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_the_generators_of_other_devices_are_left_alone(device, always_pays):
    case = FAMILIES["llama"]()
    torch.rand(3, device="cuda:1")
    before = torch.cuda.get_rng_state(1)
    model = compiled(
        case.module, loss=case.loss, device=device, jit_compile=device != "cpu" and "auto"
    )
    fit(model, case.x, case.y, epochs=5)
    assert torch.equal(torch.cuda.get_rng_state(1), before)


@gpu
def test_a_compiled_step_whose_capture_cuda_refuses_harms_nothing(monkeypatch):
    call = executables.Script.__call__

    def waiting(self, inputs):
        torch.cuda.current_stream().synchronize()
        return call(self, inputs)

    monkeypatch.setattr(executables.Script, "__call__", waiting)
    with notices() as said:
        assert_as_on_the_cpu(mlp(), loader(40), jit_compile=True)
    assert sum("without a CUDA graph" in line for line in said) == 1
    assert_no_capture_is_under_way()


@gpu
def test_a_buffer_that_has_grown_is_loaded_onto_a_gpu(tmp_path):
    model = compiled(nn.Sequential(mlp(5, 6), Growing()), device="auto")
    fit(model, *table(8), batch_size=4)
    model.save(tmp_path / "model.pt")
    loaded = ik.load_model(tmp_path / "model.pt", nn.Sequential(mlp(5, 6), Growing()))
    assert_same(loaded.module, model.module, 0)


def lose_a_name(monkeypatch):
    monkeypatch.setattr(torch_private, "fake_mode", lambda: torch._subclasses.moved)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lose_a_name, "does not know torch"),
        (lambda m: m.setattr(sys, "platform", "win32"), "Windows"),
    ],
)
def test_where_nothing_can_be_compiled_fit_is_eager_and_says_so(
    change, reason, monkeypatch, always_pays
):
    module, data = mlp(), loader(40)
    models = [compiled(copy.deepcopy(module), jit_compile=jit) for jit in ("auto", False, True)]
    with monkeypatch.context() as patch, notices() as said:
        change(patch)
        for model in models[:2]:
            fit(model, data)
        with pytest.raises(RuntimeError, match=reason):
            fit(models[2], loader(40))
    assert sum(reason in line for line in said) == 1
    assert_same(models[0].module, models[1].module, 0)
