import copy
import dataclasses
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from torch import nn

import ipukeras as ik
from ipukeras.export import export_module
from tests.support.onnx_graphs import floats, initializers, runtime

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

    stored = {k: v for k, v in initializers(onnx.load(path)).items() if v.dtype == np.float32}
    state = {k: v.numpy() for k, v in exact.state_dict().items() if v.is_floating_point()}
    np.testing.assert_equal(stored, {name: state[name] for name in state.keys() - {"mean"}})
    assert b"test_export" not in path.read_bytes()


@pytest.mark.parametrize(
    "options, tolerance",
    [
        ({"precision": "mixed_float16"}, 5e-3),
        ({"precision": "mixed_bfloat16", "recompute": ["head"]}, 3e-2),
        ({"precision": "float16", "micro_batch_size": 3}, 5e-3),
    ],
    ids=["mixed_float16", "mixed_bfloat16", "float16"],
)
def test_the_file_computes_in_float32_and_training_goes_on(tmp_path, options, tolerance):
    model, x = trained(Network(), **options), floats(5, 3, 6, 6)
    model.export(tmp_path / "model.pt2", x)
    found = torch.export.load(tmp_path / "model.pt2").module()(torch.tensor(x)).detach()
    torch.testing.assert_close(found, copy.deepcopy(model.module).float().eval()(torch.tensor(x)))
    np.testing.assert_allclose(found, model.predict(x, verbose=0), atol=tolerance)
    model.fit(x, np.arange(5) % 3, epochs=5, verbose=0)
    assert np.abs(model.predict(x, verbose=0) - found.numpy()).max() > 2 * tolerance


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.tolist(),
        lambda x: x[::-1].astype(">f8"),
        lambda x: pd.DataFrame({"size": x[:, 0], "is_red": x[:, 1] > 0}),
        lambda x: [(row, 0) for row in x],
        lambda x: torch.utils.data.DataLoader([(row, 0) for row in x], batch_size=1),
    ],
    ids=["lists", "odd_array", "data_frame", "data_set", "loader"],
)
def test_x_takes_the_forms_that_predict_does(tmp_path, form):
    model, x = ik.Model(nn.Linear(2, 3)), floats(5, 2)
    model.export(tmp_path / "model.pt2", form(x))
    found = torch.export.load(tmp_path / "model.pt2").module()(torch.tensor(x)).detach()
    np.testing.assert_allclose(found, model.predict(x, verbose=0), atol=1e-6)


def test_export_during_and_after_a_pipelined_fit_has_the_trained_weights(tmp_path):
    x, y = floats(8, 3, 6, 6), np.arange(8) % 3
    module = Network()
    module.head[0].p = 0.0
    plain, pipelined = ik.Model(copy.deepcopy(module)), ik.Model(module)
    options = {"learning_rate": 0.5, "micro_batch_size": 2, "jit_compile": False}
    plain.compile("sgd", "crossentropy", **options)
    pipelined.compile("sgd", "crossentropy", pipeline=["head"], recompute=["stem"], **options)
    exporter = ik.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, _: pipelined.export(tmp_path / f"{batch}.pt2", x)
    )
    pipelined.fit(x, y, batch_size=4, shuffle=False, verbose=0, callbacks=[exporter])
    pipelined.export(tmp_path / "model.onnx", x)
    for batch, rows in enumerate([slice(4), slice(4, 8)]):
        plain.train_on_batch(x[rows], y[rows])
        served = torch.export.load(tmp_path / f"{batch}.pt2").module()
        expected = plain.predict(x, verbose=0)
        np.testing.assert_allclose(served(torch.tensor(x)).detach(), expected, atol=1e-5)
    (found,) = runtime(tmp_path / "model.onnx").run(None, {"images": x})
    np.testing.assert_allclose(found, expected, atol=1e-5)
    np.testing.assert_allclose(found, pipelined.predict(x, verbose=0), atol=1e-5)


class Labelled(nn.Linear):
    def forward(self, features, labels=None):
        logits = super().forward(features)
        loss = None if labels is None else nn.functional.cross_entropy(logits, labels)
        return {"loss": loss, "logits": logits, "features": features}


class Conditional(nn.Embedding):
    def forward(self, features, labels=None):
        return features if labels is None else features + super().forward(labels)


def test_labels_are_an_input_unless_they_are_for_a_loss(tmp_path):
    x = {"features": torch.randn(3, 2), "labels": torch.tensor([0, 1, 1])}
    ik.Model(Labelled(2, 2)).export(tmp_path / "model.onnx", x)
    session = runtime(tmp_path / "model.onnx")
    assert [end.name for end in session.get_inputs()] == ["features"]
    assert [end.name for end in session.get_outputs()] == ["logits", "features_output"]
    module = Conditional(2, 2)
    ik.Model(module).export(tmp_path / "model.pt2", x)
    torch.testing.assert_close(torch.export.load(tmp_path / "model.pt2").module()(**x), module(**x))


