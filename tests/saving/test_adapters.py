"""Files without the frozen base, and those that Transformers and PEFT read and write."""

import copy
import json

import peft
import pytest
import torch
import transformers
from torch import nn

import ipukeras as ik
from tests.support.language_models import lora, padded, ragged, tiny
from tests.support.training import assert_same, compiled, fit, mlp, table

pytestmark = pytest.mark.usefixtures("in_own_folder")
Checkpoint = ik.callbacks.ModelCheckpoint


def with_base(seed=0):
    torch.manual_seed(seed)
    base = nn.Sequential(nn.Linear(5, 200), nn.Linear(200, 200)).requires_grad_(False)
    torch.seed()
    return nn.Sequential(base, nn.Linear(200, 3))


@pytest.mark.parametrize("name", ["model.pt", "model.safetensors"])
def test_a_trainable_only_file_goes_over_the_same_base_alone(name, tmp_path):
    model, only_weights = compiled(with_base(), "adam"), name.endswith("tensors")
    fit(
        model,
        *table(),
        callbacks=[Checkpoint(name, save_weights_only=only_weights, trainable_only=True)],
    )
    assert (tmp_path / name).stat().st_size < 20_000
    again, other = ik.Model(with_base()), ik.Model(with_base(1))
    again.load_weights(name)
    assert_same(again.module, model.module, tolerance=0)
    before = copy.deepcopy(other.module)
    with pytest.raises(ValueError, match="another base"):
        other.load_weights(name)
    assert_same(other.module, before, tolerance=0)
    if not only_weights:
        loaded = ik.load_model(name, with_base())
        assert fit(loaded, *(data := table())) == fit(model, *data)


class Drifting(nn.Linear):
    def forward(self, x):
        self.bias.data += 0.1 * self.training
        return super().forward(x)


def test_frozen_weights_that_have_changed_are_kept():
    def module():
        torch.manual_seed(0)
        return nn.Sequential(Drifting(5, 5).requires_grad_(False), mlp())

    model = compiled(module())
    fit(model, *table())
    model.module[0].bias.data = module()[0].bias.data
    model.freeze("1.0")
    fit(model, *table(), callbacks=[Checkpoint("model.pt", trainable_only=True)])
    assert torch.load("model.pt")["base"].keys() == {"0.weight"}
    assert_same(ik.load_model("model.pt", module()).module, model.module, tolerance=0)


def failing_at(number):
    return ik.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: epoch == number and 1 / 0)


def test_backups_write_the_base_once_and_resume_with_it(tmp_path):
    x, y, start, written = *table(), with_base(), set()

    def run(module, *callbacks):
        model = compiled(module, "adam", seed=0)
        fit(model, x, y, epochs=4, callbacks=[*callbacks, ik.callbacks.BackupAndRestore("backup")])
        return module

    def look(epoch, logs):
        written.update((f, f.stat().st_mtime_ns) for f in tmp_path.glob("backup/frozen-*"))

    unbroken = run(copy.deepcopy(start), ik.callbacks.LambdaCallback(on_epoch_end=look))
    assert len(written) == 1 and not (tmp_path / "backup").exists()
    with pytest.raises(ZeroDivisionError):
        run(copy.deepcopy(start), failing_at(3))
    assert (tmp_path / "backup/backup.pt").stat().st_size < 50_000
    assert_same(ik.load_model("backup/backup.pt", with_base(1)).module[0], start[0], tolerance=0)
    assert_same(run(with_base(1)), unbroken, tolerance=0)


def test_a_finished_phase_is_replayed_with_its_base(tmp_path):
    x, y, start = *table(), with_base()

    def script(module, fails_at):
        model = compiled(module, "adam", seed=0)
        fit(model, x, y, callbacks=[ik.callbacks.BackupAndRestore("backup")])
        model.unfreeze("0.1")
        fit(
            model,
            x,
            y,
            epochs=3,
            callbacks=[failing_at(fails_at), ik.callbacks.BackupAndRestore("backup")],
        )
        return module

    unbroken = script(copy.deepcopy(start), None)
    with pytest.raises(ZeroDivisionError):
        script(copy.deepcopy(start), 2)
    assert_same(script(with_base(1), None), unbroken, tolerance=0)
    assert not list(tmp_path.glob("backup/*"))


def test_callbacks_keep_no_copy_of_the_base_until_it_is_unfrozen(monkeypatch):
    from ipukeras.engine.frozen import FrozenWeights

    x, y, start, found = *table(), with_base(), []
    for size in (0, 2**30):  # with a small base, a run with hooks copies everything
        monkeypatch.setattr(FrozenWeights, "size", size)
        model, sizes = compiled(copy.deepcopy(start), learning_rate=0.1), []
        best = ik.callbacks.EarlyStopping("loss", 9, 9, restore_best_weights=True)
        average = ik.callbacks.WeightAveraging()

        def begin(epoch, logs, model=model, sizes=sizes, best=best, average=average):
            if epoch == 2:
                sizes += [len(best.best_weights), len(average.state_dict()["average"])]
                model.unfreeze()

        callbacks = [best, average, ik.callbacks.LambdaCallback(on_epoch_begin=begin)]
        history = fit(model, x, y, epochs=4, validation_data=(x, y), callbacks=callbacks)
        found.append((model.module, history))
        assert sizes == ([2, 2] if size else [6, 6])
    assert_same(found[0][0], found[1][0], tolerance=0)
    assert found[0][1] == found[1][1]


