"""Wrote this folder's files, with the release 303b41c. `expected.npz` has what that then did.

Run as `python -m tests.popart.version_1.make`.
"""

from pathlib import Path

import numpy as np

from ipukeras import popart

HERE = Path(__file__).parent
LOSS = "Nll:0"
OPTIMIZERS = {
    "sgd": {"defaultMomentum": (0.9, True), "defaultWeightDecay": (0.01, True)},
    "adam": {"defaultLearningRate": (0.05, True)},
}


def session(model, name):
    optimizer = {"sgd": popart.SGD, "adam": popart.Adam}[name](OPTIMIZERS[name])
    device = popart.DeviceManager().createCpuDevice()
    return popart.TrainingSession(model, popart.DataFlow(3, [LOSS]), LOSS, optimizer, device)


def losses(session, arrays):
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO({"x": arrays["x"], "labels": arrays["labels"]}, anchors))
    return anchors[LOSS]


def main(target=HERE):
    random = np.random.default_rng(0)
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [4, 3], "x")
    labels = builder.addInputTensor("INT32", [4], "labels")
    weights = [
        builder.addInitializedInputTensor(random.random(shape, np.float32), "weight")
        for shape in [(3, 2), 2, 2, 2, 2]
    ]
    product = builder.aiOnnx.matmul([x, weights[0]])
    normalised = builder.aiOnnx.batchnormalization([product, *weights[1:]], 5)[0]
    builder.virtualGraph(normalised, 1)
    builder.addOutputTensor(
        builder.aiGraphcore.nllloss([builder.aiOnnx.softmax([normalised]), labels])
    )
    builder.saveModelProto(target / "built.onnx")
    arrays = {"x": random.random((12, 3), np.float32), "labels": random.integers(2, size=12)}
    for name in OPTIMIZERS:
        training = session(target / "built.onnx", name)
        arrays[f"{name}_first"] = losses(training, arrays)
        training.modelToHost(target / f"{name}.onnx")
        arrays[f"{name}_next"] = losses(training, arrays)
    np.savez(target / "expected.npz", **arrays)


if __name__ == "__main__":
    main()
