import copy
import pickle

import pytest
import torch
from torch import nn

from ipukeras import poptorch
from ipukeras.compiler_core.utils.torch_private import has_values
from ipukeras.poptorch import AutoStage, Block, Phase, Stage
from tests.poptorch.support import (
    Calls,
    Regression,
    assert_same_state,
    batching,
    infer,
    plain_step,
    rows,
    with_twin,
)


class Counted(nn.Linear):
    calls = 0

    def forward(self, x):
        if has_values(x):  # counting in a trace would keep the step eager
            type(self).calls += 1
        return super().forward(x)


def network():
    def block():
        return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.BatchNorm1d(3), nn.Linear(3, 3))

    return Regression(nn.Sequential(block(), block(), block(), nn.Linear(3, 2)))


def marked(model, ipus=(0, 1, 2)):
    for name, block, ipu in zip("abc", model.body, ipus, strict=False):
        poptorch.BeginBlock(block, name, ipu)
    return model


def serial():
    strategy = poptorch.SerialPhasedExecution([Phase("a", "b"), Phase(Stage("c"))])
    strategy.phase(0).ipus(0)
    return strategy.useSeparateBackwardPhase().setTensorsLiveness(poptorch.Liveness.OffChipAfterFwd)


def parallel():
    phases = [Stage("a").ipu(0), Stage("b").ipu(2)], [Stage("c").ipu(1)]
    return poptorch.ParallelPhasedExecution(*phases).sendTensorsOffChipAfterFwd()


@pytest.mark.parametrize(
    "strategy",
    [
        poptorch.PipelinedExecution,
        lambda: poptorch.PipelinedExecution(AutoStage.AutoIncrement),
        lambda: poptorch.PipelinedExecution(["a", "b"], Stage("c").ipu(1)),
        poptorch.ShardedExecution,
        serial,
        parallel,
    ],
)
def test_strategies_never_change_what_is_learned(strategy):
    model, twin = with_twin(network())
    options = batching(iterations=2, accumulation=5).setExecutionStrategy(strategy())
    x, y = rows(30)
    poptorch.trainingModel(marked(model), options)(x, y)
    for xs, ys in zip(x.split(15), y.split(15), strict=True):
        losses = [twin(*piece)[1] for piece in zip(xs.split(3), ys.split(3), strict=True)]
        plain_step(twin, sum(losses) / 5)
    assert_same_state(model, twin)


@pytest.mark.parametrize(
    ("ipus", "strategy", "stages"),
    [
        ((0, 1, 2), (), 3),
        ((0, 1, 0), (), 3),
        ((1, 1, 1), (), 2),
        ((None,) * 3, (AutoStage.AutoIncrement,), 4),
        ((None,) * 3, ("a", ["b", "c"]), 2),
        ((0, 5, 6), (Stage("a", "b").ipu(0), "c"), 2),
    ],
)
def test_a_pipeline_needs_enough_micro_batches(ipus, strategy, stages):
    def compile_with(wrap, **counts):
        options = batching(**counts).setExecutionStrategy(poptorch.PipelinedExecution(*strategy))
        wrap(marked(network(), ipus), options).compile(*rows(2 * max(counts.values())))

    for wrap, option, least in (
        (poptorch.trainingModel, "accumulation", 2 * stages - 1),
        (poptorch.inferenceModel, "iterations", stages),
    ):
        compile_with(wrap, **{option: least})
        with pytest.raises(poptorch.Error, match=rf"number of pipeline stages \({least}\)"):
            compile_with(wrap, **{option: least - 1})


def in_blocks(x):
    Block.useAutoId()
    with Block(ipu_id=0):
        x = x + 1
    return poptorch.BlockFunction(ipu_id=1)(torch.neg)(x)


def started(x):
    Block.start("0", ipu_id=0)
    return poptorch.BeginBlock(torch.neg, "1", ipu_id=1)(x + 1) * 1


@pytest.mark.parametrize("forward", [in_blocks, started])
def test_blocks_inside_forward_count_and_are_inert_on_the_host(forward):
    x = torch.ones(2)
    options = batching(iterations=2).setExecutionStrategy(poptorch.PipelinedExecution("0", "1"))
    assert infer(forward, x, options=options).tolist() == forward(x).tolist() == [-2, -2]
    with pytest.raises(poptorch.Error, match=r"pipeline stages \(2\)"):
        infer(forward, x)
    sharded = poptorch.Options().setExecutionStrategy(poptorch.ShardedExecution())
    assert infer(forward, x, options=sharded).tolist() == [-2, -2]


