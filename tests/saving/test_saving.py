import collections
import hashlib
import io
import os
import random
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim import lr_scheduler

import ipukeras as ik
from ipukeras.saving import formats, plain, streaming
from tests.support.files import (
    arrays,
    assert_same,
    compiled,
    events,
    files_limited_to,
    fit,
    network,
    state,
)

VERSION_1 = Path(__file__).parent / "version_1"
WRITERS = ["save", "save_weights"]


def with_objects():
    module = network()
    groups = [{"params": module[4].parameters(), "lr": 0.1}, {"params": module[0].parameters()}]
    optimizer = torch.optim.SGD(groups, 0.01, momentum=0.9)
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0]), label_smoothing=0.1)
    scheduler = lr_scheduler.MultiStepLR(optimizer, [3, 7])
    return compiled(module, optimizer, loss, learning_rate=scheduler, recompute=[nn.Linear])


def partly_frozen():
    model = compiled(optimizer=ik.optimizers.LAMB, learning_rate=ik.schedules.CosineDecay(0.1, 9))
    model.freeze("0", "1")
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda: compiled(optimizer="adamw", clip_norm=0.5, micro_batch_size=5),
        lambda: compiled(precision="float16"),
        with_objects,
        partly_frozen,
    ],
)
def test_a_loaded_model_trains_on_as_the_saved_one_does(make):
    model = make()
    fit(model, epochs=1, batch_size=10)
    model.save("model.pt")
    loaded = ik.load_model("model.pt", network(7))
    assert loaded.history.history == model.history.history
    histories = [fit(each, epochs=2, batch_size=10).history for each in (model, loaded)]
    assert histories[0] == histories[1]
    assert_same(state(loaded), state(model))


def test_plain_torch_opens_both_files():
    model = compiled(recompute=["0"], precision="mixed_bfloat16")
    fit(model, epochs=2)
    model.save("model.pt")
    model.save_weights("weights.safetensors")
    archive = torch.load("model.pt", weights_only=True)
    assert (archive["format_version"], archive["epoch"]) == (3, 2)
    for stored in (archive["model_state_dict"], safetensors.torch.load_file("weights.safetensors")):
        bare = network(7)
        bare.load_state_dict(stored, strict=True)
        assert_same(bare.state_dict(), state(model))
    torch.optim.Adam(bare.parameters()).load_state_dict(archive["optimizer_state_dict"])
    assert zipfile.ZipFile("model.pt").testzip() is None


def test_a_mesh_checkpoints_what_one_process_does():
    def run(name, **options):
        module = network()
        module[3].p = 0.0  # a pipeline draws other masks
        model = compiled(module, "sgd", learning_rate=0.1, micro_batch_size=4, **options)
        callbacks = [
            ik.callbacks.WeightAveraging(0.5, update_freq=2),
            ik.callbacks.ModelCheckpoint(f"{name}.pt", save_freq=3),
            ik.callbacks.TensorBoard(name, histogram_freq=1),
        ]
        history = fit(model, *callbacks, epochs=2, data=arrays(32), validation_data=arrays(8, 2))
        bare = network(7)
        bare.load_state_dict(torch.load(f"{name}.pt")["model_state_dict"], strict=True)
        return bare.state_dict(), state(model), history.history

    on_a_mesh = run("mesh", replicas=2, pipeline=["3"], recompute=["0"])
    torch.testing.assert_close(on_a_mesh, run("alone"), rtol=1e-4, atol=1e-5)
    assert events("mesh/train").Tags() == events("alone/train").Tags()
    assert ik.load_model("mesh.pt", network())._state.setup.plan.stages == 1


@pytest.mark.parametrize("wrap", [lambda m: torch.compile(m, backend="eager"), nn.DataParallel])
def test_wrappers_leave_no_prefix(wrap):
    wrapped = ik.Model(wrap(network()))
    wrapped.save("model.pt")
    network(7).load_state_dict(torch.load("model.pt")["model_state_dict"], strict=True)
    ik.Model(other := network(7)).save_weights("other")
    wrapped.load_weights("other")
    assert_same(list(state(wrapped).values()), list(other.state_dict().values()))


@pytest.mark.parametrize(
    "prefix", ["", "module.", "_orig_mod.", "_orig_mod.module.", "module._orig_mod."]
)
@pytest.mark.parametrize("form", ["dict", "old dict", "checkpoint", "safetensors"])
def test_other_programs_weights_load(prefix, form):
    expected = network(7).state_dict()
    stored = {prefix + name: value for name, value in expected.items()}
    if form == "safetensors":
        safetensors.torch.save_file(stored, "file")
    else:
        content = {"state_dict": stored, "epoch": 3} if form == "checkpoint" else stored
        torch.save(content, "file", _use_new_zipfile_serialization=form != "old dict")
    model = ik.Model(network())
    model.load_weights("file")
    assert_same(state(model), expected)


