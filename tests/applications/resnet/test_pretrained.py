import json
import urllib.error

import huggingface_hub
import pytest
import torch
import torchvision
from safetensors.torch import save_file

import ipukeras as ik
from ipukeras.applications import ResNet
from ipukeras.applications.image.data.preprocessing import Preprocessing
from ipukeras.applications.resnet.network import build_network
from ipukeras.applications.resnet.pretrained import read_resnet
from tests.applications.resnet import samples


def trained_state(classes=4, norm="batch"):
    state = build_network(18, classes, norm, 32).state_dict()
    return {key: value + 1 + torch.rand(value.shape).to(value) for key, value in state.items()}


def differing(model, state):
    own = model.module.state_dict()
    return {key for key in own if not torch.equal(own[key], state[key])}


@pytest.mark.parametrize("depth", [18, 34, 50, 101, 152])
def test_every_depth_has_torchvisions_tensors(depth):
    with torch.device("meta"):
        ours, theirs = (
            build_network(depth, 1000, "batch", 32),
            torchvision.models.get_model(f"resnet{depth}"),
        )
    shapes = [[(k, v.shape) for k, v in network.state_dict().items()] for network in (ours, theirs)]
    assert shapes[0] == shapes[1]


def test_timm_weights_name_a_real_photograph(hub_model, shared_data):
    model = ResNet(weights=hub_model("timm/resnet18.a1_in1k"))
    assert model.preprocessing == Preprocessing(224, 0.95, "bicubic")
    daisies = sorted((shared_data("flowers") / "val/daisy").iterdir())[:4]
    assert [top[0][0] for top in model.classify(daisies)].count("daisy") >= 3


def test_a_timm_folder_gives_timms_logits_or_is_refused(tmp_path):
    import timm

    def saved(**arguments):
        network = timm.create_model("resnet18", num_classes=3, **arguments)
        network.load_state_dict({k: (v + 0.01).to(v) for k, v in network.state_dict().items()})
        timm.models.save_for_hf(network, tmp_path, model_args=arguments, safe_serialization=True)
        return timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()

    theirs, x = saved(drop_rate=0.1), torch.randn(2, 3, 64, 64)
    torch.testing.assert_close(ResNet(weights=tmp_path).module.eval()(x), theirs(x))
    saved(output_stride=16)
    with pytest.raises(ValueError, match="output_stride=16; use `ipukeras image`"):
        ResNet(weights=tmp_path)


def test_a_transformers_folder_gives_transformers_logits(tmp_path):
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
    theirs = ResNetForImageClassification(
        ResNetConfig(id2label={0: "no", 1: "yes"}, **sizes)
    ).eval()
    theirs.save_pretrained(tmp_path, max_shard_size="20MB")
    recipe = {
        "size": {"shortest_edge": 96},
        "crop_pct": 0.8,
        "resample": 3,
        "image_mean": [0.5] * 3,
    }
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(recipe))
    model, x = ResNet(weights=tmp_path), torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(model.module.eval()(x), theirs(x).logits)
    assert model.class_names == ["no", "yes"]
    assert model.preprocessing == Preprocessing(
        96, 0.8, "bicubic", (0.5,) * 3, (0.5,) * 3, floor_crop=True
    )


@pytest.mark.parametrize(
    ("source", "depth", "expected"),
    [
        ("torchvision", None, torchvision.models.ResNet18_Weights.IMAGENET1K_V1),
        ("torchvision", 50, torchvision.models.ResNet50_Weights.IMAGENET1K_V2),
        (
            "torchvision/resnet50.IMAGENET1K_V1",
            None,
            torchvision.models.ResNet50_Weights.IMAGENET1K_V1,
        ),
    ],
)
def test_torchvision_weights_bring_their_preprocessing(monkeypatch, source, depth, expected):
    monkeypatch.setattr(
        torchvision.models.WeightsEnum, "get_state_dict", lambda self, **_: {"from": self.url}
    )
    found, picture = read_resnet(source, depth), samples.picture((90, 90, 90), size=(301, 250))
    assert found.state == {"from": expected.url} and found.class_names[1] == "goldfish"
    assert torch.equal(found.preprocessing.transform()(picture), expected.transforms()(picture))


@pytest.mark.parametrize("form", ["safetensors", "bare", "checkpoint", "parallel"])
def test_files_as_people_save_them(narrow, tmp_path, form):
    state = trained_state()
    if form == "safetensors":
        save_file(state, tmp_path / "w.safetensors")
    else:
        content = {
            "bare": state,
            "checkpoint": {"epoch": 3, "state_dict": state},
            "parallel": {f"module.{key}": value for key, value in state.items()},
        }
        torch.save(content[form], tmp_path / "w.pth")
    assert not differing(ResNet(weights=tmp_path), state)


