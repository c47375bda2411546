import collections
import itertools
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from ipukeras import poptorch
from ipukeras.poptorch.ops import custom
from tests.poptorch.support import Calls, assert_same_state, batching, infer, plain_step, with_twin

OVERLAP = poptorch.OverlapMode.OverlapAccumulationLoop
REDUCING = poptorch.MatMulSerializationMode.ReducingDim


def scoped(x):
    with poptorch.NameScope("scope"), poptorch.Attribute(outline={"layer": "first"}):
        return x


def written(x, start):
    return torch.cat([x[:, :start], 3 * x[:, :2], x[:, start + 2 :]], 1)


# An operation on a (3, 5) activation, and the same in plain PyTorch.
OPERATIONS = {
    "nop": (poptorch.nop, None),
    "memory": (lambda x: poptorch.set_available_memory(x, 0.3), None),
    "input": (lambda x: poptorch.set_overlap_for_input([x], OVERLAP)[0], None),
    "output": (lambda x: poptorch.set_overlap_for_output(x, OVERLAP), None),
    "scopes": (scoped, None),
    "checkpoint": (lambda x: poptorch.recomputationCheckpoint(x, [x])[1][0], None),
    "matmul": (lambda x: poptorch.serializedMatMul(x, x.T, REDUCING, 5), lambda x: x @ x.T),
    "loop": (
        lambda x: poptorch.for_loop(3, lambda a, b: (a.add_(b), b.sin()), [x, x])[0] + x,
        lambda x: 3 * x + x.sin() + x.sin().sin(),
    ),
    "then": (lambda x: poptorch.cond(x.sum() < 99, torch.sin, [x], torch.cos, [x])[0], torch.sin),
    "else": (
        lambda x: poptorch.cond(x.sum() > 99, torch.sin, [x], torch.mul, [x, 2])[0],
        lambda x: 2 * x,
    ),
    "slice": (
        lambda x: poptorch.dynamic_slice(x, 1, torch.tensor([1]), 4, 2),
        lambda x: x[:, 1::2],
    ),
    "update": (
        lambda x: poptorch.dynamic_update(x, 3 * x[:, :2], 1, torch.tensor(2), 2),
        lambda x: written(x, 2),
    ),
    "host": (lambda x: poptorch.CPU(torch.tanh, "tanh")(x), torch.tanh),
}


@pytest.mark.parametrize("is_captured", [False, True])
@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_give_plain_pytorch_s_values_and_gradients(request, name, is_captured):
    runs = request.getfixturevalue("captured_runs") if is_captured else None
    operation, plain = OPERATIONS[name][0], OPERATIONS[name][1] or torch.clone

    def forward(self, x):
        output = operation(self.layer(x))
        return output, poptorch.identity_loss(output**2, "mean")

    model, twin = with_twin(Calls(forward, layer=nn.Linear(2, 5)))
    x = torch.randn(3, 2)
    expected = plain(twin.layer(x))
    torch.testing.assert_close(model(x)[0], expected)
    torch.testing.assert_close(poptorch.trainingModel(model)(x)[0], expected.detach())
    plain_step(twin, (expected**2).mean())
    assert_same_state(model, twin)
    assert runs is None or len(runs) == (name not in ("then", "else", "host"))


def test_each_micro_batch_takes_its_own_branch_and_offset():
    def forward(flag, start):
        values = poptorch.dynamic_slice(torch.arange(4), 0, start, 2, 1)
        return poptorch.cond(flag, torch.neg, [values], torch.clone, [values])

    found = infer(forward, torch.tensor([True, False]), torch.tensor([1, 3]), options=batching(2))
    assert [values.tolist() for values in found] == [[-1, -2, 3, 0]]


@pytest.mark.parametrize(
    ("operation", "error", "message"),
    [
        (lambda x: poptorch.for_loop(2, torch.neg, x), ValueError, "Object is not list"),
        (lambda x: poptorch.for_loop(2, torch.neg, [1]), ValueError, "at index 0 is not"),
        (lambda x: poptorch.for_loop(2, lambda a: (a, a), [x]), poptorch.Error, "returned 2"),
        (lambda x: poptorch.identity_loss(x, "max"), AssertionError, "Unsupported reduction"),
        (lambda x: poptorch.nop([x]), poptorch.Error, "only pass tensors"),
        (lambda x: poptorch.set_available_memory(x, 2), AssertionError, "from 0 to 1"),
        (lambda x: poptorch.dynamic_update(x, x[:1], 0, x[0], 2), poptorch.Error, "size=2"),
        (lambda x: poptorch.MultiConv().partialsTypes("half"), ValueError, "Invalid partials"),
        (lambda x: poptorch.MultiConv().planType("serial"), AssertionError, "Invalid plan type"),
        (lambda x: poptorch.fps(x, [0, 1]), poptorch.Error, "rise from 0 to the 2 points"),
        (lambda x: poptorch.nearest(x, x, [1, 0], [0, 1]), ValueError, "'batch_x' is not sorted"),
    ],
)
def test_mistakes_are_named(operation, error, message):
    with pytest.raises(error, match=message):
        infer(operation, torch.ones(2))


def test_the_host_s_function_is_not_on_the_device():
    on_host = poptorch.CPU(lambda x: torch.from_numpy(x.numpy()) + poptorch.isRunningOnIpu(), "f")
    assert infer(lambda x: on_host(x) + poptorch.isRunningOnIpu(), torch.zeros(1)) == 1


