"""The node tests that come with the onnx package, and models as torch exports them."""

import copy
import functools

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn
from torch.nn import functional as F

import ipukeras as ik
from ipukeras import popart
from ipukeras.popart import lowering
from tests.support.onnx_graphs import (
    inference_session,
    make_model,
    run,
    training_session,
)
from tests.support.onnx_node_tests import node_tests

FLOAT = onnx.TensorProto.FLOAT


def outputs_of(case):
    """A session's shapes are fixed, so the inputs that set sizes and axes become constants."""
    model, (given, _) = copy.deepcopy(case.model), case.data_sets[0]
    inputs = {
        value.name: np.asarray(array) for value, array in zip(model.graph.input, given, strict=True)
    }
    program = lowering.Program.__new__(lowering.Program)
    program.opset = model.opset_import[0].version
    for node in model.graph.node:
        fixed = node.input[:1] if node.op_type == "Loop" else program._settings(node).values()
        for name in inputs.keys() & set(fixed):
            model.graph.initializer.append(numpy_helper.from_array(inputs.pop(name), name))
    names = [value.name for value in model.graph.output]
    anchors = run(inference_session(model.SerializeToString(), names), inputs)
    return [anchors[name] for name in names]


def test_the_node_tests_pass_or_are_refused_and_the_manual_counts_them(request):
    cases, refused, wrong = list(node_tests()), [], []
    for case in cases:
        try:
            found = outputs_of(case)
        except (popart.popart_exception, KeyError) as error:
            refused.append((case.name, str(error)[:90]))
            continue
        pairs = zip(found, case.data_sets[0][1], strict=True)
        if not all(
            a.shape == np.shape(b) and np.allclose(a, b, case.rtol, 1e-5, True) for a, b in pairs
        ):
            wrong.append(case.name)
    # An InferenceSession never drops, and never uses a batch's statistics.
    # The pooling case counts a window's overhang, which onnxruntime and torch do not.
    pooling = "large_count_include_pad_is_1_ceil_mode_is_True"
    assert [name for name in wrong if "training" not in name and pooling not in name] == []
    passed = len(cases) - len(refused) - len(wrong)
    print(passed, len(cases), *refused, wrong, sep="\n")
    assert passed > 0.9 * len(cases), refused
    if onnx.__version__.startswith("1.24."):
        assert (
            f"{passed} of the {len(cases)}"
            in (request.config.rootpath / "docs/popart.md").read_text()
        )


class Tagger(nn.Module):
    def __init__(self, kind=nn.LSTM):
        super().__init__()
        self.words, self.tags = nn.Embedding(11, 4), nn.Linear(10, 3)
        self.body = kind(4, 5, num_layers=2, batch_first=True, bidirectional=True)
        self.register_buffer("offsets", torch.randn(6, 4))

    def forward(self, ids):
        return self.tags(self.body(self.words(ids) + self.offsets)[0]).transpose(1, 2)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle = nn.Conv2d(1, 4, 3, padding=1), nn.Conv2d(4, 6, 3, 2, 1)
        self.up, self.head = nn.ConvTranspose2d(6, 4, 3, 2, 1, 1), nn.Conv2d(12, 3, 1)

    def forward(self, x):
        early = self.down(x).relu()
        late = self.up(self.middle(F.max_pool2d(early, 2)).relu())
        smooth = F.interpolate(late, scale_factor=2, mode="bilinear")
        return self.head(torch.cat([early, smooth, F.interpolate(late, scale_factor=2)], 1))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "exporter"),
    [
        *((make, exporter) for make in (Tagger, UNet) for exporter in ("torch", "ours")),
        (functools.partial(Tagger, nn.GRU), "legacy"),
    ],
)
def test_an_exported_model_trains_to_the_weights_of_a_plain_loop(make, exporter, tmp_path):
    module, file = make(), tmp_path / "model.onnx"
    x = torch.randn(2, 1, 8, 12) if make is UNet else torch.randint(11, (2, 6))
    y = torch.randint(3, module(x)[:, 0].shape)
    if exporter == "ours":
        next(module.parameters()).requires_grad_(False)
        ik.Model(module).export(file, x)
    else:
        if exporter == "legacy":  # which does not say what is a buffer
            module.offsets = nn.Parameter(module.offsets)
        torch.onnx.export(module, (x,), file, dynamo=exporter == "torch", verbose=False)
    builder, shapes = popart.Builder(str(file)), popart.InputShapeInfo()
    source, scores = builder.getInputTensorIds()[0], builder.getOutputTensorIds()[0]
    shapes.add(source, popart.TensorInfo("FLOAT" if make is UNet else "INT64", list(x.shape)))
    labels = builder.addInputTensor("INT64", list(y.shape))
    loss = builder.aiOnnx.softmaxcrossentropyloss([scores, labels], 1)[0]
    session = training_session(
        builder.getModelProto(), loss, popart.ConstSGD(0.5), [scores], shapes=shapes
    )
    optimizer = torch.optim.SGD(module.parameters(), 0.5)
    for _ in range(4):
        found = run(session, {source: x.numpy(), labels: y.numpy()})[scores]
        optimizer.zero_grad()
        F.cross_entropy(expected := module(x), y).backward()
        optimizer.step()
        torch.testing.assert_close(torch.from_numpy(found), expected.detach())
    stored = {
        name: value for name, value in module.state_dict().items() if builder.isInitializer(name)
    }
    weights = {name: np.empty(value.shape, np.float32) for name, value in stored.items()}
    session.readWeights(popart.PyWeightsIO(weights))
    assert len(stored) > 1
    torch.testing.assert_close({name: torch.from_numpy(w) for name, w in weights.items()}, stored)


