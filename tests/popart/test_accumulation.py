"""Splitting an update over micro-batches, replicas or stages does not change what is learned."""

import numpy as np
import onnx
import pytest

from ipukeras import popart
from tests.support.onnx_graphs import (
    classifier,
    examples,
    floats,
    inference_session,
    initializers,
    run,
    saved,
    training_session,
)

pytestmark = pytest.mark.filterwarnings("ignore:These options tune IPU hardware")

ROWS, WIDTH = 12, 16
SUM, MEAN = popart.ReductionType.Sum, popart.ReductionType.Mean
SGD = popart.SGD({"defaultLearningRate": (0.12, False), "defaultWeightDecay": (0.08, False)})
MOMENTUM = popart.SGD({"defaultLearningRate": (0.1, False), "defaultMomentum": (0.9, True)})
ADAM = popart.Adam({"defaultLearningRate": (0.12, False), "defaultWeightDecay": (0.08, False)})
LOOP_OPTIONS = [
    "enableExplicitMainLoops",
    "aliasZeroCopy",
    "explicitRecomputation",
    "useHostCopyOps",
]


@pytest.fixture(params=[False, True], ids=["implicit_loops", "explicit_loops"])
def loops(request):
    return dict.fromkeys(LOOP_OPTIONS, request.param) | {"enableOutlining": False}


def near_one(*shape, seed):
    return np.random.default_rng(seed).uniform(0.9, 1, shape).astype(np.float32)