def test_printing_shows_each_value_and_gradient_once(capsys):
    def forward(self, x):
        return poptorch.identity_loss(3 * poptorch.ipu_print_tensor(self.w * x, "y"), "sum")

    model, x = Calls(forward, w=nn.Parameter(torch.ones(2))), torch.tensor([1.5, 2])
    model(x)
    poptorch.trainingModel(model)(x)
    assert capsys.readouterr().err == "y: (1.5, 2)\ny_gradient: (3, 3)\n"


def test_convolutions_may_be_grouped_but_groups_not_nested_or_empty():
    def grouped(self, x):
        hints = poptorch.MultiConv().availableMemoryProportions([0.5, 0.2]).cycleBackOff(0.1)
        hints.partialsTypes(torch.half).enableConvDithering(True).perConvReservedTiles(50)
        with hints.planType(poptorch.MultiConvPlanType.Serial):
            return self.high(x), self.low(F.avg_pool2d(x, 2))

    def within(function):
        def forward(*args):
            with poptorch.MultiConv():
                return function(*args)

        return forward

    layers = {"high": nn.Conv2d(1, 2, 3), "low": nn.Conv2d(1, 3, 1)}
    model, x = Calls(grouped, **layers), torch.randn(2, 1, 4, 4)
    torch.testing.assert_close(poptorch.inferenceModel(model)(x), model(x))
    with pytest.raises(poptorch.Error, match="Nested"):
        poptorch.inferenceModel(Calls(within(grouped), **layers))(x)
    with pytest.raises(RuntimeError, match="Unexpected end_multi_conv"):
        infer(within(torch.neg), x)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x, bias, factor):
        context.save_for_backward(x)
        context.factor = factor
        return factor * x**3 + bias, bias + 0

    @staticmethod
    def backward(context, gradient, _):
        return gradient * context.factor * 3 * context.saved_tensors[0] ** 2, None, None


def cube(x, bias, factor):
    return factor * x**3 + bias, bias


@pytest.mark.parametrize("implementation", [cube, Cube])
def test_a_custom_op_runs_its_registered_implementation(monkeypatch, implementation):
    def forward(self, pair):
        x = self.layer(pair[0])
        return poptorch.custom_op([x, pair[1]], "Cube", "org.test", 1, [x, x], {"factor": 2.0})

    def loss(outputs, labels):
        return F.cross_entropy(outputs[0], labels) + outputs[0].sum() / 10

    monkeypatch.setattr(custom, "_implementations", {})
    model, twin = with_twin(Calls(forward, layer=nn.Linear(2, 3)))
    pair, labels = (torch.randn(2, 2), torch.randn(3)), torch.tensor([0, 2])
    executor = poptorch.trainingModelWithLoss(model, loss)
    poptorch.registerCustomOp("Cube", "org.test", torch.add, domain_version=2)
    with pytest.raises(poptorch.Error, match=r"registerCustomOp\('Cube', 'org.test', function\)"):
        executor(pair, labels)
    poptorch.registerCustomOp("Cube", "org.test", implementation)
    executor(pair, labels)
    plain_step(twin, loss(cube(twin.layer(pair[0]), pair[1], 2.0), labels))
    assert_same_state(model, twin)
    with pytest.raises(poptorch.Error, match="returned 2 tensors, but example_outputs has 1"):
        poptorch.custom_op(pair[:1] * 2, "Cube", "org.test", 1, [labels], {"factor": 1.0})
    with pytest.raises(ValueError, match="Attribute factor must be"):
        poptorch.custom_op(pair, "Cube", "org.test", 1, pair, {"factor": [1, "a"]})


@pytest.mark.parametrize("blank", [0, 2])
def test_beam_search_finds_the_likeliest_labellings(blank):
    probs, lengths = torch.randn(4, 2, 3).log_softmax(2), torch.tensor([4, 3])
    scores, sizes, paths = infer(
        lambda *given: poptorch.ctc_beam_search_decoder(*given, blank, top_paths=5), probs, lengths
    )
    assert paths.shape == (2, 5, 4)
    for row, length in enumerate(lengths.tolist()):
        totals = collections.Counter()
        for steps in itertools.product(range(3), repeat=length):
            labels = tuple(label for label, _ in itertools.groupby(steps) if label != blank)
            totals[labels] += math.exp(probs[range(length), row, steps].sum())
        for rank, (labels, total) in enumerate(totals.most_common(5)):
            assert tuple(paths[row, rank, : sizes[row, rank]].tolist()) == labels
            assert scores[row, rank].item() == pytest.approx(math.log(total), abs=1e-5)
    narrow = poptorch.ctc_beam_search_decoder(probs, lengths, blank, beam_width=1)[0]
    assert (narrow[:, 0] < scores[:, 0]).any() and (narrow[:, 0] <= scores[:, 0] + 1e-6).all()


def test_farthest_and_nearest_points_stay_within_their_examples():
    points = torch.tensor([0.0, 1, 9, 4, 20, 21, 30])[:, None]
    assert infer(lambda x: poptorch.fps(x, [0, 4, 7], 0.6), points).tolist() == [0, 2, 3, 4, 6]
    starts = {poptorch.fps(points, [0, 7], 0.1, random_start=True).item() for _ in range(20)}
    assert len(starts) > 3
    centres = torch.tensor([[2.0], [19.0], [8.0]])
    assert infer(poptorch.nearest, points, centres).tolist() == [0, 0, 2, 0, 1, 1, 1]
    found = infer(poptorch.nearest, points, centres, [0] * 4 + [1] * 3, [0, 0, 1])
    assert found.tolist() == [0, 0, 0, 0, 2, 2, 2]
