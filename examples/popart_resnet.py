"""Exports a pretrained ResNet-18 to ONNX, fine-tunes the file with PopART, and scores it.

    python examples/popart_resnet.py FOLDER

FOLDER holds train/ and val/, each with one subfolder of images for each class.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torchvision import datasets, models, transforms

import ipukeras as ik
from ipukeras import popart

MICRO_BATCH, ACCUMULATION = 10, 2


def read_images(folder: Path, size: int) -> tuple[np.ndarray, np.ndarray, list[str]]:
    steps = [transforms.Resize(size), transforms.CenterCrop(size), transforms.ToTensor()]
    steps.append(transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    data = datasets.ImageFolder(folder, transforms.Compose(steps))
    return np.stack([image for image, _ in data]), np.array(data.targets), data.classes


def pretrained_resnet(classes: int) -> torch.nn.Module:
    module = models.resnet18()
    module.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    module.fc = torch.nn.Linear(module.fc.in_features, classes)
    return module


def accuracy(path: Path, images: np.ndarray, labels: np.ndarray) -> float:
    session = onnxruntime.InferenceSession(path)
    batches = np.array_split(images, -(-len(images) // 50))
    logits = np.concatenate([session.run(None, {"x": batch})[0] for batch in batches])
    return float((logits.argmax(1) == labels).mean())


def fine_tune(path: Path, images: np.ndarray, labels: np.ndarray, epochs: int) -> None:
    builder = popart.Builder(path)
    target = builder.addInputTensor("INT32", [MICRO_BATCH], "labels")
    logs = builder.aiOnnx.logsoftmax(["output"])
    loss = builder.aiGraphcore.nllloss([logs, target], inputIsLogProbability=True)

    shapes = popart.InputShapeInfo()
    shapes.add("x", popart.TensorInfo("FLOAT", [MICRO_BATCH, *images.shape[1:]]))
    options = popart.SessionOptions()
    options.enableGradientAccumulation = True
    options.accumulationFactor = ACCUMULATION
    options.accumulationAndReplicationReductionType = popart.ReductionType.Mean
    # Batch normalisation keeps its running statistics, so the pretrained layers need a low rate.
    optimizer = popart.Adam({"defaultLearningRate": (2e-5, True)})
    for name in ("fc.weight", "fc.bias"):
        optimizer.insertSpecific(name, {"learningRate": (3e-3, True)})
    device = popart.DeviceManager().acquireAvailableDevice(1)
    updates = len(images) // (MICRO_BATCH * ACCUMULATION)
    flow = popart.DataFlow(updates, [loss])
    session = popart.TrainingSession(
        builder.getModelProto(), flow, loss, optimizer, device, shapes, userOptions=options
    )
    session.prepareDevice()
    session.weightsFromHost()

    anchors, rng = session.initAnchorArrays(), np.random.default_rng(0)
    for epoch in range(epochs):
        rows = rng.permutation(len(images))[: updates * MICRO_BATCH * ACCUMULATION]
        session.run(popart.PyStepIO({"x": images[rows], target: labels[rows]}, anchors))
        print(f"epoch {epoch + 1}: loss {anchors[loss].mean():.3f}")

    # The checkpoint holds the loss and Adam's state too. The file to serve takes its weights only.
    with tempfile.TemporaryDirectory() as folder:
        session.modelToHost(Path(folder, "checkpoint.onnx"))
        server = popart.InferenceSession(path, popart.DataFlow(1, ["output"]), device, shapes)
        server.resetHostWeights(Path(folder, "checkpoint.onnx"))
    server.modelToHost(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="holds train/CLASS/ and val/CLASS/")
    parser.add_argument("--output", type=Path, default=Path("resnet18.onnx"))
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--size", type=int, default=128, help="side of the images, in pixels")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    images, labels, classes = read_images(arguments.folder / "train", arguments.size)
    *held_out, held_out_classes = read_images(arguments.folder / "val", arguments.size)
    if classes != held_out_classes:
        parser.error(f"train/ has the classes {classes}, but val/ has {held_out_classes}")
    ik.Model(pretrained_resnet(len(classes))).export(arguments.output, images[:1])
    print(f"accuracy in onnxruntime before: {accuracy(arguments.output, *held_out):.2f}")
    fine_tune(arguments.output, images, labels, arguments.epochs)
    print(f"accuracy in onnxruntime after: {accuracy(arguments.output, *held_out):.2f}")


if __name__ == "__main__":
    main()