def chain(rows, ipus=1):
    """Six products with nothing between them, whose result is taken for probabilities."""
    builder = popart.Builder()
    x = builder.addInputTensor(popart.TensorInfo("FLOAT", [rows, WIDTH]))
    for layer in range(6):
        weight = builder.addInitializedInputTensor(near_one(WIDTH, WIDTH, seed=layer), "weight")
        x = builder.aiOnnx.matmul([x, weight])
        builder.virtualGraph(x, layer * ipus // 6)
    loss = builder.aiGraphcore.nllloss([x, builder.addInputTensor("INT32", [rows])], reduction=SUM)
    builder.virtualGraph(loss, ipus - 1)
    return builder.getModelProto(), loss, [WIDTH]


def convolution(rows, ipus=1):
    """A summed softmax, whose true gradient is zero, with an input that nothing reads."""
    builder = popart.Builder()
    on = builder.aiOnnx
    x = builder.addInputTensor(popart.TensorInfo("FLOAT", [rows, 2, 4, 4]))
    kernel = builder.addInitializedInputTensor(np.ones((2, 2, 3, 3), np.float32))
    x = on.exp([on.sin([x], "sine")], "power")
    x = on.conv([x, kernel], dilations=[1, 1], pads=[1] * 4, strides=[1, 1], debugContext="conv")
    x = on.softmax([builder.reshape_const(on, [x], [rows, 32])], axis=1, debugContext="softmax")
    loss = builder.aiGraphcore.identityloss([x], reduction=SUM)
    builder.addOutputTensor(loss)
    builder.addInputTensor(popart.TensorInfo("INT32", [rows]))
    return builder.getModelProto(), loss, [2, 4, 4]


def start(graph, optimizer, accumulation, iterations=1, ipus=1, source=None, **settings):
    model, loss, row = graph(ROWS // accumulation, ipus)
    mode = popart.VirtualGraphMode.Manual if ipus > 1 else popart.VirtualGraphMode.Off
    settings |= {"accumulation": accumulation, "virtualGraphMode": mode}
    session = training_session(source or model, loss, optimizer, [loss], iterations, **settings)
    micro_batches = iterations * accumulation
    labels = np.random.default_rng(1).integers(WIDTH, size=iterations * ROWS).astype(np.int32)
    inputs = {
        "input": near_one(micro_batches, ROWS // accumulation, *row, seed=9),
        "input/1": labels.reshape(micro_batches, -1),
    }
    return session, inputs


def assert_learned_alike(initial, first, second):
    for name, before in initial.items():
        moved = np.abs(first[name] - before).sum()
        assert moved > 1e-3
        assert np.abs(first[name] - second[name]).sum() / moved < 1e-5, name


@pytest.mark.parametrize(
    "graph, optimizer, iterations, steps, ipus",
    [
        *((graph, rule, 1, 1, 1) for graph in (chain, convolution) for rule in (SGD, ADAM)),
        *((chain, rule, 5, 3, ipus) for rule in (SGD, ADAM) for ipus in (1, 2)),
        # Adam would magnify this graph's rounding noise over so many updates.
        (convolution, SGD, 5, 3, 1),
    ],
)
def test_accumulated_and_plain_runs_agree(
    tmp_path, loops, graph, optimizer, iterations, steps, ipus
):
    results = []
    for accumulation, devices in [(4, ipus), (1, 1)]:
        session, inputs = start(graph, optimizer, accumulation, iterations, devices, **loops)
        run(session, inputs, steps)
        results.append(saved(session, tmp_path / "no_suffix"))
    assert_learned_alike(initializers(graph(ROWS)[0]), *results)


@pytest.mark.parametrize("reduction", [SUM, MEAN], ids=["sum", "mean"])
@pytest.mark.parametrize("optimizer", [MOMENTUM, ADAM], ids=["momentum", "adam"])
@pytest.mark.parametrize(
    "settings",
    [
        {"accumulation": 3},
        {"replicas": 2},
        {"accumulation": 3, "replicas": 2},
        {"accumulation": 6, "enablePipelining": True},
        {"accumulation": 2, "autoRecomputation": popart.RecomputationType.Standard},
    ],
    ids=lambda settings: "+".join(settings),
)
def test_execution_options_do_not_change_the_result(tmp_path, settings, optimizer, reduction):
    results = []
    for chosen in (settings, {}):
        parts = chosen.get("accumulation", 1) * chosen.get("replicas", 1)
        builder, loss = classifier(ROWS // parts, reduction=reduction, stages=3)
        chosen = chosen | {"accumulationAndReplicationReductionType": reduction}
        session = training_session(builder.getModelProto(), loss, optimizer, iterations=2, **chosen)
        run(session, examples(2 * ROWS))
        results.append(saved(session, tmp_path / "model.onnx"))
    assert_learned_alike(initializers(builder.getModelProto()), *results)


def test_inference_refuses_accumulation(loops):
    with pytest.raises(popart.popart_exception) as caught:
        inference_session(chain(3)[0], accumulation=4, **loops)
    assert caught.value.args[0].startswith("Gradient Accumulation only available when training")


def test_a_factor_needs_its_switch(loops):
    with pytest.raises(popart.popart_exception) as caught:
        start(chain, SGD, 4, enableGradientAccumulation=False, **loops)
    message = "enableGradientAccumulation is false, but accumulationFactor > 1."
    assert caught.value.args[0].startswith(message)


WEIGHTS = ["weight", *(f"weight/{number}" for number in range(1, 6))]


@pytest.mark.parametrize(
    "optimizer, prefixes",
    [(SGD, []), (MOMENTUM, ["Accl___"]), (ADAM, ["Accl1___", "Accl2___", "Step___"])],
    ids=["sgd", "momentum", "adam"],
)
def test_saved_model_holds_the_weights_then_the_state(tmp_path, loops, optimizer, prefixes):
    path = tmp_path / "model.onnx"
    state = [prefix + name for name in WEIGHTS for prefix in prefixes]
    built = onnx.load_from_string(chain(3)[0]).graph
    assert [(t.name, len(t.float_data)) for t in built.initializer] == [(n, 256) for n in WEIGHTS]
    settings = loops | {"disableGradAccumulationTensorStreams": False}
    session, inputs = start(chain, optimizer, 4, iterations=5, **settings)
    assert session.getInfo("input").shape() == [3, WIDTH]
    before = saved(session, path)
    assert list(before) == WEIGHTS + state
    assert not any(before[name].any() for name in state)

    run(session, inputs, steps=3)
    after = saved(session, path)
    assert list(after) == WEIGHTS + state
    assert not any(np.allclose(after[name], before[name]) for name in after)
    written = onnx.load(path).graph
    assert (written.node, written.input) == (built.node, built.input)
    for tensor in written.initializer:
        assert not tensor.raw_data
        assert list(tensor.float_data) == after[tensor.name].ravel().tolist()
        if tensor.name.startswith(popart.reservedStepPrefix()):
            assert (list(tensor.dims), list(tensor.float_data)) == ([], [15])
        if tensor.name.startswith(popart.reservedAcclPrefix()):
            # Raising any weight raises every "probability", so no gradient is positive.
            assert max(tensor.float_data) <= 0


@pytest.mark.parametrize("optimizer", [MOMENTUM, ADAM], ids=["momentum", "adam"])
def test_saved_state_loads_back_and_training_continues_exactly(tmp_path, loops, optimizer):
    first, inputs = start(chain, optimizer, 4, **loops)
    run(first, inputs, steps=2)
    first.modelToHost(tmp_path / "first.onnx")
    second, _ = start(chain, optimizer, 4, source=str(tmp_path / "first.onnx"), **loops)
    for _ in range(2):
        first.modelToHost(tmp_path / "first.onnx")
        second.modelToHost(tmp_path / "second.onnx")
        assert (tmp_path / "first.onnx").read_bytes() == (tmp_path / "second.onnx").read_bytes()
        run(first, inputs)
        run(second, inputs)


@pytest.mark.parametrize("reduction", [SUM, MEAN], ids=["sum", "mean"])
def test_gradient_and_accumulator_anchors(reduction):
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [4], "x")
    weight = builder.addInitializedInputTensor(floats(4), "w")
    product = builder.aiOnnx.mul([x, weight])
    loss = builder.aiGraphcore.identityloss([product], SUM)
    gradient, accumulator = popart.reservedGradientPrefix(), popart.reservedAccumPrefix()
    anchors = [gradient + "w", accumulator + "w", gradient + "x", gradient + product, "w"]
    optimizer = popart.SGD({"defaultLearningRate": (0.5, True), "lossScaling": (8, True)})
    settings = {
        "accumulation": 3,
        "replicas": 2,
        "accumulationAndReplicationReductionType": reduction,
    }
    session = training_session(builder.getModelProto(), loss, optimizer, anchors, 2, **settings)
    data = floats(2, 3, 2, 4)
    found = run(session, {"x": data})
    total = data[0].sum((0, 1)) if reduction == SUM else data[0].mean((0, 1))
    weights = np.broadcast_to(
        np.stack([floats(4), floats(4) - 0.5 * total])[:, None, None], data.shape
    )
    np.testing.assert_allclose(found["w"], weights, atol=1e-6)
    # As in PopART, gradients carry the loss scale.
    np.testing.assert_allclose(found[gradient + "w"], 8 * data, atol=1e-5)
    np.testing.assert_allclose(found[gradient + "x"], 8 * weights, atol=1e-5)
    np.testing.assert_allclose(found[gradient + product], np.full(data.shape, 8))
    np.testing.assert_allclose(found[accumulator + "w"], 8 * data.cumsum(1), atol=1e-5)