def test_a_transformers_model_loads_without_a_module(tmp_path):
    tiny("BertForSequenceClassification", id2label={0: "no", 1: "yes", 2: "maybe"}).save_pretrained(
        "first"
    )
    module = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "first")
    x = padded([row | {"labels": at % 3} for at, row in enumerate(ragged())])
    model = compiled(module, "adam", None, ["accuracy"])
    fit(
        model, x, callbacks=[Checkpoint("model.pt"), Checkpoint("lean.pt", include_optimizer=False)]
    )
    assert str(tmp_path).encode() not in (tmp_path / "model.pt").read_bytes()
    loaded, lean = ik.load_model("model.pt"), ik.load_model("lean.pt")
    assert type(loaded.module) is type(module) and loaded.class_names == ["no", "yes", "maybe"]
    assert lean.evaluate(x, verbose=0) == model.evaluate(x, verbose=0) and not lean.optimizer.state
    assert fit(loaded, x, epochs=2) == fit(model, x, epochs=2)


def scored(*values):
    return ik.callbacks.LambdaCallback(on_epoch_end=lambda n, logs: logs.update(own_loss=values[n]))


@pytest.mark.parametrize("folders", [False, True])
def test_the_best_few_are_kept_and_nothing_else_is_deleted(folders, tmp_path):
    (tmp_path / "epoch-1" if folders else tmp_path).mkdir(exist_ok=True)
    theirs = tmp_path / ("epoch-1/notes.txt" if folders else "epoch-9")
    theirs.write_text("mine")
    best = Checkpoint("epoch-{epoch}", "own_loss", keep_best=2, save_pretrained=folders)
    callbacks = [scored(5, 2, 4, float("nan"), 6, 1), best]
    fit(compiled(tiny(), loss=None), ragged(), epochs=6, callbacks=callbacks)
    kept = [
        f.parent if folders else f for f in tmp_path.glob("*/config.json" if folders else "*[1-6]")
    ]
    assert sorted(f.name for f in kept) == ["epoch-2", "epoch-6"] and theirs.read_text() == "mine"
    with pytest.raises(ValueError, match="a new name for each"):
        Checkpoint("best.pt", keep_best=2)


def test_the_best_few_never_replace_a_better_file_of_another_run():
    data = table()
    for values in ((1, 4), (2, 3)):
        best = Checkpoint("{epoch}.pt", "own_loss", keep_best=2)
        fit(compiled(mlp()), *data, epochs=2, callbacks=[scored(*values), best])
    assert [torch.load(f"{epoch}.pt")["score"]["value"] for epoch in (1, 2)] == [1, 3]


def test_a_folder_is_read_by_from_pretrained_and_keeps_a_better_model():
    start, kept = tiny(), []
    for value in (1, 2):
        kept.append(copy.deepcopy(start))
        best = Checkpoint("best", "own_loss", save_best_only=True, save_pretrained=True)
        fit(
            compiled(kept[-1], loss=None, learning_rate=value),
            ragged(),
            callbacks=[scored(value), best],
        )
    loaded = transformers.AutoModelForCausalLM.from_pretrained("best")
    assert_same(loaded, kept[0], tolerance=0)
    assert loaded.config.use_cache
    start.save_pretrained("theirs")
    with pytest.raises(FileExistsError, match="did not write"):
        fit(
            compiled(start, loss=None),
            ragged(),
            callbacks=[Checkpoint("theirs", save_pretrained=True)],
        )
    with pytest.raises(TypeError, match="no save_pretrained"):
        fit(compiled(mlp()), *table(), callbacks=[Checkpoint("folder", save_pretrained=True)])


@pytest.mark.filterwarnings("ignore:.*(config file|embedding)")
@pytest.mark.parametrize(
    ("family", "task"),
    [("LlamaForCausalLM", "CAUSAL_LM"), ("BertForSequenceClassification", "SEQ_CLS")],
)
def test_adapters_go_to_and_from_peft(family, task, tmp_path):
    base, x = tiny(family), padded(ragged())["input_ids"]
    theirs = lora(copy.deepcopy(base), task_type=task).eval()
    with torch.no_grad():
        for weight in filter(lambda each: each.requires_grad, theirs.parameters()):
            weight += torch.randn_like(weight)
    theirs.save_pretrained("theirs")
    for path in ("theirs", "theirs/adapter_model.safetensors"):
        model = ik.Model(lora(copy.deepcopy(base), task_type=task).eval())
        model.load_weights(path)
        torch.testing.assert_close(model.module(x).logits, theirs(x).logits)
    model.save_pretrained("ours")
    again = peft.PeftModel.from_pretrained(copy.deepcopy(base), "ours")
    torch.testing.assert_close(again(x).logits, theirs(x).logits)
    assert json.loads((tmp_path / "ours/adapter_config.json").read_text())["r"] == 2
    for options, message in (({"r": 4}, "lora_A"), ({"lora_alpha": 32}, "lora_alpha")):
        with pytest.raises(ValueError, match=message):
            ik.Model(lora(copy.deepcopy(base), task_type=task, **options)).load_weights("theirs")
