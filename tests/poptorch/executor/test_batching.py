import itertools
import random

import pytest
import torch
from torch import nn

from ipukeras import poptorch
from ipukeras.poptorch import CommGroupType, OutputMode, VariableRetrievalMode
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


def selected(pieces, mode, period, replicas):
    steps = torch.stack(pieces).detach().unflatten(0, (-1, replicas))
    kept = {
        OutputMode.All: steps,
        OutputMode.EveryN: steps[period - 1 :: period],
        OutputMode.Sum: steps.sum(0, keepdim=True),
    }.get(mode, steps[-1:]).flatten(0, 1)
    return kept[0] if len(kept) == 1 else kept.flatten(0, min(1, kept.dim() - 1))


@pytest.mark.parametrize("seed", range(20))
def test_any_layout_equals_a_plain_loop(seed):
    draw = random.Random(seed)
    iterations, accumulation, replicas, size = (draw.randint(1, 3) for _ in range(4))
    mode, is_mean = OutputMode(seed % 5), draw.random() < 0.7
    options = batching(iterations, accumulation, replicas).anchorMode(mode, iterations)
    options.Training.accumulationReductionType(poptorch.ReductionType(is_mean))
    strategy = poptorch.MeanReductionStrategy(seed % 3)
    options.Training.setMeanAccumulationAndReplicationReductionStrategy(strategy)
    model, twin = with_twin(Regression())
    x, y = rows(iterations * accumulation * replicas * size)
    found = poptorch.trainingModel(model, options)(x, y)

    pieces, results = zip(x.split(size), y.split(size), strict=True), []
    for _ in range(iterations):
        step = [twin(*piece) for piece in itertools.islice(pieces, accumulation * replicas)]
        plain_step(twin, sum(loss for _, loss in step) / (len(step) if is_mean else 1))
        results += step
    assert_same_state(model, twin)
    expected = [
        selected(column, mode, iterations, replicas) for column in zip(*results, strict=True)
    ]
    torch.testing.assert_close(found, tuple(expected))


@pytest.mark.parametrize("x", [torch.ones(5), torch.tensor(1.0)])
def test_rows_must_divide_among_the_micro_batches(x):
    with pytest.raises(AssertionError, match="Invalid batch dimension"):
        infer(torch.neg, x, options=batching(iterations=2))


def test_impossible_batching_is_refused():
    with pytest.raises(poptorch.Error, match="gradientAccumulation to 1"):
        poptorch.inferenceModel(nn.ReLU(), batching(accumulation=2))
    with pytest.raises(poptorch.Error, match="must divide deviceIterations"):
        infer(torch.neg, torch.ones(4), options=batching(4).outputMode(OutputMode.EveryN, 3))


def test_constant_outputs_are_not_repeated():
    def forward(x):
        filled = torch.zeros(1)
        filled[:] = x
        return x, torch.arange(2) + 1, "text", filled, torch.rand(1)

    found = infer(forward, torch.ones(3), options=batching(3))
    assert [len(output) for output in found] == [3, 2, 4, 3, 3]


@pytest.mark.parametrize(
    ("make", "pieces"),
    [
        (lambda: torch.hann_window(2), 1),
        (lambda: torch.nn.functional.normalize(torch.ones(2), dim=0), 1),
        # These draw the same values every time, but they do draw.
        (lambda: torch.poisson(torch.full((2,), 1e-20)), 3),
        (lambda: torch.randint(1, (2,), generator=torch.Generator()), 3),
    ],
)
def test_an_output_is_constant_if_it_reads_no_input_and_draws_no_number(make, pieces):
    assert len(infer(lambda _: make(), torch.ones(3), options=batching(3))) == 2 * pieces


@pytest.mark.parametrize(
    ("kind", "expected"),
    [(CommGroupType.Consecutive, [1, 1, 2, 2]), (CommGroupType.Orthogonal, [1, 2, 1, 2])],
)
def test_a_group_of_replicas_shares_inputs(kind, expected):
    options = batching(replicas=4).inputReplicaGrouping(2, kind)
    assert infer(lambda x: x.add_(1), torch.arange(2), options=options).tolist() == expected


@pytest.mark.parametrize(("broadcasts", "expected"), [(True, [2, 11]), (False, [2, 20])])
def test_replicas_buffers_are_broadcast_or_kept_apart(broadcasts, expected):
    model = Calls(lambda self, x: self.total.add_(x))
    model.register_buffer("total", torch.zeros(1))
    options = batching(replicas=2).broadcastBuffers(broadcasts).updatableNamedBuffers(["total"])
    executor, x = poptorch.inferenceModel(model, options), torch.tensor([1.0, 10.0])
    assert executor(x).tolist() == [1, 10]
    assert executor(x).tolist() == expected
    model.total.fill_(100)
    executor.copyNamedBuffersToDevice()
    assert executor(x).tolist() == [101, 110]


@pytest.mark.parametrize("retrieval", VariableRetrievalMode)
def test_replica_groups_shard_a_weight(retrieval):
    def forward(self, x):
        return poptorch.identity_loss((x @ self.w) ** 2, "mean")

    whole, x = torch.randn(3, 4, requires_grad=True), torch.randn(6, 3)
    copies = 2 if retrieval == VariableRetrievalMode.AllReplicas else 1
    model = Calls(forward, w=nn.Parameter(torch.stack(whole.detach().chunk(2, 1) * copies)))
    options = batching(replicas=4).inputReplicaGrouping(2, CommGroupType.Consecutive)
    executor = poptorch.trainingModel(model, options)
    with pytest.raises(ValueError, match="must divide"):
        executor.w.replicaGrouping(CommGroupType.Orthogonal, 3, retrieval)
    executor.w.replicaGrouping(CommGroupType.Orthogonal, 2, retrieval)
    loss = ((x @ whole) ** 2).mean()
    torch.testing.assert_close(executor(x).mean(), loss.detach())
    expected = (whole - 0.01 * torch.autograd.grad(loss, whole)[0]).detach()
    torch.testing.assert_close(model.w.detach(), torch.stack(expected.chunk(2, 1) * copies))
    assert not vars(model.w)


def test_processes_average_their_gradients(monkeypatch):
    def options():
        made = batching(replicas=2)
        made.Distributed.configureProcessId(0, 2)
        return made

    model, twin = with_twin(Regression())
    x, y = rows(4)
    with pytest.raises(poptorch.Error, match="init_process_group"):
        poptorch.trainingModel(Regression(), options())(x[:2], y[:2])
    theirs = torch.autograd.grad(2 * twin(x[2:], y[2:])[1], list(twin.parameters()))
    flat = torch.cat([gradient.flatten() for gradient in theirs])
    for name, answer in {"is_initialized": True, "get_world_size": 2, "get_rank": 0}.items():
        monkeypatch.setattr(torch.distributed, name, lambda answer=answer: answer)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda ours: ours.add_(flat))
    poptorch.trainingModel(model, options())(x[:2], y[:2])
    plain_step(twin, twin(x, y)[1])
    assert_same_state(model, twin)
