"""Networks go out through `export`, are trained as ONNX graphs, and are served by onnxruntime."""

import copy

import numpy as np
import torch
import torch.nn.functional as F

from ipukeras import popart
from ipukeras.export import export_module
from tests.onnx_tests.support import floats, inference_session, run, runtime, training_session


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
    server = inference_session(path, shapes=shapes)
    server.resetHostWeights(path.with_name("checkpoint.onnx"))
    server.modelToHost(path)


def test_resnet_scores_better_after_fine_tuning(tmp_path):
    from torchvision.models.resnet import BasicBlock

    # ResNet-18's stem, blocks and head, at a fraction of its width.
    nn = torch.nn
    shortcut = nn.Sequential(nn.Conv2d(8, 16, 1, 2, bias=False), nn.BatchNorm2d(16))
    module = nn.Sequential(
        *[
            nn.Conv2d(3, 8, 7, 2, 3, bias=False),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.MaxPool2d(3, 2, 1),
        ],
        *[BasicBlock(8, 8), BasicBlock(8, 16, 2, shortcut)],
        *[nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 3)],
    )
    labels = np.arange(60) % 3
    images = floats(60, 3, 16, 16) + np.eye(3, dtype=np.float32)[labels, :, None, None]
    module(torch.tensor(images))
    path = tmp_path / "resnet.onnx"
    export_module(module, path, images)

    def held_out_accuracy():
        (logits,) = runtime(path).run(None, {"input": images[24:]})
        return (logits.argmax(1) == labels[24:]).mean()

    assert held_out_accuracy() < 0.7
    fine_tune(path, "output", {"input": images[:24]}, labels[:24], popart.Adam(0.01), steps=15)
    assert held_out_accuracy() > 0.9


def test_bert_learns_what_a_pytorch_loop_does(tmp_path):
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    module = BertForSequenceClassification(BertConfig(vocab_size=30, num_hidden_layers=1, **sizes))
    # The exporter merges equal tensors and drops zero biases, which a trained model has none of.
    for weight in module.parameters():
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