def test_a_layer_may_be_called_module():
    def make(seed):
        return ik.Model(nn.ModuleDict({"module": network(seed), "head": nn.Linear(3, 3)}))

    (first := make(0)).save("model.pt")
    (second := make(1)).load_weights("model.pt")
    assert_same(state(second), state(first))


def test_tied_weights_stay_tied():
    def make():
        module = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
        module[1].weight = module[0].weight
        return module

    source = make()
    ik.Model(source).save_weights("ours")
    make().load_state_dict(safetensors.torch.load_file("ours"), strict=True)
    safetensors.torch.save_model(source, "with one name")
    for file in ("ours", "with one name"):
        ik.Model(module := make()).load_weights(file)
        assert module[1].weight is module[0].weight
        assert_same(module[0].weight, source[0].weight)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(("saved", "loaded"), [("float16", "float32"), ("float32", "bfloat16")])
def test_weights_load_under_another_precision(writer, saved, loaded):
    first, second = compiled(precision=saved), compiled(network(7), precision=loaded)
    getattr(first, writer)("file")
    second.load_weights("file")
    weight = second.module[0].weight
    assert weight.dtype is getattr(torch, loaded)
    assert_same(weight, first.module[0].weight.to(weight.dtype))


def test_mismatches_are_listed_and_nothing_is_loaded():
    stored = network(7).state_dict()
    stored |= {"extra": stored.pop("0.bias"), "4.weight": torch.zeros(5, 8)}
    torch.save(stored, "file")
    model = ik.Model(network())
    before = state(model)
    message = r"(?s)missing \(1\): 0.bias.*unexpected \(1\): extra.*4.weight is \(5, 8\).*\(3, 8\)"
    with pytest.raises(ValueError, match=message):
        model.load_weights("file")
    assert_same(state(model), before)
    with pytest.warns(UserWarning, match=message):
        model.load_weights("file", skip_mismatch=True)
    kept = {name: before[name] for name in ("0.bias", "4.weight")}
    assert_same(state(model), network(7).state_dict() | kept)
    with pytest.raises(ValueError, match="do not fit"):
        ik.Model(nn.Linear(2, 2)).load_weights("file", skip_mismatch=True)


def test_functions_need_a_new_compile():
    model = compiled(loss=lambda output, target: nn.functional.cross_entropy(output, target))
    model.save("model.pt")
    with pytest.warns(UserWarning, match="loss=<lambda>.*call compile"):
        loaded = ik.load_model("model.pt", network(7))
    x, y = arrays()
    assert_same(loaded.predict(x, verbose=0), model.predict(x, verbose=0))
    with pytest.raises(RuntimeError, match="compile"):
        loaded.evaluate(x, y)


def test_load_model_says_what_it_needs():
    ik.Model(network()).save("model.pt")
    ik.Model(network()).save_weights("weights")
    with pytest.raises(ValueError, match=r"load_model\(path, module\)"):
        ik.load_model("model.pt")
    with pytest.raises(ValueError, match="load_weights"):
        ik.load_model("weights", network())
    with pytest.raises(ValueError, match="do not fit"):
        ik.load_model("model.pt", nn.Linear(2, 2))


@pytest.mark.parametrize("writer", WRITERS)
def test_any_flipped_bit_or_cut_is_refused(writer):
    model = ik.Model(nn.Linear(3, 2))
    getattr(model, writer)("sound")
    sound, generator = Path("sound").read_bytes(), random.Random(0)
    size = len(sound)
    places = {*range(min(size, 260)), *range(size - 120, size), *generator.sample(range(size), 200)}
    damaged = [sound[:cut] for cut in (0, 1, 8, 9, size // 2, size - 81, size - 80, size - 1)]
    for place in places:
        flipped = sound[place] ^ (1 << generator.randrange(8))
        damaged.append(sound[:place] + bytes([flipped]) + sound[place + 1 :])
    for content in damaged:
        Path("bad.file").write_bytes(content)
        with pytest.raises(ValueError, match=r"bad\.file is damaged"):
            model.load_weights("bad.file")


def test_a_flipped_bit_in_a_plain_state_dict_is_refused():
    module = network()
    torch.save(module.state_dict(), "file")
    content = bytearray(Path("file").read_bytes())
    content[content.index(module[0].weight.detach().numpy().tobytes())] ^= 1
    Path("file").write_bytes(content)
    with pytest.raises(ValueError, match=r"file is damaged.*CRC"):
        ik.Model(module).load_weights("file")


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("content", [MakesAFolder(), nn.Linear(2, 2)])
def test_pickled_code_is_refused(content):
    torch.save({"format_version": 1, "model_state_dict": content}, "file.pt")
    for load in (ik.Model(network()).load_weights, ik.load_model):
        with pytest.raises(ValueError, match=r"file\.pt is refused.*could run code"):
            load("file.pt")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\x89HDF\r\n\x1a\n" + bytes(20), "HDF5"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (b"<!DOCTYPE html>", "neither"),
        ((10**6).to_bytes(8, "little") + b'{"a":' + b"[" * 10**6, "header"),
    ],
    ids=["keras", "pointer", "page", "nested"],
)
def test_other_files_are_named_for_what_they_are(content, cause):
    Path("file").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        ik.Model(network()).load_weights("file")