def test_timms_settings_are_read_and_a_wrong_one_is_named(narrow, tmp_path):
    save_file(trained_state(2), tmp_path / "model.safetensors")
    recipe = {"input_size": [3, 96, 96], "crop_pct": 1, "interpolation": "bicubic"}
    recipe |= {"mean": [0.5] * 3, "std": [0.25] * 3}

    def load(names=("cre\u0300me", "tea"), **changed):
        config = {"label_names": names, "pretrained_cfg": recipe | changed}
        (tmp_path / "config.json").write_text(json.dumps(config), "utf-16")
        return ResNet(weights=tmp_path)

    model = load()
    assert model.preprocessing == Preprocessing(96, 1, "bicubic", (0.5,) * 3, (0.25,) * 3)
    assert model.class_names == ["cr\xe8me", "tea"]
    with pytest.raises(ValueError, match=r"config\.json.*crop_fraction='n/a'"):
        load(crop_pct="n/a")
    with pytest.raises(ValueError, match="names 3 classes, but the weights have 2"):
        load(names=list("abc"))


def test_new_classes_replace_the_head_alone(narrow, tmp_path):
    state = trained_state()
    torch.save(state, tmp_path / "w.pt")
    assert differing(ResNet(18, weights=tmp_path / "w.pt", classes=7), state) == {
        "fc.weight",
        "fc.bias",
    }
    assert not differing(ResNet(18, weights=tmp_path / "w.pt", classes=list("abcd")), state)


def test_known_classes_keep_their_rows_in_any_order(narrow, tmp_path):
    first = ResNet(classes=list("abc"), norm="group", groups=4, image_size=16)
    first.save(tmp_path / "model.pt")
    second = ResNet(weights=tmp_path / "model.pt", classes=list("cab"))
    assert torch.equal(second.module.fc.weight, first.module.fc.weight[[2, 0, 1]])
    assert second.module.bn1.num_groups == 4 and second.preprocessing.image_size == 16
    assert not ResNet(weights=tmp_path / "model.pt", classes=list("xyz")).module.fc.weight.any()


def test_wordnet_ids_are_matched_by_name_where_the_model_has_them(narrow, tmp_path):
    ids = [f"n0000000{number}" for number in range(6)]
    first = ResNet(classes=ids[:3], image_size=16)
    first.save(file := tmp_path / "model.pt")
    reordered = ResNet(weights=file, classes=ids[2::-1])
    assert torch.equal(reordered.module.fc.weight, first.module.fc.weight.flip(0))
    assert not ResNet(weights=file, classes=ids[3:]).module.fc.weight.any()


def test_batch_norm_weights_start_a_group_norm_network_with_a_warning(narrow, tmp_path):
    torch.save(state := trained_state(), tmp_path / "w.pt")
    with pytest.warns(UserWarning, match="statistics"):
        assert not differing(ResNet(weights=tmp_path / "w.pt", norm="group"), state)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: {"weight": torch.ones(1)}, "is no ResNet"),
        (lambda state: state | {"conv1.weight": torch.ones(1, 1, 1, 1)}, "conv1.weight"),
        (lambda state: state | {"layer1.0.se.fc1.bias": torch.ones(1)}, "layer1.0.se.fc1.bias"),
        (lambda state: torch.nn.Linear(1, 1), "state dict"),
    ],
)
def test_other_files_are_refused(narrow, tmp_path, change, message):
    torch.save(change(trained_state()), tmp_path / "w.pt")
    with pytest.raises(ValueError, match=message):
        ResNet(weights=tmp_path / "w.pt")


def test_another_depth_is_refused(narrow, tmp_path):
    torch.save(trained_state(), tmp_path / "w.pt")
    with pytest.raises(ValueError, match="is a ResNet-18"):
        ResNet(50, weights=tmp_path / "w.pt")


def test_an_unreachable_hub_says_how_to_give_local_weights(monkeypatch):
    def offline(*args, **options):
        raise urllib.error.URLError("no route")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", offline)
    with pytest.raises(OSError, match="--weights FOLDER"):
        ik.applications.ResNet(weights="someone/resnet18")
    with pytest.raises(OSError, match="--weights FILE"):
        ResNet(weights="torchvision")
    with pytest.raises(FileNotFoundError, match="no file or folder"):
        ResNet(weights="runs/absent.pt")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("ConvNext", {"size": {"shortest_edge": 64}}),
        ("ConvNext", {"size": {"shortest_edge": 384}, "do_normalize": False}),
        ("ViT", {"size": {"height": 48, "width": 48}, "do_rescale": False}),
        ("Bit", {"size": {"shortest_edge": 80}, "crop_size": {"height": 64, "width": 64}}),
    ],
)
def test_pictures_are_prepared_as_transformers_prepares_them(family, settings):
    import transformers
    from PIL import Image

    from ipukeras.applications.image.data.preprocessing import as_transformers_does

    theirs = getattr(transformers, f"{family}ImageProcessor")(**settings)
    pixels = torch.randint(255, (4, 8, 3), dtype=torch.uint8).numpy()
    picture = Image.fromarray(pixels).resize((320, 160), Image.Resampling.BICUBIC)
    wanted = theirs(picture, return_tensors="pt")["pixel_values"][0]
    ours = as_transformers_does(json.loads(theirs.to_json_string())).transform()(picture)
    assert (ours - wanted).abs().mean() < 0.03 * wanted.std()
