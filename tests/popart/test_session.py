"""Building graphs, feeding sessions and reading from them."""

import importlib.util

import numpy as np
import onnx
import pytest
from onnx import helper

from ipukeras import popart
from tests.support.onnx_graphs import (
    classifier,
    examples,
    floats,
    inference_session,
    ints,
    make_model,
    options,
    run,
    runtime,
    saved,
    training_session,
)


def raises(message):
    return pytest.raises(popart.popart_exception, match=message)


def doubling(*shape):
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", shape, "x")
    y = builder.aiOnnx.mul([x, builder.addInitializedInputTensor(np.float32([2]), "w")])
    return builder.getModelProto(), y


@pytest.mark.parametrize("iterations, accumulation, replicas", [(4, 3, 2), (2, 1, 3), (2, 2, 1)])
@pytest.mark.parametrize("kind", ["All", "FINAL", "Sum", "EveryN"])
def test_anchor_shapes_and_order(kind, iterations, accumulation, replicas):
    model, y = doubling(1, 5)
    anchors = {y: popart.AnchorReturnType(kind, 2 if kind == "EveryN" else None)}
    settings = {"accumulation": accumulation, "replicas": replicas}
    session = training_session(model, y, popart.SGD(0), anchors, iterations, **settings)
    x = floats(iterations, accumulation, replicas, 1, 5)
    every_second = (
        x.reshape(-1, *x.shape[2:])[1::2].reshape(iterations // 2, *x.shape[1:])
        if kind == "EveryN"
        else None
    )
    expected = (
        2 * {"All": x, "FINAL": x[-1, -1], "Sum": x.sum((0, 1)), "EveryN": every_second}[kind]
    )
    shape = [size for size in expected.shape[:-2] if size > 1] + [1, 5]
    for given in (x, x.reshape(-1, 5), x.reshape(-1, 1, 5).astype(float)):
        found = run(session, {"x": given}, steps=2)[y]
        assert (list(found.shape), found.dtype) == (shape, np.float32)
        np.testing.assert_allclose(found, expected.reshape(shape), atol=1e-5)


def test_arrays_are_read_and_filled_in_place():
    model, y = doubling(3)
    session = inference_session(model, [y], iterations=2, replicas=2)
    x, strided = np.zeros(12, np.float32), np.zeros((2, 2, 6), np.float32)
    stepio = popart.PyStepIO({"x": x[::-1]}, {y: strided[..., ::2]})
    x += np.arange(12)
    session.run(stepio)
    np.testing.assert_array_equal(strided.ravel()[::2], 2 * x[::-1])


def test_any_neighbouring_axes_may_be_merged_but_none_may_be_moved():
    model, y = doubling(2, 3, 4, 5)
    session, x = inference_session(model, [y], iterations=2), floats(2, 2, 3, 4, 5)
    for shape in [(240,), (4, 60), (2, 2, 12, 5), (4, 3, 20)]:
        np.testing.assert_array_equal(run(session, {"x": x.reshape(shape)})[y], 2 * x)
    for moved in (x.transpose(0, 1, 3, 4, 2), x.reshape(4, 60).T):
        with raises("Neighbouring axes may be merged"):
            run(session, {"x": moved})


def test_bad_arrays_are_refused_before_anything_is_trained(tmp_path):
    builder, loss = classifier(4)
    session = training_session(builder.getModelProto(), loss, popart.Adam(), [loss], iterations=2)
    before, batch = saved(session, tmp_path / "model.onnx"), examples(8)
    for change, message in [
        ({"x": batch["x"][:4]}, r"'x' has shape \[4, 6\], but one step reads \[2, 1, 1, 4, 6\]"),
        ({"x": batch["x"].T}, r"'x' has shape \[6, 8\]"),
        ({"x": np.full((8, 6), "a")}, "'x' has type FLOAT"),
        ({"labels": batch["labels"] + 0.5}, "'labels' has type INT32.*float64"),
        ({"labels": np.full(8, 2**32)}, "'labels' has type INT32.*int64"),
        ({"labels": np.full(8, 6)}, "Nll node.*index 6"),
        ({"labels": np.full(8, -1)}, "Nll node.*index -1"),
        ({"label": batch["labels"]}, "'label' is not an input.*Did you mean 'labels'"),
    ]:
        with raises(message):
            run(session, batch | change)
    with raises(r"no array for the inputs \['labels'\]"):
        run(session, {"x": batch["x"]})
    for anchors in ({}, {loss: np.zeros(3, np.float32)}, {loss: np.zeros(2, int)}):
        with raises("needs a writable float32 array of shape"):
            session.run(popart.PyStepIO(batch, anchors))
    np.testing.assert_equal(saved(session, tmp_path / "model.onnx"), before)


def test_free_axes_take_their_sizes_from_input_shape_info():
    inputs = {"a": floats(3, 2), "b": floats(3, 2, seed=1)}
    model = make_model([helper.make_node("Add", ["a", "b"], ["y"])], inputs, ["y"])
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    with raises(r"'a' has shape \['batch', 2\].*inputShapeInfo"):
        inference_session(model)
    shapes = popart.InputShapeInfo()
    shapes.add("a", popart.TensorInfo("FLOAT", [3, 4]))
    with raises(r"the model declares FLOAT \['batch', 2\]"):
        inference_session(model, shapes=shapes)
    shapes.add("a", popart.TensorInfo("FLOAT", [3, 2]))
    found = run(inference_session(model, ["y"], shapes=shapes), inputs)["y"]
    np.testing.assert_array_equal(found, inputs["a"] + inputs["b"])


def test_reading_writing_and_resetting_weights(tmp_path):
    model, y = doubling(3)
    trainer, server = training_session(model, y, popart.Adam(0.5)), inference_session(model, [y])
    ones, read = {"x": np.ones(3)}, {"w": np.zeros(1, np.float32)}
    trainer.writeWeights(popart.PyWeightsIO({"w": np.array([5.0])}))
    run(trainer, ones)
    trainer.weightsToHost()
    trainer.readWeights(popart.PyWeightsIO(read))
    assert read["w"] == pytest.approx([4.5])
    trainer.modelToHost(tmp_path / "trained.onnx")
    server.resetHostWeights(tmp_path / "trained.onnx")
    assert run(server, ones)[y] == pytest.approx([4.5] * 3)
    assert list(saved(server, tmp_path / "served.onnx")) == ["w"]
    with raises(r"'w' has shape \[1\], not \[2\]"):
        server.writeWeights(popart.PyWeightsIO({"w": np.zeros(2)}))
    with raises("has the weight 'weight', which this session has not"):
        server.resetHostWeights(classifier(2)[0].getModelProto())


def test_a_constant_cannot_be_written_and_then_nothing_is():
    nodes = [helper.make_node("Reshape", ["w", "sizes"], ["y"])]
    session = inference_session(
        make_model(nodes, {}, ["y"], {"w": floats(6), "sizes": ints(2, 3)}), "y"
    )
    with raises("'sizes' is a constant"):
        session.writeWeights(popart.PyWeightsIO({"w": np.zeros(6), "sizes": ints(3, 2)}))
    np.testing.assert_array_equal(run(session, {})["y"], floats(6).reshape(2, 3))


def test_options_and_data_flow_mistakes():
    model, y = doubling(3)
    with pytest.raises(AttributeError, match="Did you mean 'accumulationFactor'"):
        popart.SessionOptions().accumulationfactor = 2
    with pytest.warns(UserWarning, match="no effect here: enableOutlining") as caught:
        inference_session(model, [y], enableOutlining=False)
    assert caught[0].filename.endswith("onnx_graphs.py")
    for mistake, message in [
        (lambda: inference_session(model, replicatedGraphCount=2), "enableReplicatedGraphs is"),
        (lambda: inference_session(model, replicas=0), "replicatedGraphCount=0"),
        (lambda: inference_session(model, autoRecomputation="yes"), "RecomputationType.Standard"),
        (lambda: inference_session(model, ["Mul"]), "Did you mean 'Mul:0'"),
        (lambda: popart.InferenceSession(model, popart.DataFlow(1), options()), "deviceInfo="),
        (lambda: popart.DataFlow(3, {y: popart.AnchorReturnType("EveryN", 2)}), "must divide"),
        (lambda: popart.DataFlow(1, {y: "All"}), "give popart.AnchorReturnType"),
        (lambda: popart.AnchorReturnType("EveryN"), "Must specify return period"),
        (lambda: popart.AnchorReturnType("Last"), "Invalid anchor return type.*Last"),
        (lambda: popart.TensorInfo("FLOAT32", [1]), "Did you mean 'FLOAT'"),
        (lambda: popart.TensorInfo("FLOAT", [-1]), "none negative"),
    ]:
        with raises(message):
            mistake()


def test_enums_need_no_onnx_and_the_rest_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    kinds = ["NoRecompute", "Standard", "NormOnly", "Pipeline", "RecomputeAll"]
    assert [int(getattr(popart.RecomputationType, kind)) for kind in kinds] == [0, 1, 2, 3, 4]
    assert int(popart.SubgraphCopyingStrategy.JustInTime) == 1
    assert int(popart.AccumulateOuterFragmentSchedule.OverlapMemoryOptimized) == 3
    with pytest.raises(ImportError, match=r"ipukeras\[onnx\]"):
        popart.Builder()


def test_a_built_graph_is_valid_onnx_with_poparts_ids(tmp_path):
    builder = popart.Builder()
    on = builder.aiOnnx
    x = builder.addInputTensor(popart.TensorInfo("FLOAT", [2, 3, 8, 8]))
    kernel = builder.addInitializedInputTensor(floats(4, 3, 3, 3))
    with builder.virtualGraph(1), builder.nameScope("stem"):
        y = on.relu([on.conv([x, kernel], [1, 1], 1, [], [1] * 4, [1, 1], "first")], "again")
    (y,) = on.maxpool([y], 1, [2, 2], strides=np.array([2, 2]))
    left, right = on.split([builder.reshape_const(on, [y], [2, -1])], 2, axis=1)
    weight, bias = (builder.addInitializedInputTensor(floats(*s), "fc") for s in [(5, 32), (5,)])
    y = on.cast([on.gemm([on.add([left, right]), weight, bias], 2, 1, 0, 1)], "DOUBLE")
    builder.virtualGraph(y, 3)
    builder.virtualGraph(y, 2)
    builder.addOutputTensor(y)
    assert builder.getInputTensorIds() == ["input", "init_input", "fc", "fc/1"]
    assert builder.getTensorShape(y) == [2, 5]

    builder.saveModelProto(tmp_path / "model.onnx")
    model = onnx.load(tmp_path / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    nodes = model.graph.node
    placed = {n.output[0]: a.i for n in nodes for a in n.attribute if a.name == "__ipu_number"}
    assert placed == {"stem/first/Conv:0": 1, "stem/again/Relu:0": 1, "Cast:0": 2}
    inputs = {x: floats(2, 3, 8, 8)}
    (expected,) = runtime(tmp_path / "model.onnx").run(None, inputs)
    np.testing.assert_allclose(run(inference_session(model, [y]), inputs)[y], expected, atol=1e-3)


def test_builder_mistakes_leave_the_graph_as_it_was():
    builder = popart.Builder()
    on, x = builder.aiOnnx, builder.addInputTensor("FLOAT", [2, 3])
    before = builder.getModelProto()
    for mistake, error, message in [
        (
            lambda: on.matmul([x, x]),
            popart.popart_exception,
            r"MatMul cannot take 'input' \[2, 3\]",
        ),
        (lambda: on.relu(x), popart.popart_exception, "list of tensor ids"),
        (lambda: on.relu([[x]]), popart.popart_exception, "list of tensor ids"),
        (lambda: on.relu(["inptu"]), popart.popart_exception, "Did you mean 'input'"),
        (lambda: on.softmax([x], axes=1), TypeError, "Did you mean 'axis'"),
        (lambda: on.softmax([x], "name"), popart.popart_exception, "Softmax cannot take"),
        (lambda: on.nonzero, AttributeError, "not a supported operator"),
        (lambda: on.gelu, AttributeError, "newer than this builder's opset 10"),
        (lambda: builder.aiGraphcore.nllloss([x]), popart.popart_exception, "takes 2 ids"),
        (
            lambda: builder.aiGraphcore.identityloss([x], "sum"),
            popart.popart_exception,
            "reduction",
        ),
        (lambda: builder.virtualGraph(x, 0), popart.popart_exception, "is an input"),
    ]:
        with pytest.raises(error, match=message):
            mistake()
    assert builder.getModelProto() == before