def test_mistakes_in_placement_are_named():
    x = torch.ones(2)
    with pytest.raises(poptorch.Error, match="No active Block"):
        infer(lambda x: in_blocks(x) + 1, x, options=batching(2))
    with pytest.raises(poptorch.Error, match="EveryN is not supported when pipelining"):
        infer(in_blocks, x, options=batching(2).outputMode(poptorch.OutputMode.EveryN, 2))
    with pytest.raises(AssertionError, match="Unknown block '1'"):
        only_first = poptorch.PipelinedExecution("0")
        infer(in_blocks, x, options=batching(2).setExecutionStrategy(only_first))
    with pytest.raises(AssertionError, match="no IPU was specified"):
        poptorch.inferenceModel(poptorch.BeginBlock(nn.ReLU()))(x)
    with pytest.raises(AssertionError, match="in several stages"):
        poptorch.ShardedExecution("a", ["a", "b"])
    with pytest.raises(AssertionError, match="has 1 stages but was given 2"):
        Phase("a", "b").ipus(0, 1)
    with pytest.raises(AssertionError, match="all even or all odd"):
        odd = poptorch.ParallelPhasedExecution(Phase(Stage("0"), Stage("1")).ipus(0, 1))
        infer(in_blocks, x, options=poptorch.Options().setExecutionStrategy(odd))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_marks_keep_names_survive_copies_and_can_be_removed(duplicate):
    model, plain = with_twin(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))
    assert poptorch.BeginBlock(model[1], "last", ipu_id=1) is model[1]
    model = duplicate(model)
    assert_same_state(model, plain)
    assert "bias=True, BeginBlock(user_id=last, ipu_id=1)" in repr(poptorch.inferenceModel(model))
    with pytest.raises(poptorch.Error, match="already been assigned"):
        poptorch.BeginBlock(model[1], ipu_id=2)
    with pytest.raises(poptorch.Error, match="pipeline stages"):
        poptorch.inferenceModel(model)(torch.ones(2))
    poptorch.removeBlocks(model)
    assert vars(model[1]).keys() == vars(plain[1]).keys()
    torch.testing.assert_close(poptorch.inferenceModel(model)(torch.ones(2)), plain(torch.ones(2)))


def checkpointed(self, x):
    return self.second(poptorch.recomputationCheckpoint(self.first(x)))


@pytest.mark.parametrize(
    ("how", "setting", "runs"),
    [
        ("plain", None, 1),
        ("plain", 1, 2),
        ("pipeline", None, 2),
        ("pipeline", 0, 1),
        ("checkpoint", None, 2),
    ],
)
@pytest.mark.parametrize("is_captured", [False, True])
def test_recomputation_repeats_blocks_and_changes_no_result(
    request, how, setting, runs, is_captured
):
    captures = request.getfixturevalue("captured_runs") if is_captured else [0] * 3

    def train(setting):
        torch.manual_seed(3)
        first, second = (
            nn.Sequential(Counted(3, n), nn.BatchNorm1d(n), nn.ReLU(True), nn.Dropout(), nn.Tanh())
            for n in (3, 2)
        )
        body = nn.Sequential(first, second)
        if how == "checkpoint":
            body = Calls(checkpointed, first=first, second=second)
        if how == "pipeline":
            poptorch.BeginBlock(second, ipu_id=1)
        options, batch = batching(accumulation=3), rows(12)
        if setting is not None:
            options._Popart.set("autoRecomputation", setting)
        executor = poptorch.trainingModel(Regression(body), options)
        executor.compile(*batch)
        Counted.calls = 0
        executor(*batch)
        return body, Counted.calls

    body, calls = train(setting)
    assert len(captures) == 3 and (is_captured or calls == 2 * 3 * runs)
    assert_same_state(body, train(0)[0])


def test_norm_only_recomputes_normalisation_layers_whatever_their_names():
    calls = []

    class Whitening(nn.LayerNorm):
        pass

    class NormalHead(nn.Linear):
        pass

    body, options = nn.Sequential(nn.Linear(3, 3), Whitening(3), NormalHead(3, 2)), batching()
    for layer in body[1:]:
        layer.forward = lambda x, layer=layer: calls.append(layer) or type(layer).forward(layer, x)
    options._Popart.set("autoRecomputation", 2)
    executor, batch = poptorch.trainingModel(Regression(body), options), rows(4)
    executor.compile(*batch)
    calls.clear()
    executor(*batch)
    assert [calls.count(layer) for layer in body[1:]] == [2, 1]


def test_a_stage_that_overwrites_its_input_trains_without_recomputation():
    def forward(self, x):
        x *= 2
        return self.layer(x).tanh()

    body = nn.Sequential(nn.Linear(3, 3), Calls(forward, layer=nn.Linear(3, 2)))
    model, twin = with_twin(Regression(body))
    poptorch.BeginBlock(model.body[1], ipu_id=1)
    x, y = rows(3)
    poptorch.trainingModel(model, batching(accumulation=3))(x, y)
    plain_step(twin, twin(x, y)[1])
    assert_same_state(model, twin)