@pytest.mark.filterwarnings("error::UserWarning")
def test_weights_that_are_views_are_stored_alone(tmp_path):
    module, pool = nn.Linear(4, 3), torch.randn(10**6)
    module.weight.data, module.bias.data = pool[10:22].view(4, 3).T, pool[40:43]
    x = torch.randn(5, 4)
    export_module(module, tmp_path / "model.pt2", x)
    assert (tmp_path / "model.pt2").stat().st_size < 10**5
    torch.testing.assert_close(torch.export.load(tmp_path / "model.pt2").module()(x), module(x))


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
    assert not (module._forward_hooks or nn.modules.module._global_buffer_registration_hooks)


def test_an_operator_that_onnx_lacks_is_named(tmp_path):
    with pytest.raises(RuntimeError, match=r"(?s)as ONNX: .*bessel_j0.*\.pt2"):
        export_module(Function(torch.special.bessel_j0), tmp_path / "model.onnx", floats(2, 2))
    assert not list(tmp_path.iterdir())


def test_a_link_stays_a_link(tmp_path):
    (tmp_path / "first.pt2").write_bytes(b"old")
    (tmp_path / "latest.pt2").symlink_to("first.pt2")
    export_module(nn.Linear(2, 2), tmp_path / "latest.pt2", floats(2, 2))
    assert (tmp_path / "latest.pt2").is_symlink()
    assert zipfile.is_zipfile(tmp_path / "first.pt2")


def test_lazy_layers_are_not_given_weights_by_an_export(tmp_path):
    with pytest.raises(ValueError, match="lazy layers"):
        export_module(nn.LazyLinear(2), tmp_path / "model.pt2", floats(2, 2))


@pytest.mark.parametrize(
    "name, x, error, message",
    [
        ("model.pt", floats(2, 2), ValueError, r"model\.pt' must end in \.pt2 or \.onnx"),
        ("folder.onnx", floats(2, 2), IsADirectoryError, "is a folder"),
        ("model.pt2", floats(0, 2), ValueError, "no rows"),
        ("model.pt2", "text", TypeError, "x is str"),
        ("model.pt2", ["some", "text"], TypeError, "Tokenise, pad or resize"),
        ("model.pt2", [[1.0], [1.0, 2.0], [3.0]], TypeError, "rows of different shapes"),
        ("model.pt2", (floats(2, 2), floats(3, 2)), ValueError, "differ in length"),
        ("model.pt2", floats(2, 2), ValueError, "returns no tensor"),
    ],
)
def test_mistakes(tmp_path, name, x, error, message):
    (tmp_path / "folder.onnx").mkdir()
    with pytest.raises(error, match=message):
        export_module(Function(lambda x: "label"), tmp_path / name, x)


class Centred(nn.Linear):
    def forward(self, userAge):
        return super().forward(userAge - self.origin)


def test_files_hold_no_source_paths_or_rows_and_keep_the_inputs_names(tmp_path):
    import onnx

    rows, module = torch.randn(50, 4), Centred(4, 3)
    module.origin = rows[0]
    for name in ("model.pt2", "model.onnx"):
        ik.Model(module).export(tmp_path / name, rows[1:3])
        content = (tmp_path / name).read_bytes()
        secrets = [b"test_export.py", b"site-packages", b"- self.origin", rows[7].numpy().tobytes()]
        assert [each for each in secrets if each in content] == []
    assert [each.name for each in onnx.load(tmp_path / name).graph.input] == ["userAge"]


def test_the_module_itself_is_not_called(tmp_path):
    class Counting(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    module = Counting(3, 2)
    export_module(module, tmp_path / "model.pt2", torch.randn(4, 3))
    assert module.calls == 0 and module.training and not module._forward_hooks


def test_a_layer_that_merges_its_weights_in_eval_mode_is_exported_and_left_whole(tmp_path):
    class Merging(nn.Linear):
        is_merged = False

        def train(self, mode=True):
            if mode == self.is_merged:
                self.weight.data += -1 if mode else 1
                self.is_merged = not mode
            return super().train(mode)

        def forward(self, x):
            return super().forward(x) + (0 if self.is_merged else x.sum(1, keepdim=True))

    module, x = nn.Sequential(Merging(3, 2)), torch.randn(4, 3)
    expected = module(x)
    export_module(module, tmp_path / "model.pt2", x)
    torch.testing.assert_close(torch.export.load(tmp_path / "model.pt2").module()(x), expected)
    torch.testing.assert_close(module(x), expected)
