"""Wrote this folder's files, with the release 303b41c. `expected.pt` has what that then did.

Run as `python -m tests.poptorch.version_1.make`.
"""

import functools
import lzma
import tempfile
from pathlib import Path

import torch
from torch import nn

import ipukeras as ik
from ipukeras import popart, poptorch
from tests.poptorch.version_1 import networks

HERE = Path(__file__).parent
SCRIPT = """
class Local(nn.Linear):
    def forward(self, x, y):
        return nn.functional.mse_loss(self.squash(super().forward(x)), y)
model = Local(3, 2)
model.squash = lambda x: x.tanh()
"""
expected = {}


def plain(value):
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    return [plain(item) for item in (value.values() if isinstance(value, dict) else value)]


def record_in(target, name, executor, *args, keeps_state=True, export_model=True, **kwargs):
    """Saves after one call, and records the next."""
    executor(*args, **kwargs)
    state = {key: value.clone() for key, value in executor.state_dict().items()}
    with tempfile.TemporaryDirectory() as folder:
        executor.save(folder, export_model)
        data = Path(folder, "model.poptorch").read_bytes()
    (target / f"{name}.poptorch.xz").write_bytes(lzma.compress(data))
    expected[name] = {"args": args, "kwargs": kwargs, "output": plain(executor(*args, **kwargs))}
    if keeps_state:
        expected[name] |= {"saved": state, "next": dict(executor.state_dict())}


def compressible(module):
    """Weights that repeat, so that a large network makes a small file."""
    for weight in module.parameters():
        values = torch.randn(61) / weight[0].numel() ** 0.5
        weight.data = (
            values.repeat(weight.numel() // 61 + 1)[: weight.numel()].view_as(weight).clone()
        )
    return module.eval()


def main(target=HERE):
    record = functools.partial(record_in, target)
    torch.manual_seed(0)
    x, y, labels = torch.randn(24, 3), torch.randn(24, 2), torch.randint(4, (24,))

    def layers():
        return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.GELU(), nn.Linear(4, 2))

    options = poptorch.Options().deviceIterations(2)
    record("inference", poptorch.inferenceModel(layers().eval(), options), x)
    executor = poptorch.inferenceModel(layers().eval(), options)
    record("inference_without_model", executor, x, export_model=False)
    record("recurrent", poptorch.inferenceModel(nn.LSTM(3, 2).half()), x[:2].half())

    options = poptorch.Options().deviceIterations(2).randomSeed(5).modelName("mine")
    options.Training.gradientAccumulation(3).accumulationReductionType(poptorch.ReductionType.Sum)
    options.outputMode(poptorch.OutputMode.All).anchorTensor("bias", "Gradient___mix.bias")
    stages = poptorch.Stage("mix", "last").ipu(1)
    options.setExecutionStrategy(poptorch.PipelinedExecution(stages))
    options.setAvailableMemoryProportion({"IPU0": 0.3}).Precision.setPartialsType(torch.half)
    options.TensorLocations.setOptimizerLocation(
        poptorch.TensorLocationSettings().useOnChipStorage()
    )
    options._Popart.set("autoRecomputation", popart.RecomputationType.NoRecompute)
    options.logDir("logs").enableExecutableCaching("cache").enableExecutableCaching(None)
    for name, export_model in (("training", True), ("training_without_model", False)):
        model = networks.Classifier()
        weights = list(model.parameters())
        groups = [{"params": weights[:2], "lr": 0.05}, {"params": weights[2:]}]
        optimizer = poptorch.optim.AdamW(groups, lr=0.01, loss_scaling=4.0, max_grad_norm=0.5)
        executor = poptorch.trainingModel(model, options, optimizer)
        record(name, executor, x, labels, export_model=export_model)
        expected[name]["scale"] = model.scale.clone()

    optimizers = {
        "torch_sgd": lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9),
        "torch_rmsprop": lambda weights: torch.optim.RMSprop(weights, momentum=0.5, centered=True),
        "lamb": lambda weights: poptorch.optim.LAMB(weights, 0.1, max_weight_norm=0.5),
    }
    for name, make in optimizers.items():
        model = layers()
        executor = poptorch.trainingModelWithLoss(
            model, nn.MSELoss(), None, make(model.parameters())
        )
        record(name, executor, x, y)

    phases = poptorch.SerialPhasedExecution(["a"], ["b"]).useSeparateBackwardPhase()
    options = poptorch.Options().replicationFactor(2).setExecutionStrategy(phases)
    executor = poptorch.inferenceModel(networks.Grouped(), options)
    one_each = poptorch.VariableRetrievalMode.OnePerGroup
    executor.weight.replicaGrouping(poptorch.CommGroupType.NoGrouping, 0, one_each)
    record("grouped", executor, {"x": x, "pair": (y[:, 0].clone(), "text")}, factor=2.0)

    scope = {"__name__": "script", "nn": nn}
    exec(compile(SCRIPT, "script.py", "exec"), scope)
    record("pickled_code", poptorch.trainingModel(scope["model"]), x, y)

    images = torch.rand(1, 3, 32, 32)
    yolo = ik.applications.YOLOv4P5(classes=1, variant="nano").module
    record("yolo", poptorch.inferenceModel(compressible(yolo)), images, keeps_state=False)
    resnet = ik.applications.ResNet(18, classes=3).module
    record("resnet", poptorch.inferenceModel(compressible(resnet)), images, keeps_state=False)

    import transformers

    sizes = {
        "hidden_size": 4,
        "intermediate_size": 4,
        "vocab_size": 9,
        "max_position_embeddings": 4,
    }
    config = transformers.BertConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
    bert = transformers.BertForSequenceClassification(config).eval()
    record("bert", poptorch.inferenceModel(bert), torch.tensor([[1, 5, 2]]), keeps_state=False)
    torch.save(expected, target / "expected.pt")


if __name__ == "__main__":
    main()
