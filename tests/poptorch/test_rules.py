"""Rules that whole applications rely on, each with the value that PopTorch and PopART give."""

import copy
import logging
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from ipukeras import popart, poptorch
from ipukeras.compiler_core import Launch
from ipukeras.poptorch.executor import parallel, session
from tests.support import meshes
from tests.support.onnx_graphs import inference_session, options, run


class Function(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *given):
        return self.function(self, *given)


def infer(function, *given, settings=None, **parts):
    return poptorch.inferenceModel(Function(function, **parts), settings)(*given)


def fitted(**parts):
    return Function(lambda m, x: F.mse_loss(m.body(x), x), body=nn.Linear(2, 2), **parts)


APPLICATION = """
import horovod.torch as hvd, popdist, popdist.poptorch, poptorch, torch
assert not popdist.isPopdistEnvSet()
assert (popdist.getInstanceIndex(), popdist.getNumInstances()) == (0, 1)
hvd.init()
options = popdist.poptorch.Options(ipus_per_replica=2).deviceIterations(2)
assert (options.Distributed.processId, options.Distributed.numProcesses, hvd.size()) == (0, 1, 1)
for change in ("useIpuId(1)", "replicationFactor(2)", "Distributed.disable()"):
    try:
        eval("options." + change)
    except RuntimeError:
        print("refused")
layer = torch.nn.ReLU()
layer.register_forward_pre_hook(lambda *_: torch.ops.poptorch.push_name_scope("a"))
layer.register_forward_hook(lambda *_: torch.ops.poptorch.pop_name_scope())
run = poptorch.inferenceModel(layer, options)
assert run._executable is None and torch.equal(run(torch.ones(2)), layer(torch.ones(2)))
assert run._executable
poptorch.logger.warning("done")
"""