class LearnedStart(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.start = nn.GRU(3, 3), nn.Parameter(torch.zeros(1, 2, 3))

    def forward(self, x):
        return self.body(x, self.start)[0]


@pytest.mark.filterwarnings("ignore")
def test_a_learned_first_state_is_trained_though_it_starts_at_zero(tmp_path):
    module, x, file = LearnedStart(), torch.randn(4, 2, 3), tmp_path / "model.onnx"
    names = {"input_names": ["x"], "output_names": ["y"]}
    torch.onnx.export(module, (x,), file, dynamo=False, **names)
    session = training_session(file, "y", popart.ConstSGD(0.01))
    optimizer = torch.optim.SGD(module.parameters(), 0.01)
    for _ in range(2):
        run(session, {"x": x.numpy()})
        optimizer.zero_grad()
        module(x).sum().backward()
        optimizer.step()
    expected = module.start.detach().numpy()
    found = np.empty_like(expected)
    session.readWeights(popart.PyWeightsIO({"start": found}))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_loop_that_the_data_ends_stacks_its_values_only_if_it_has_a_limit():
    value = helper.make_tensor_value_info
    nodes = [
        helper.make_node("Add", ["so_far", "so_far"], ["next"]),
        helper.make_node("Less", ["next", "limit"], ["again"]),
        helper.make_node("Identity", ["next"], ["seen"]),
    ]
    body = helper.make_graph(
        nodes,
        "body",
        [value("turn", 7, []), value("flag", 9, []), value("so_far", FLOAT, [])],
        [value("again", 9, []), value("next", FLOAT, []), value("seen", FLOAT, [])],
    )
    nodes = [
        helper.make_node("Loop", ["most", "start", "x"], ["last", "all"], body=body),
        helper.make_node("ReduceSum", ["all"], ["y"], keepdims=0),
    ]
    constants = {"most": np.array(10), "start": np.array(True), "limit": np.array(20, np.float32)}
    inputs = {"x": np.array(3, np.float32)}
    session = inference_session(make_model(nodes, inputs, ["y"], constants), ["y"])
    assert run(session, inputs)["y"] == 6 + 12 + 24
    constants["most"] = np.array(2**63 - 1)
    with pytest.raises(popart.popart_exception, match="how often the data lets it turn"):
        inference_session(make_model(nodes, inputs, ["y"], constants), ["y"])


def test_a_loop_that_the_data_ends_trains_a_weight_that_its_body_reads():
    value = helper.make_tensor_value_info
    nodes = [("Mul", ["so_far", "w"], "next"), ("Less", ["next", "limit"], "again")]
    body = helper.make_graph(
        [helper.make_node(kind, given, [made]) for kind, given, made in nodes],
        "body",
        [value("turn", 7, []), value("flag", 9, []), value("so_far", FLOAT, [1])],
        [value("again", 9, [1]), value("next", FLOAT, [1])],
        [numpy_helper.from_array(np.float32([20]), "limit")],
    )
    graph = helper.make_graph(
        [helper.make_node("Loop", ["", "start", "x"], ["y"], body=body)],
        "graph",
        [value("x", FLOAT, [1])],
        [value("y", FLOAT, [1])],
        [
            numpy_helper.from_array(a, n)
            for n, a in {"w": np.float32([2]), "start": np.array(True)}.items()
        ],
    )
    model = helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 11)]
    ).SerializeToString()
    session = training_session(model, "y", popart.ConstSGD(0), ["y", "Gradient___w"])
    for x, turns in ((3, 3), (11, 1)):
        found = run(session, {"x": np.float32([x])})
        assert (found["y"], found["Gradient___w"]) == (x * 2**turns, x * turns * 2 ** (turns - 1))
