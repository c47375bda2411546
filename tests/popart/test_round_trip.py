"""Networks go out through `export`, are trained as ONNX graphs, and are served by onnxruntime."""

import copy

import numpy as np
import torch
import torch.nn.functional as F

from ipukeras import popart
from ipukeras.export import export_module
from tests.support.onnx_graphs import (
    floats,
    inference_session,
    initializers,
    run,
    runtime,
    training_session,
)


def fine_tune(path, output, inputs, labels, optimizer, steps, accumulation=2):
    """Trains the file in place."""
    builder, rows = popart.Builder(path), len(labels) // accumulation
    target = builder.addInputTensor("INT64", [rows], "labels")
    loss = builder.aiGraphcore.nllloss([builder.aiOnnx.softmax([output]), target])
    shapes = popart.InputShapeInfo()
    for name, array in inputs.items():
        kind = "FLOAT" if array.dtype == np.float32 else "INT64"
        shapes.add(name, popart.TensorInfo(kind, [rows, *array.shape[1:]]))
    settings = {
        "accumulation": accumulation,
        "accumulationAndReplicationReductionType": popart.ReductionType.Mean,
        "autoRecomputation": popart.RecomputationType.Standard,
    }
    model = builder.getModelProto()
    session = training_session(model, loss, optimizer, shapes=shapes, **settings)
    run(session, inputs | {target: labels}, steps)
    session.modelToHost(path.with_name("checkpoint.onnx"))
    server = inference_session(path, [output], shapes=shapes)
    server.resetHostWeights(path.with_name("checkpoint.onnx"))
    server.modelToHost(path)


def test_resnet_18_scores_better_after_fine_tuning(tmp_path):
    from torchvision.models import resnet18

    labels = np.arange(48) % 3
    images = floats(48, 3, 32, 32) + np.eye(3, dtype=np.float32)[labels, :, None, None]
    path = tmp_path / "resnet.onnx"
    export_module(resnet18(num_classes=3), path, images)

    def held_out_accuracy():
        (logits,) = runtime(path).run(None, {"x": images[12:]})
        return (logits.argmax(1) == labels[12:]).mean()

    assert held_out_accuracy() < 0.7
    fine_tune(path, "output", {"x": images[:12]}, labels[:12], popart.Adam(1e-4), steps=4)
    assert held_out_accuracy() > 0.9


def test_bert_learns_what_a_pytorch_loop_does(tmp_path):
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    module = BertForSequenceClassification(BertConfig(vocab_size=30, num_hidden_layers=1, **sizes))
    # Biases stay all zero and norms all one: the file must neither drop nor tie them.
    for weight in module.parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=0.5)
    reference = copy.deepcopy(module).eval()
    ids = torch.randint(1, 30, (6, 9))
    batch = {
        "input_ids": ids,
        "attention_mask": (torch.arange(9) < torch.arange(4, 10)[:, None]).long(),
    }
    inputs, labels = {name: value.numpy() for name, value in batch.items()}, torch.arange(6) % 2
    path = tmp_path / "bert.onnx"
    export_module(module, path, {name: value[:1, :5] for name, value in batch.items()})
    assert [end.shape for end in runtime(path).get_inputs()] == [["batch", "sequence"]] * 2
    (before,) = runtime(path).run(["logits"], inputs)
    np.testing.assert_allclose(before, reference(**batch).logits.detach(), atol=1e-5)

    optimizer = torch.optim.SGD(reference.parameters(), lr=0.2, weight_decay=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(reference(**batch).logits, labels).backward()
        optimizer.step()
    fine_tune(path, "logits", inputs, labels.numpy(), popart.ConstSGD(0.2, 0.1), steps=3)
    (after,) = runtime(path).run(["logits"], inputs)
    assert np.abs(after - before).max() > 0.05
    np.testing.assert_allclose(after, reference(**batch).logits.detach(), atol=1e-5)
    weights = initializers(path.read_bytes())
    for name, expected in reference.named_parameters():
        np.testing.assert_allclose(weights[name], expected.detach(), atol=1e-5, err_msg=name)


class Cosine(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.temperature = torch.nn.Parameter(torch.tensor(1.0))
        self.register_buffer("offset", torch.randn(4))

    def forward(self, x):
        return F.normalize(super().forward(x * 0.5 - self.offset)) * self.temperature


def test_scalar_parameters_are_trained_and_buffers_and_literals_are_not(tmp_path):
    module, x, labels = Cosine(), floats(6, 4), np.arange(6) % 3
    export_module(module, tmp_path / "model.onnx", x)
    fine_tune(tmp_path / "model.onnx", "output", {"x": x}, labels, popart.ConstSGD(1.0), steps=1)
    F.cross_entropy(module(torch.tensor(x)), torch.tensor(labels)).backward()
    torch.optim.SGD(module.parameters(), lr=1.0).step()
    (found,) = runtime(tmp_path / "model.onnx").run(None, {"x": x})
    np.testing.assert_allclose(found, module(torch.tensor(x)).detach(), atol=1e-5)