def test_the_names_that_applications_import(tmp_path):
    (tmp_path / "app.py").write_text(APPLICATION)
    command = [sys.executable, "-m", "ipukeras.poptorch", tmp_path / "app.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.split() == ["refused"] * 3 and done.stderr.endswith("done\n"), done.stderr


def test_module_repr_shows_marks_in_copies_too():
    module = nn.Sequential(nn.ReLU(), poptorch.BeginBlock(nn.Tanh(), ipu_id=1))
    before = repr(module)
    for each in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert "(1): BeginBlock(user_id=None, ipu_id=1) Tanh()" in poptorch.module_repr(each)
    assert repr(module) == before


def test_a_wrapped_module_can_destroy_its_executor():
    module = fitted()
    executor = poptorch.trainingModel(module)
    executor(torch.ones(1, 2))
    module.destroy()
    assert not executor.isCompiled() and not hasattr(module, "destroy")
    poptorch.trainingModel(module)


class Optional(nn.Module):
    def forward(self, a, b=torch.zeros(1)):  # noqa: B008
        return a + b


def test_a_default_is_an_input_and_a_missing_one_is_poptorchs_error():
    executor, one = poptorch.inferenceModel(Optional()), torch.ones(1)
    with pytest.raises(poptorch.Error, match="Mandatory parameter a missing"):
        executor()
    assert [executor(one).item(), executor(one, b=one).item(), executor(one, one).item()] == [
        1,
        2,
        2,
    ]


def test_dynamic_update_wraps_round():
    def write(_, x, start):
        return poptorch.dynamic_update(x, torch.ones(1), 0, start, 1)

    assert infer(write, torch.zeros(4), torch.tensor([5])).tolist() == [0, 1, 0, 0]


def test_the_device_has_no_64_bit_types():
    wide = torch.tensor([0.1], dtype=torch.float64)
    found = infer(lambda _, a, b: ((a > 0).sum(), torch.arange(3), a == b, a), wide, wide.float())
    assert [each.dtype for each in found] == [torch.int32, torch.int32, torch.bool, torch.float32]
    assert found[2].item()
    with pytest.raises(poptorch.Error, match="32 bits"):
        infer(lambda _, a: a.long() + 2**40, wide)


def test_a_uint8_mask_assigns():
    def clear(_, t):
        t[torch.eye(2, dtype=torch.uint8)] = torch.tensor([0.0])
        return t

    assert infer(clear, torch.ones(2, 2)).tolist() == [[0, 1], [1, 0]]


def test_each_micro_batch_of_a_batch_sampler_is_collated_alone():
    def collate(rows):
        return {"x": (torch.tensor([*rows, 0][:2]),), "names": list(map(str, rows))}

    settings = poptorch.Options().deviceIterations(2)
    loader = poptorch.DataLoader(
        settings, [1, 2, 3], batch_sampler=[[0], [1, 2]], collate_fn=collate
    )
    (batch,) = loader
    assert (batch["x"][0].tolist(), batch["names"], len(loader)) == ([1, 0, 2, 3], list("123"), 1)


@pytest.mark.parametrize("through_executor", [True, False])
def test_eval_before_compilation(through_executor):
    module = Function(lambda m, x: F.dropout(x, 0.5, m.training))
    executor = poptorch.inferenceModel(module)
    (executor.model if through_executor else module).eval()
    assert executor(torch.ones(64)).eq(1).all() == through_executor


def test_inference_moves_no_statistics():
    executor = poptorch.inferenceModel(nn.BatchNorm1d(2))
    for _ in range(2):
        assert executor(torch.ones(3, 2)).abs().max() < 1e-3
    executor.copyWeightsToHost()
    assert executor.running_mean.tolist() == [0, 0]


def test_adamw_without_bias_correction_on_the_host():
    weight = nn.Parameter(torch.zeros(1))
    weight.grad = torch.ones(1)
    poptorch.optim.AdamW([weight], 0.1, bias_correction=False).step()
    assert weight.item() == pytest.approx(-0.316, abs=1e-3)


def test_strided_groups():
    settings, x, norm = poptorch.Options(), torch.randn(2, 6, 3), nn.GroupNorm(2, 6)
    settings._Popart.set("groupNormStridedChannelGrouping", True)
    nn.init.normal_(norm.weight)
    found = poptorch.inferenceModel(norm, settings)(x)
    for group in range(2):
        expected = F.group_norm(x[:, group::2], 1, norm.weight[group::2]).detach()
        torch.testing.assert_close(found[:, group::2].detach(), expected)


def test_an_offline_optimizer_has_no_state():
    module = fitted()
    optimizer = poptorch.optim.Adam(module.parameters())
    executor = poptorch.trainingModel(module, poptorch.Options().useOfflineIpuTarget(), optimizer)
    executor.compile(torch.ones(1, 2))
    assert [optimizer.state_dict()[key] for key in ("ipu_state", "ipu_param")] == [None, None]


def test_each_replica_with_a_weight_of_its_own_has_a_step_count():
    module = Function(lambda m, x: F.mse_loss(m.w * x, x), w=nn.Parameter(torch.zeros(2, 3)))
    optimizer = poptorch.optim.Adam(module.parameters())
    executor = poptorch.trainingModel(module, poptorch.Options().replicationFactor(2), optimizer)
    module.w.replicaGrouping(
        poptorch.CommGroupType.NoGrouping, 0, poptorch.VariableRetrievalMode.OnePerGroup
    )
    for count in (1, 2):
        executor(torch.ones(2, 3))
        optimizer.load_state_dict(state := optimizer.state_dict())
        assert {len(each) for each in state["ipu_state"].values()} == {2}
        assert state["ipu_state"]["Step___w"].tolist() == [count] * 2


def test_a_comparison_with_nan_is_a_floating_point_exception():
    settings = poptorch.Options()
    settings.Precision.enableFloatingPointExceptions(True)
    with pytest.raises(poptorch.Error, match="Floating point"):
        infer(lambda _, x: x > float("nan"), torch.ones(1), settings=settings)


def test_a_matrix_is_printed_by_rows(capsys):
    infer(lambda _, x: poptorch.ipu_print_tensor(x, "m"), torch.tensor([[0.1, 2], [3, 4]]))
    assert capsys.readouterr().err == "m: (\n (0.1, 2)\n (3, 4)\n)\n"


def test_a_plain_tensor_changes_on_the_host_once():
    module = Function(lambda m, x: x + m.n.add_(1), n=torch.zeros(1))
    executor = poptorch.inferenceModel(module)
    assert [executor(torch.zeros(1)).item() for _ in range(3)] == [1, 1, 1] == module.n.tolist() * 3


def test_a_term_of_the_final_loss_may_be_returned(caplog):
    def forward(m, x):
        term = 2 * F.mse_loss(m.body(x), x)
        return poptorch.identity_loss(term + m.body.bias.sum(), "none"), term.detach()

    with caplog.at_level(logging.WARNING):
        poptorch.trainingModel(Function(forward, body=nn.Linear(2, 2)))(torch.ones(1, 2))
    assert not caplog.records


@pytest.mark.parametrize(
    "make",
    [
        torch.optim.Adam,
        lambda weights: torch.optim.SGD(weights, 0.1, 0.9),
        lambda weights: torch.optim.RMSprop(weights, momentum=0.5, centered=True),
    ],
)
def test_hooks_run_and_the_hosts_state_goes_on(make):
    ours, x = fitted(), torch.randn(4, 2)
    pairs = [(module, make(module.parameters())) for module in (ours, copy.deepcopy(ours))]
    for (module, optimizer), steps in zip(pairs, (2, 4), strict=True):
        module.body.weight.register_hook(lambda gradient: gradient * torch.eye(2))
        for _ in range(steps):
            optimizer.zero_grad()
            module(x).backward()
            optimizer.step()
    executor = poptorch.trainingModel(ours, optimizer=pairs[0][1])
    executor(x), executor(x)
    meshes.assert_same(ours, pairs[1][0])


class Staged(meshes.Skips):
    def forward(self, x, y):
        output = super().forward(x)
        return output, F.cross_entropy(output, y)


def trained(replicas, is_staged, shards, is_synthetic=False):
    torch.manual_seed(0)
    module, settings = Staged(), poptorch.Options().replicationFactor(replicas).deviceIterations(2)
    settings.outputMode(poptorch.OutputMode.All).Training.gradientAccumulation(3)
    location = poptorch.TensorLocationSettings().useReplicatedTensorSharding(shards)
    settings.TensorLocations.setOptimizerLocation(location)
    settings.enableSyntheticData(is_synthetic)
    if is_staged:
        poptorch.BeginBlock(module.last, ipu_id=1)
    optimizer = poptorch.optim.LAMB(module.parameters(), 0.01, eps=0.1, loss_scaling=4)
    executor, outputs = poptorch.trainingModel(module, settings, optimizer), []
    for rate in (0.02, 0.005, None):
        outputs.append(executor(*meshes.rows(24 * replicas))[0].detach())
        optimizer.param_groups[0]["lr"] = rate or 0
        executor.setOptimizer(optimizer)
    return executor._executable.runner, (
        outputs,
        module.state_dict(),
        optimizer.state_dict()["ipu_state"],
    )


MESHES = pytest.mark.parametrize(
    "mesh",
    [(2, False, False), (2, False, True), (1, True, False), (2, False, False, True)],
    ids=str,
)


@MESHES
def test_processes_give_what_taking_turns_does(mesh, monkeypatch):
    monkeypatch.setenv("IPUKERAS_POPTORCH_DEVICE", "cpu")
    _, expected = trained(*mesh)

    def as_if_launched(*given):
        with monkeypatch.context() as patch:
            patch.setattr(Launch, "find", lambda: Launch(0, 2, 0))
            return parallel.parallel_plan(*given)

    monkeypatch.setattr(session, "parallel_plan", as_if_launched)
    meshes.KEPT[2] = meshes.launcher.started(2, torch.device("cpu"))
    runner, found = trained(*mesh)
    assert len(runner.process_ids) == 1 and bool(runner.plan.shard) == mesh[2]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    runner.close()


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@MESHES
def test_each_gpu_gets_a_process(mesh, monkeypatch):
    monkeypatch.delenv("IPUKERAS_POPTORCH_DEVICE")
    runner, found = trained(*mesh)
    monkeypatch.setenv("IPUKERAS_POPTORCH_DEVICE", "cpu")
    assert len(runner.process_ids) == 1
    torch.testing.assert_close(found, trained(*mesh)[1], atol=1e-3, rtol=1e-3)


def scaling():
    builder = popart.Builder()
    x, w = (
        builder.addInputTensor("FLOAT", [1]),
        builder.addInitializedInputTensor(np.float32([1]), "w"),
    )
    return builder, x, w, builder.aiOnnx.mul([x, w])


def test_every_n_counts_micro_batches():
    builder, x, _, y = scaling()
    anchors = {x: popart.AnchorReturnType("EveryN", 2)}
    device, flow = popart.DeviceManager().createCpuDevice(), popart.DataFlow(2, anchors)
    given = builder.getModelProto(), flow, y, popart.ConstSGD(0), device
    trainer = popart.TrainingSession(*given, userOptions=options(accumulation=2))
    assert run(trainer, {x: np.float32([10, 20, 30, 40])})[x].ravel().tolist() == [20, 40]


def test_poparts_everyday_calls():
    builder, x, w, _ = scaling()
    assert popart.DeviceManager().createCpuDevice().attach()
    popart.getLogger().setLevel("INFO")
    assert logging.getLogger("popart").level == logging.INFO
    assert builder.isInitializer(w) and not builder.isInitializer(x)
    assert popart.reservedDefaultScaledLearningRate0Prefix() == "scaledLearningRate0___default___"
    pairs = popart.VariableSettings(popart.CommGroup(popart.CommGroupType.Consecutive, 2))
    assert (pairs.getGroupCount(4), popart.VariableSettings().getGroupCount(4)) == (2, 1)
    with pytest.raises(popart.popart_exception, match="must specify anchor tensors"):
        inference_session(builder.getModelProto())
