"""No writer costs a file that someone has changed, or one that its own file does not replace."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import ipukeras as ik
from ipukeras import callbacks
from tests.applications.bert import samples
from tests.applications.resnet.conftest import narrow  # noqa: F401
from tests.support import files
from tests.support.commands import Refused, command, write_noise
from tests.support.training import compiled, fit, table

pytestmark = [
    pytest.mark.usefixtures("in_own_folder", "narrow"),
    pytest.mark.filterwarnings("ignore"),
]
X, Y = table(24)


class Shared(nn.Linear):
    def save_pretrained(self, folder):
        for name in ("model.bin", "README.md", "tokenizer.json"):
            Path(folder, name).write_text(str(self.bias.tolist()))


def edited(name):
    with open(name, "ab") as file:
        file.write(b"\nmine")
    return Path(name).read_bytes()


def kept():
    found = (file for file in Path().rglob("*") if file.is_file() and ".earlier-" in str(file))
    return {str(file): file.read_bytes() for file in found}


def applications(seed):
    torch.manual_seed(seed)
    for number in range(4):
        write_noise(f"data/{'ab'[number % 2]}/{number}.png", number + 4 * seed, 64)
    ik.applications.ResNet(classes=["a", "b"], image_size=32).save("resnet.pt")
    ik.applications.YOLOv4P5(classes=["a"], variant="nano", image_size=64).save("yolo.pt")


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("resnet predict --data data --output out/p.csv", "out/p.csv"),
        ("resnet evaluate --data data --output out", "out/report/mistakes.csv"),
        ("resnet export --output out/m.pt2", "out/m.pt2.json"),
        ("yolo predict --data data --output out", "out/predictions.json"),
        ("yolo predict --data data --output out", "out/pictures/0.jpg"),
    ],
)
def test_a_command_replaces_its_results_but_keeps_an_edited_one(line, name):
    line += f" --checkpoint {line.split()[0]}.pt"
    for seed in range(2):
        applications(seed)
        command(line)
    assert not kept()
    mine = edited(name)
    command(line)
    assert list(kept().values()) == [mine] and Path(name).read_bytes() != mine


def test_without_its_notes_a_command_keeps_the_results_that_it_does_not_make_again(monkeypatch):
    line, made = "resnet predict --checkpoint resnet.pt --data data --output p.csv", []
    for number, seed in enumerate([0, 0, 1]):
        monkeypatch.setenv("IPUKERAS_CACHE_DIR", f"cache-{number}")
        applications(seed)
        command(line)
        made.append(Path("p.csv").read_bytes())
    assert kept() == {"p.earlier-1.csv": made[0]}


def test_an_exported_folder_is_refused_once_its_weights_have_changed():
    ik.applications.Bert(weights=samples.write_checkpoint(Path("encoder"))).save("bert.pt")
    command(line := "bert export --checkpoint bert.pt --output out")
    mine = edited("out/config.json")
    command(line)
    assert kept() == {"out/config.earlier-1.json": mine}
    mine = edited("out/model.safetensors")
    with pytest.raises(Refused, match=r"model\.safetensors"):
        command(line)
    assert Path("out/model.safetensors").read_bytes() == mine


def test_save_pretrained_replaces_only_the_files_that_are_as_it_wrote_them():
    for _ in range(2):
        ik.Model(Shared(1, 1)).save_pretrained("out")
    card, tokenizer = edited("out/README.md"), edited("out/tokenizer.json")
    ik.Model(Shared(1, 1)).save_pretrained("out")
    assert Path("out/README.md").read_bytes() == card
    assert kept() == {"out/tokenizer.earlier-1.json": tokenizer}
    weights = edited("out/model.bin")
    with pytest.raises(FileExistsError, match=r"model\.bin"):
        ik.Model(Shared(1, 1)).save_pretrained("out")
    assert Path("out/model.bin").read_bytes() == weights


@pytest.mark.parametrize(("folder", "copy"), [("v1.5", "v1.5.earlier-1"), (".", "earlier-1")])
def test_a_folder_without_checksums_is_kept_once(folder, copy):
    ik.Model(Shared(1, 1)).save_pretrained(folder)
    record = json.loads(Path(folder, "ipukeras.json").read_text())
    Path(folder, "ipukeras.json").write_text(json.dumps({"files": record["files"], "score": None}))
    weights = edited(f"{folder}/model.bin")
    for _ in range(2):
        ik.Model(Shared(1, 1)).save_pretrained(folder)
    assert list(Path().rglob("*earlier*")) == [Path(copy)]
    assert Path(copy, "model.bin").read_bytes() == weights


def test_an_adapter_and_its_base_never_cost_each_other():
    import peft
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_embd=8, n_layer=1, n_head=1, vocab_size=9)
    ik.Model(GPT2LMHeadModel(config)).save_pretrained("base")
    lora = peft.LoraConfig(fan_in_fan_out=True, init_lora_weights=False)
    module = peft.get_peft_model(GPT2LMHeadModel.from_pretrained("base"), lora).eval()
    with pytest.raises(FileExistsError, match="base model"):
        ik.Model(module).save_pretrained("base")
    ik.Model(module).save_pretrained("out")
    tokens = torch.arange(5)[None]
    expected = module(tokens).logits
    ik.Model(module.merge_and_unload()).save_pretrained("out")
    assert not list(Path("out").glob("adapter*"))
    adapter = peft.AutoPeftModelForCausalLM.from_pretrained("out.earlier-1")
    for loaded in (adapter, GPT2LMHeadModel.from_pretrained("out")):
        torch.testing.assert_close(loaded(tokens).logits, expected)


@pytest.mark.parametrize(("method", "name"), [("save", "m.pt"), ("save_weights", "m.safetensors")])
def test_a_file_without_the_frozen_weights_does_not_cost_the_one_with_them(method, name):
    module = nn.Linear(5, 3)
    module.weight.requires_grad = False
    save = getattr(ik.Model(module), method)
    save(name)
    whole = Path(name).read_bytes()
    for _ in range(2):
        save(name, trainable_only=True)
    assert list(kept().values()) == [whole]


def saved_again(name):
    archive = torch.load(name, weights_only=True)
    archive["model_state_dict"]["weight"].zero_()
    torch.save(archive, name)
    return Path(name).read_bytes()


@pytest.mark.parametrize(
    ("path", "options", "change", "name"),
    [
        ("best.pt", {"save_best_only": True}, saved_again, "best.pt"),
        ("last.safetensors", {"save_weights_only": True}, edited, "last.safetensors"),
        ("out", {"save_pretrained": True}, edited, "out/model.bin"),
        ("out", {"save_pretrained": True}, edited, "out/tokenizer.json"),
        ("{epoch}", {"save_pretrained": True, "keep_best": 1}, edited, "1/model.bin"),
        ("{epoch}", {"save_pretrained": True, "keep_best": 1}, edited, "1/tokenizer.json"),
    ],
)
def test_a_checkpoint_that_is_changed_during_its_run_is_kept(path, options, change, name):
    mine = []
    editor = callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, _: epoch == 1 and mine.append(change(name))
    )
    given = [editor, callbacks.ModelCheckpoint(path, monitor="loss", **options)]
    losses = fit(compiled(Shared(5, 3)), X, Y, epochs=2, callbacks=given)["loss"]
    assert losses[1] < losses[0]
    assert mine[0] in [file.read_bytes() for file in Path().rglob("*") if file.is_file()]


@pytest.mark.parametrize(
    ("rows", "first", "copies"), [(24, 0, 0), (24, 2, 0), (12, 0, 1), (12, 1, 1)]
)
def test_no_row_of_an_earlier_log_is_lost(rows, first, copies):
    def run(rows, first):
        torch.manual_seed(0)
        given = {"callbacks": [callbacks.CSVLogger("log.csv")], "initial_epoch": first}
        fit(compiled(nn.Linear(5, 3)), X[:rows], Y[:rows], epochs=2 + first, **given)

    run(24, 0)
    earlier = Path("log.csv").read_bytes()
    run(rows, first)
    assert list(kept().values()) == [earlier] * copies
    assert len(files.table("log.csv")) == 2 + first
