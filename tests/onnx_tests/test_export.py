import copy
import dataclasses
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import ipukeras as ik
from ipukeras.export import export_module
from tests.onnx_tests.support import floats, runtime

# Stands for a server: it refuses to import what the model was written with.
SERVER = """
import sys
sys.modules.update(ipukeras=None, transformers=None, tests=None)
import torch
module = torch.export.load("model.pt2").module()
torch.save([module(batch) for batch in torch.load("batches.pt")], "outputs.pt")
"""


@dataclasses.dataclass
class Prediction:
    logits: torch.Tensor
    features: torch.Tensor
    unused: None = None


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.1, 0.2, 0.3]))
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
        self.head = nn.Sequential(nn.Dropout(0.5), nn.Linear(4, 3))

    def forward(self, images):
        return self.head(self.stem(images - self.mean.view(3, 1, 1)).mean((2, 3)))


class TwoOutputs(Network):
    def forward(self, images):
        return Prediction(super().forward(images), images.mean((2, 3)))


def trained(module, **options):
    model = ik.Model(module)
    model.compile("adam", "crossentropy", learning_rate=0.05, jit_compile=False, **options)
    model.fit(floats(8, 3, 6, 6), np.arange(8) % 3, batch_size=4, verbose=0)
    return model


def test_pt2_runs_in_a_process_without_ipukeras(tmp_path):
    module = TwoOutputs()
    module.load_state_dict(trained(Network(), recompute=["stem"]).module.state_dict())
    model = ik.Model(module)
    model.export(tmp_path / "model.pt2", floats(1, 3, 6, 6))
    batches = [torch.randn(rows, 3, 6, 6) for rows in (1, 5)]
    torch.save(batches, tmp_path / "batches.pt")
    subprocess.run([sys.executable, "-c", SERVER], cwd=tmp_path, check=True)
    for batch, found in zip(batches, torch.load(tmp_path / "outputs.pt"), strict=True):
        expected = model.predict(batch, verbose=0)
        assert list(found) == ["logits", "features"]
        np.testing.assert_allclose(found["logits"].detach(), expected.logits, atol=1e-6)


def test_onnx_after_training_in_16_bits_matches_predict(tmp_path):
    model = trained(Network(), precision="bfloat16", recompute=["stem"], micro_batch_size=2)
    before = copy.deepcopy(model.module.state_dict())
    path = tmp_path / "new folder/model.onnx"
    model.export(path, floats(3, 3, 6, 6).astype(np.float64))
    assert [file.name for file in path.parent.iterdir()] == ["model.onnx"]
    torch.testing.assert_close(model.module.state_dict(), before, rtol=0, atol=0)

    session, exact = runtime(path), copy.deepcopy(model.module).float().eval()
    ends = [(end.name, end.shape) for end in session.get_inputs() + session.get_outputs()]
    assert ends == [("images", ["batch", 3, 6, 6]), ("output", ["batch", 3])]
    for rows in (1, 7):
        x = floats(rows, 3, 6, 6)
        (found,) = session.run(None, {"images": x})
        np.testing.assert_allclose(found, exact(torch.tensor(x)).detach(), atol=1e-5)
        np.testing.assert_allclose(found, model.predict(x, verbose=0), atol=0.03)

    weights = [t.name for t in onnx.load(path).graph.initializer if t.data_type == t.FLOAT]
    assert sorted(weights) == ["head.1.bias", "head.1.weight", "stem.0.bias", "stem.0.weight"]
    assert b"test_export" not in path.read_bytes()


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.out = nn.Embedding(9, 4), nn.Linear(4, 9)
        self.out.weight = self.table.weight

    def forward(self, ids, offset, scale=1.0):
        return self.out(self.table(ids) + offset) * scale, {"ids": ids + 1}


@pytest.mark.parametrize("as_mapping", [False, True], ids=["tuple", "mapping"])
def test_several_inputs_nested_outputs_and_tied_half_weights(tmp_path, as_mapping):
    module = Pair().half()
    example = {"offset": np.full((3, 4), 1234.5, np.float32), "ids": np.arange(3), "scale": 2.0}
    x = example if as_mapping else (example["ids"], example["offset"], 2.0)
    export_module(module, tmp_path / "pair.PT2", x)
    assert module.out.weight is module.table.weight
    assert module.out.weight.dtype == torch.float16
    with (tmp_path / "pair.PT2").open("rb") as file:
        served = torch.export.load(file).module()
    ids, offset = torch.arange(5), torch.randn(5, 4)
    found = served(ids=ids, offset=offset, scale=2.0) if as_mapping else served(ids, offset, 2.0)
    torch.testing.assert_close(found, module.float()(ids, offset, 2.0))
    with zipfile.ZipFile(tmp_path / "pair.PT2") as archive:
        stored = b"".join(map(archive.read, archive.namelist()))
    assert np.float32(1234.5).tobytes() not in stored


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.frozen, self.live = function, nn.Dropout().eval(), nn.Dropout()

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x.reshape(len(x), -1),
        lambda x: x if x.shape[0] < 5 else -x,
    ],
    ids=["values", "len", "rows"],
)
def test_a_failed_export_says_why_and_changes_nothing(tmp_path, function):
    module = Function(function)
    (tmp_path / "model.pt2").write_bytes(b"old")
    with pytest.raises(RuntimeError, match="Function cannot be exported with a free batch axis"):
        export_module(module, tmp_path / "model.pt2", floats(3, 2))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
    assert (module.training, module.frozen.training, module.live.training) == (True, False, True)
    assert not module._forward_hooks


@pytest.mark.parametrize(
    "name, x, error, message",
    [
        ("model.pt", floats(2, 2), ValueError, r"model\.pt' must end in \.pt2 or \.onnx"),
        ("folder.onnx", floats(2, 2), IsADirectoryError, "is a folder"),
        ("model.pt2", floats(0, 2), ValueError, "no rows"),
        ("model.pt2", "text", TypeError, "str that holds no array"),
        ("model.pt2", (floats(2, 2), floats(3, 2)), ValueError, r"\[2, 3\] rows"),
        ("model.pt2", floats(2, 2), ValueError, "returns no tensor"),
    ],
)
def test_mistakes(tmp_path, name, x, error, message):
    (tmp_path / "folder.onnx").mkdir()
    with pytest.raises(error, match=message):
        export_module(Function(lambda x: "label"), tmp_path / name, x)
