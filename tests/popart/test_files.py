"""Models that cannot be loaded are refused by name, and a failed write loses nothing."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from ipukeras import popart
from ipukeras.popart import files
from tests.support.onnx_graphs import (
    classifier,
    floats,
    inference_session,
    initializers,
    ints,
    make_model,
    run,
    runtime,
)

X, WEIGHT = floats(2, 20), floats(20, 20)


def product():
    return make_model(
        [helper.make_node("MatMul", ["x", "w"], ["y"])], {"x": X}, ["y"], {"w": WEIGHT}
    )


def with_external_weight(folder, location):
    model = product()
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    model.graph.initializer[0].ClearField("raw_data")
    folder.mkdir(exist_ok=True)
    (folder / "net.onnx").write_bytes(model.SerializeToString())
    return folder / "net.onnx"


def refused(model, pattern):
    with pytest.raises(popart.popart_exception, match=pattern):
        inference_session(model)


def test_all_unsupported_operators_are_listed_in_one_error(tmp_path):
    nodes = [
        helper.make_node("Det", ["x"], ["a"]),
        helper.make_node("Relu", ["x"], ["b"]),
        helper.make_node("NonZero", ["x"], ["c"]),
        helper.make_node("NonZero", ["b"], ["d"]),
        helper.make_node("Relu", ["x"], ["e"], domain="com.example"),
        helper.make_node("Dropout", ["x"], ["f"], seed=3),
        helper.make_node("Pad", ["x", "p"], ["g"], mode="reflect"),
        helper.make_node("MaxPool", ["x"], ["h", "indices"], kernel_shape=[1]),
    ]
    onnx.save(make_model(nodes, {"x": X}, ["a"]), tmp_path / "net.onnx")
    with pytest.raises(popart.popart_exception) as caught:
        inference_session(tmp_path / "net.onnx")
    listing = "Dropout with attribute seed (1), NonZero (2), com.example.Relu (1)."
    assert listing in str(caught.value)
    assert "net.onnx" in str(caught.value)


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"version https://git-lfs.github.com/spec/v1\n",
        b"PK\x03\x04",
        product().SerializeToString()[:900],
    ],
    ids=["empty", "text", "zip", "truncated"],
)
@pytest.mark.parametrize("load", [inference_session, popart.Builder])
def test_damaged_file(tmp_path, content, load):
    (tmp_path / "net.onnx").write_bytes(content)
    with pytest.raises(popart.popart_exception, match=r"net\.onnx' is damaged, or is not ONNX"):
        load(tmp_path / "net.onnx")


def test_any_changed_byte_loads_or_is_refused():
    original = classifier(2, depth=1, width=2)[0].getModelProto()
    rng, refusals = np.random.default_rng(0), 0
    for position in range(len(original)):
        damaged = bytearray(original)
        damaged[position] ^= 1 << rng.integers(8)
        try:
            inference_session(bytes(damaged))
        except popart.popart_exception:
            refusals += 1
    assert refusals > len(original) / 2


def test_missing_file_and_wrong_kinds_of_argument(tmp_path):
    refused(tmp_path / "absent.onnx", r"absent\.onnx' cannot be read: No such file")
    refused(tmp_path, "cannot be read")
    refused(popart.Builder(), r"getModelProto\(\)")


def test_inconsistent_graphs():
    model = product()
    model.graph.initializer[0].raw_data = WEIGHT.tobytes()[:-4]
    refused(model, "is damaged: tensor 'w'")
    model = product()
    model.graph.node[0].input[1] = "nowhere"
    refused(model, "(?s)not valid ONNX.*nowhere")
    model = product()
    model.graph.initializer[0].dims[:] = [40, 10]
    refused(model, "(?s)not valid ONNX.*MatMul")
    model = product()
    model.graph.initializer[0].data_type = TensorProto.BFLOAT16
    refused(model, "'w' of type BFLOAT16")


def test_the_default_domain_may_be_spelt_out():
    model = product()
    model.graph.node[0].domain = "ai.onnx"
    found = run(inference_session(model, ["y"]), {"x": X})["y"]
    np.testing.assert_allclose(found, X @ WEIGHT, atol=1e-5)


def test_a_shape_that_depends_on_data_is_refused():
    node = helper.make_node("Reshape", ["x", "sizes"], ["y"])
    model = make_model([node], {"x": X, "sizes": ints(4, 10)}, ["y"])
    refused(model, "Reshape node that makes 'y' takes its 'shape' from 'sizes'")


def test_a_huge_constant_is_refused_before_it_is_made():
    node = helper.make_node("ConstantOfShape", ["sizes"], ["y"])
    refused(make_model([node], {}, ["y"], {"sizes": ints(10**6, 10**6)}), "limit of 2 GiB")


def test_external_data_inside_the_folder_is_read_and_written_back(tmp_path):
    path = with_external_weight(tmp_path / "model", "parts/w.bin")
    (tmp_path / "model/parts").mkdir()
    (tmp_path / "model/parts/w.bin").write_bytes(WEIGHT.tobytes())
    session = inference_session(path, ["y"])
    np.testing.assert_allclose(run(session, {"x": X})["y"], X @ WEIGHT, atol=1e-5)
    session.modelToHost(tmp_path / "whole.onnx")
    np.testing.assert_array_equal(initializers((tmp_path / "whole.onnx").read_bytes())["w"], WEIGHT)
    refused(path.read_bytes(), "'w' in 'parts/w.bin'; pass the model's file name")


@pytest.mark.parametrize(
    "location", ["../w.bin", "a/../../w.bin", "{}/w.bin", "link.bin", "up/w.bin"]
)
def test_external_data_outside_the_folder_is_refused(tmp_path, location):
    (tmp_path / "w.bin").write_bytes(WEIGHT.tobytes())
    path = with_external_weight(tmp_path / "model", location.format(tmp_path))
    (tmp_path / "model/link.bin").symlink_to(tmp_path / "w.bin")
    (tmp_path / "model/up").symlink_to(tmp_path)
    refused(path, r"net\.onnx' keeps tensor 'w' in '.*\.bin', which is outside the model's folder")


def test_missing_or_short_external_data(tmp_path):
    path = with_external_weight(tmp_path, "w.bin")
    refused(path, r"'w' in 'w\.bin', which is missing or damaged")
    (tmp_path / "w.bin").write_bytes(WEIGHT.tobytes()[:100])
    refused(path, r"net\.onnx' is damaged: tensor 'w'")


def test_a_model_too_large_for_one_file_gets_a_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 1000)
    inference_session(product(), ["y"]).modelToHost(tmp_path / "net.onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["net.onnx", "net.onnx.data"]
    ours = run(inference_session(tmp_path / "net.onnx", ["y"]), {"x": X})["y"]
    for found in (ours, runtime(tmp_path / "net.onnx").run(None, {"x": X})[0]):
        np.testing.assert_allclose(found, X @ WEIGHT, atol=1e-5)


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "net.onnx").write_bytes(b"old")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(popart.popart_exception, match=r"Cannot write .*net\.onnx: No space"):
        inference_session(product(), ["y"]).modelToHost(tmp_path / "net.onnx")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
