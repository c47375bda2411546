"""Every operator of the table against onnxruntime."""

import re
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from ipukeras import popart
from ipukeras.popart.operators import GRAPHCORE_OPERATORS, ONNX_OPERATORS
from tests.support.onnx_graphs import (
    floats,
    inference_session,
    ints,
    make_model,
    run,
    runtime,
    saved,
    training_session,
)
from tests.support.onnx_node_tests import node_tests

X, Y, IMAGE = floats(2, 3, 5), floats(3, 1, seed=1), floats(2, 4, 7, 6)
POSITIVE, WHOLE = np.abs(X) + 0.1, ints([7, -7, 3], [0, 5, -1])
LABELS = ints([0, 2, 1, 1, 2], [2, 2, 0, 1, 0])
STATISTICS = [floats(4), floats(4, seed=1), floats(4, seed=2), np.abs(floats(4, seed=3))]


def case(operator, inputs, settings=(), opset=20, outputs=1, **attributes):
    """`inputs` are fed at each run; `settings` follow them, as initializers."""
    parameters = operator, inputs, settings, opset, outputs, attributes
    return pytest.param(*parameters, id=f"{operator}-{opset}")


def scalar(value, dtype=np.float32):
    return np.array(value, dtype)


CASES = [
    *(
        case(name, [3 * X])
        for name in [
            *["Abs", "Ceil", "Cos", "Elu", "Erf", "Exp", "Floor", "Gelu", "HardSigmoid"],
            *["HardSwish", "Identity", "LeakyRelu", "Neg", "Relu", "Sigmoid", "Sin", "Softplus"],
            *["Tanh", "Transpose", "Flatten", "Shape", "Clip", "Trilu", "ArgMax"],
            *["Mish", "Selu"],
        ]
    ),
    *(case(name, [POSITIVE]) for name in ["Log", "Reciprocal", "Sqrt"]),
    *(case(name, [POSITIVE, Y]) for name in ["Add", "Div", "Mul", "Pow", "Sub"]),
    *(case(name, [X, Y, floats(5)]) for name in ["Max", "Min", "Sum"]),
    *(
        case(name, [WHOLE, ints(7, 5, -2)])
        for name in ["Div", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"]
    ),
    *(case(name, [X > 0, Y > 0]) for name in ["And", "Or", "Xor"]),
    case("Celu", [X], alpha=0.3),
    case("Einsum", [X, floats(5, 4)], equation="bij,jk->bki"),
    case("Not", [X > 0]),
    case("IsNaN", [np.where(X > 0, X, np.float32("nan"))]),
    case("Where", [X > 0, Y, X]),
    case("Pow", [X], [scalar(2, np.int64)]),
    case("Pow", [WHOLE], [scalar(2)]),
    case("Elu", [X], alpha=0.3),
    case("LeakyRelu", [X], alpha=0.3),
    case("Selu", [X], alpha=0.3, gamma=2.0),
    case("PRelu", [X, Y]),
    case("HardSigmoid", [3 * X], alpha=0.3, beta=0.4),
    case("Gelu", [X], approximate="tanh"),
    case("Clip", [X], [scalar(-0.5), scalar(0.2)]),
    case("Clip", [X], [None, scalar(0.0)]),
    case("Clip", [X], opset=10, min=-0.5),
    *(case("Cast", [3 * X], to=to) for to in [TensorProto.INT32, TensorProto.BOOL, 10, 11]),
    case("CastLike", [WHOLE, X]),
    case("MatMul", [X, floats(5, 4)]),
    case("MatMul", [floats(3), X]),
    case("Gemm", [floats(3, 2), floats(4, 3), floats(4)], transA=1, transB=1, alpha=0.5, beta=2.0),
    case("Gemm", [floats(2, 3), floats(3, 4)], alpha=0.5),
    case(
        "Conv", [IMAGE, floats(6, 2, 3, 2), floats(6)], group=2, strides=[2, 1], pads=[1, 0, 2, 1]
    ),
    case("Conv", [IMAGE, floats(3, 4, 3, 3)], dilations=[2, 1], pads=[1] * 4, kernel_shape=[3, 3]),
    *(
        case("Conv", [IMAGE, floats(3, 4, 2, 3)], auto_pad=mode, strides=[2, 2])
        for mode in ["SAME_UPPER", "SAME_LOWER", "VALID"]
    ),
    case("Conv", [X, floats(2, 3, 2)]),
    case("Conv", [IMAGE[None], floats(2, 2, 2, 2, 2)]),
    case("MaxPool", [IMAGE], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
    case("MaxPool", [IMAGE], kernel_shape=[2, 2], dilations=[2, 3]),
    *(case(name, [IMAGE]) for name in ["GlobalAveragePool", "GlobalMaxPool"]),
    *(
        case(name, [X], kernel_shape=[2], auto_pad="SAME_LOWER")
        for name in ["MaxPool", "AveragePool"]
    ),
    case("BatchNormalization", [IMAGE, *STATISTICS], epsilon=0.01),
    case("BatchNormalization", [floats(3, 4), *STATISTICS], opset=9),
    case("BatchNormalization", [IMAGE, *STATISTICS], opset=7, spatial=1),
    case("InstanceNormalization", [IMAGE, *STATISTICS[:2]], epsilon=0.01),
    case("LayerNormalization", [X, floats(5), floats(5, seed=1)]),
    case("LayerNormalization", [X, floats(3, 5)], axis=1, epsilon=0.1),
    case("LayerNormalization", [X, floats(1, 5), floats(1, 5, seed=1)], axis=1),
    case("Dropout", [X], [scalar(0.5), scalar(False, bool)], outputs=2),
    case("Dropout", [X], opset=10, ratio=0.5),
    *(
        case(name, [X], opset=opset, **axis)
        for name in ["Softmax", "LogSoftmax"]
        for opset in [11, 13]
        for axis in [{}, {"axis": 1}]
    ),
    *(
        item
        for name in ["ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"]
        for item in [
            case(name, [X]),
            case(name, [X], [ints(-1, 0)], keepdims=0),
            case(name, [X], opset=11, axes=[1]),
            case(name, [X], [ints()], noop_with_empty_axes=1),
            case(name, [WHOLE.astype(np.int32)], [ints(1)]),
        ]
    ),
    case("ReduceL2", [X], [ints(-1, 0)], keepdims=0),
    case("ReduceL2", [X], opset=11),
    case("ArgMax", [ints([1, 3, 3], [2, 2, 0])], axis=-1, keepdims=0, select_last_index=1),
    case("CumSum", [WHOLE], [scalar(1, np.int64)]),
    case("CumSum", [X], [scalar(-1, np.int64)], exclusive=1, reverse=1),
    case("Concat", [X, floats(2, 1, 5)], axis=-2),
    case("Constant", [], value=numpy_helper.from_array(X)),
    case("Constant", [], value_float=0.5),
    case("Constant", [], value_floats=[0.5, 2.0]),
    case("Constant", [], value_int=0),
    case("Constant", [], value_ints=[1, 2]),
    case("ConstantOfShape", [], [ints(2, 3)]),
    case("ConstantOfShape", [], [ints(2)], value=numpy_helper.from_array(ints(7))),
    case("Range", [], [scalar(value, np.int32) for value in (9, 1, -3)]),
    case("Range", [], [scalar(value) for value in (0.5, 2.0, 0.4)]),
    case("Expand", [Y], [ints(2, 1, 4)]),
    *(case("Flatten", [X], axis=axis) for axis in [0, -1, 3]),
    case("Gather", [X, ints([0, -1], [2, 1])], axis=-2),
    case("Gather", [X, scalar(1, np.int32)]),
    case("GatherElements", [WHOLE, ints([-1, 0], [1, 1])], axis=1),
    case("GatherND", [X, ints([[0, -1]], [[1, 1]])]),
    case("GatherND", [X, ints([[0], [2]], [[1], [-1]])], batch_dims=1),
    case("Pad", [X], [ints(0, 1, 2, 1, 0, -1), scalar(3)]),
    case("Pad", [X], [ints(1, 2), None, ints(-2)]),
    case("Pad", [X], opset=10, pads=[0, 1, 2, 0, 0, 1], value=2.0),
    case("Reshape", [X], [ints(0, -1, 3)]),
    case("Reshape", [floats(3, 0)], [ints(0, 4)], allowzero=1),
    case("Shape", [X], start=1, end=-1),
    case("Slice", [X], [ints(1, -4), ints(2**63 - 1, -1), ints(0, -1), ints(1, 2)]),
    case("Slice", [X], [ints(-1), ints(-(2**63)), ints(2), ints(-2)]),
    case("Slice", [X], [ints(-9), ints(-99), ints(2), ints(-1)]),
    case("Slice", [X], opset=9, starts=[0, 1], ends=[1, 99]),
    case("Split", [X], [ints(1, 4)], outputs=2, axis=2),
    case("Split", [X], outputs=3, axis=-1, num_outputs=3),
    case("Split", [X], opset=11, outputs=2),
    case("Squeeze", [Y[None]]),
    case("Squeeze", [Y[None]], [ints(-1)]),
    case("Squeeze", [Y[None]], opset=11, axes=[0]),
    case("Unsqueeze", [X], [ints(-1, 1)]),
    case("Unsqueeze", [X], opset=11, axes=[0]),
    case("Tile", [X], [ints(2, 1, 2)]),
    case("Transpose", [X], perm=[1, 0, 2]),
    case("Trilu", [X], [scalar(1, np.int64)], upper=0),
    *(
        case(name, [X, LABELS, *weight], reduction=reduction, ignore_index=1)
        for name in ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"]
        for reduction, weight in [("mean", [POSITIVE[0, :, 0]]), ("sum", []), ("none", [])]
    ),
    case("SoftmaxCrossEntropyLoss", [X, LABELS], outputs=2),
]


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=2e-5)


def check_node(operator, inputs, settings, opset, outputs, attributes):
    fed = {f"x{i}": value for i, value in enumerate(inputs)}
    fixed = {f"c{i}": value for i, value in enumerate(settings) if value is not None}
    ids = [*fed, *(f"c{i}" if f"c{i}" in fixed else "" for i in range(len(settings)))]
    names = [f"y{i}" for i in range(outputs)]
    node = helper.make_node(operator, ids, names, **attributes)
    model = make_model([node], fed, names, fixed, opset).SerializeToString()
    anchors = run(inference_session(model, names), fed)
    for name, expected in zip(names, runtime(model).run(None, fed), strict=True):
        assert_same(anchors[name], expected)


@pytest.mark.parametrize("operator, inputs, settings, opset, outputs, attributes", CASES)
def test_operator_matches_onnxruntime(operator, inputs, settings, opset, outputs, attributes):
    check_node(operator, inputs, settings, opset, outputs, attributes)


@pytest.mark.parametrize("operator", ["MaxPool", "AveragePool"])
def test_random_pooling_windows(operator):
    rng = np.random.default_rng(0)
    for _ in range(30):
        kernel = rng.integers(1, 5, 2)
        attributes = {
            "kernel_shape": kernel.tolist(),
            "strides": rng.integers(1, 4, 2).tolist(),
            "pads": rng.integers(0, np.tile(kernel, 2)).tolist(),
            "ceil_mode": int(rng.integers(2)),
        }
        if operator == "AveragePool":
            attributes["count_include_pad"] = int(rng.integers(2))
        check_node(operator, [IMAGE], [], 22, 1, attributes)


def test_random_slices():
    rng = np.random.default_rng(0)
    for _ in range(40):
        bounds = [ints(value) for value in rng.integers(-8, 9, 2)]
        check_node("Slice", [X], [*bounds, ints(2), ints(rng.choice([-3, -1, 1, 2]))], 20, 1, {})


def test_batch_norm_in_training_matches_onnxruntime_and_keeps_its_statistics(tmp_path):
    state = dict(zip(["scale", "bias", "mean", "variance"], STATISTICS, strict=True))
    names = ["y", "new_mean", "new_variance"]
    node = helper.make_node(
        "BatchNormalization", ["x", *state], names, training_mode=1, momentum=0.7
    )
    model = make_model([node], {"x": IMAGE}, names, state).SerializeToString()
    expected = dict(zip(names, runtime(model).run(None, {"x": IMAGE}), strict=True))
    session = training_session(model, "y", popart.ConstSGD(0.1), names)
    for name, value in run(session, {"x": IMAGE}).items():
        assert_same(value, expected[name])
    written = saved(session, tmp_path / "model.onnx")
    assert_same(written["mean"], expected["new_mean"])
    assert_same(written["variance"], expected["new_variance"])


def standard_nll(on, x, labels):
    return on.negativeloglikelihoodloss([on.log([x]), labels], ignore_index=2)


def standard_group_norm(on, x, _):
    ones = on.constant(np.ones(3, np.float32))
    rows = on.layernormalization([on.reshape([x, on.constant(ints(10, 3))]), ones], 1)[0]
    return on.add([on.mul([on.reshape([rows, on.shape([x])]), row(on, 0)]), row(on, 1)])


def row(on, seed):
    return on.constant(floats(6, seed=seed))


# Each of Graphcore's operators, beside the same thing in operators that onnxruntime has.
GRAPHCORE_CASES = {
    "Detach": (lambda gc, on, x, _: gc.detach([x]), lambda on, x, _: on.identity([x])),
    "Gelu": (lambda gc, on, x, _: gc.gelu([x]), lambda on, x, _: on.gelu([x], "tanh")),
    "GroupNormalization": (
        lambda gc, on, x, _: gc.groupnormalization([x, row(on, 0), row(on, 1)], 2)[0],
        standard_group_norm,
    ),
    "IdentityLoss": (
        lambda gc, on, x, _: gc.identityloss([x]),
        lambda on, x, _: on.reducemean([x], keepdims=0),
    ),
    "L1": (
        lambda gc, on, x, _: gc.l1loss([on.log([x])], 2, popart.ReductionType.Sum),
        lambda on, x, _: on.reducesum([on.abs([on.log([on.mul([x, x])])])], keepdims=0),
    ),
    "Nll": (lambda gc, on, x, labels: gc.nllloss([x, labels], ignoreIndex=2), standard_nll),
    "Scale": (lambda gc, on, x, _: gc.scale([x], 2), lambda on, x, _: on.add([x, x])),
}


@pytest.mark.parametrize("operator", GRAPHCORE_CASES)
def test_graphcore_operator_matches_its_standard_form(operator):
    inputs = {"x": np.abs(floats(5, 6)) + 0.1, "labels": ints(0, 2, 5, 1, 2)}
    ours, standard = (popart.Builder(opsets={"ai.onnx": 20}) for _ in range(2))
    for builder in (ours, standard):
        builder.addInputTensor("FLOAT", [5, 6], "x")
        builder.addInputTensor("INT64", [5], "labels")
    build, build_standard = GRAPHCORE_CASES[operator]
    output = build(ours.aiGraphcore, ours.aiOnnx, *inputs)
    standard.addOutputTensor(build_standard(standard.aiOnnx, *inputs))
    (expected,) = runtime(standard.getModelProto()).run(None, inputs)
    assert ours.getTensorShape(output) == list(expected.shape)
    assert_same(run(inference_session(ours.getModelProto(), [output]), inputs)[output], expected)


@pytest.mark.parametrize("kind, floor", [("FLOAT", 1e-7), ("FLOAT16", 6.104e-5)])
def test_nll_floors_the_probability_and_does_not_normalise(kind, floor):
    builder = popart.Builder()
    ids = [builder.addInputTensor(kind, [2, 2]), builder.addInputTensor("UINT32", [2])]
    loss = builder.aiGraphcore.nllloss(ids, popart.ReductionType.NoReduction)
    inputs = dict(zip(ids, [np.array([[0.0, 1.0], [3.0, 4.0]]), [0, 1]], strict=True))
    losses = run(inference_session(builder.getModelProto(), [loss]), inputs)[loss]
    np.testing.assert_allclose(losses, -np.log([floor, 4]), rtol=1e-3)


def test_every_operator_is_checked_and_documented():
    in_suite = {node.op_type for each in node_tests() for node in each.model.graph.node}
    assert {item.values[0] for item in CASES} | in_suite >= ONNX_OPERATORS.keys()
    assert GRAPHCORE_CASES.keys() == GRAPHCORE_OPERATORS.keys()
    page = (Path(__file__).parents[2] / "docs/popart.md").read_text()
    table = page.partition("## Operators")[2].partition("\n## ")[0]
    cells = " ".join(line.split("|")[2] for line in table.splitlines()[1:] if line.startswith("| "))
    assert set(re.findall(r"`(\w+)`", cells)) == {*ONNX_OPERATORS, *GRAPHCORE_OPERATORS}