def test_a_newer_format_is_refused(monkeypatch):
    model = compiled()
    with monkeypatch.context() as patch:
        patch.setattr("ipukeras.saving.migrations.VERSION", 9)
        patch.setattr("ipukeras.saving.formats.WEIGHTS_VERSION", 9)
        model.save("model.pt")
        model.save_weights("weights")
    for load, file in [
        (ik.load_model, "model.pt"),
        (model.load_weights, "model.pt"),
        (model.load_weights, "weights"),
    ]:
        with pytest.raises(ValueError, match=r"format version 9.*Upgrade ipukeras"):
            load(file)


def test_files_of_version_1_still_open():
    """These files are never written again: every release must read them as they are."""
    expected = torch.load(VERSION_1 / "model.pt")
    loaded = ik.load_model(VERSION_1 / "model.pt", network(7))
    assert_same(state(loaded), expected["model_state_dict"])
    assert_same(loaded.optimizer.state_dict()["state"], expected["optimizer_state_dict"]["state"])
    assert loaded.evaluate(*arrays(), verbose=0) == pytest.approx([0.9279682, 22 / 37], rel=1e-5)
    fit(loaded, epochs=1)
    assert loaded.learning_rate == ik.schedules.CosineDecay(0.05, 20)(15)
    (model := ik.Model(network(7))).load_weights(VERSION_1 / "weights.safetensors")
    assert_same(state(model), expected["model_state_dict"])


@pytest.mark.parametrize("has_threads", [True, False])
@pytest.mark.parametrize("piece", [3, 64, 2**21])
def test_an_archive_is_torchs_zip_with_the_hash_of_its_bytes(piece, has_threads, monkeypatch):
    monkeypatch.setattr(streaming, "_PIECE", piece)
    if not has_threads:  # as while Python exits
        (ended := ThreadPoolExecutor(1)).shutdown()
        monkeypatch.setattr(formats, "ThreadPoolExecutor", lambda _: ended)
    content, expected = {"a": torch.randn(7, 31), "b": torch.zeros(0), "c": "text"}, io.BytesIO()
    formats.write_archive(Path("file"), content)
    torch.save(content, expected)
    start = expected.getvalue()[:-2] + b"\x50\x00ipukeras sha256 "
    assert Path("file").read_bytes() == start + hashlib.sha256(start).hexdigest().encode()


@pytest.mark.parametrize("writer", WRITERS)
def test_a_full_disk_leaves_the_earlier_file_and_no_litter(writer):
    first, second = (ik.Model(nn.Linear(1000, 1000)) for _ in range(2))
    getattr(first, writer)("file")
    earlier = Path("file").read_bytes()
    with (
        pytest.raises(OSError, match="Cannot write file: File too large"),
        files_limited_to(2 * 10**6),
    ):
        getattr(second, writer)("file")
    assert (os.listdir(), Path("file").read_bytes()) == (["file"], earlier)
    getattr(second, writer)("file")
    first.load_weights("file")
    assert_same(state(first), state(second))


@pytest.mark.parametrize("writer", WRITERS)
def test_destinations(writer):
    write = getattr(ik.Model(network()), writer)
    write("new/folder/file")
    Path("plain").touch()
    assert os.stat("new/folder/file").st_mode == os.stat("plain").st_mode
    os.chmod("plain", 0o600)
    os.symlink("plain", "link")
    write("link")
    assert Path("link").is_symlink() and os.stat("plain").st_size
    assert os.stat("plain").st_mode & 0o777 == 0o600
    os.mkfifo("pipe")
    for path, cause in [("new", "is a folder"), ("plain/file", "is a file"), ("pipe", "ordinary")]:
        with pytest.raises(OSError, match=cause):
            write(path)
    with pytest.raises(FileExistsError):
        write("plain", overwrite=False)


def test_save_refuses_the_names_of_other_formats():
    with pytest.raises(ValueError, match="save_weights"):
        compiled().save("model.safetensors")


def test_plain_state_comes_back_as_it_was():
    given = {
        "numbers": [1, 2**100, 1.5, 1j, True, None, np.float32(0.5), np.int64(3)],
        "text": ("é", b"\xff", b"", np.str_("a")),
        (1, 2): {3, 4},
        "counter": collections.Counter("aab"),
    }
    array = np.arange(6, dtype=np.uint32).reshape(2, 3).T
    torch.save(plain.storable([given, array], "state"), "file")
    back, array_back = plain.restored(torch.load("file", weights_only=True))
    assert back == given
    np.testing.assert_array_equal(array_back, array, strict=True)
    endless = []
    endless.append(endless)
    with pytest.raises(ValueError, match="nested more than 50"):
        plain.storable(endless, "state")
