"""A score does not depend on the batches, whatever the nesting and shapes of the outputs."""

import collections
import dataclasses
import shutil

import peft
import pytest
import torch
import torchmetrics
import transformers
from sklearn import metrics as sk
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torchmetrics.text import Perplexity
from transformers.modeling_outputs import QuestionAnsweringModelOutput as Answers

import ipukeras as ik
from ipukeras.compiler_core import mapped
from ipukeras.saving import formats
from ipukeras.scoring import joins, kept_rows
from tests.support.training import compiled, fit, mlp, table

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Fields:
    first: torch.Tensor
    second: torch.Tensor


class Gives(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.make, self.weight = make, nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.make(x * self.weight)


def no_loss(output, target):
    return torch.zeros(())


def scored(make, metric, *data, **options):
    model = compiled(Gives(make), loss=no_loss, metrics={"score": metric})
    return model.evaluate(*data, verbose=0, return_dict=True, **options)["score"]


# What the module makes of x, and how a metric gets x back.
NESTINGS = {
    "tuple": (lambda x: (x, -x), lambda output: output[0]),
    "named": (lambda x: Pair(x, -x), lambda output: output.first),
    "dataclass": (lambda x: Fields(x, -x), lambda output: -output.second),
    "of Transformers": (
        lambda x: Answers(start_logits=x),
        lambda o: o.start_logits.maximum(o["start_logits"]),
    ),
    "with a scalar": (lambda x: {"x": [x], "mean": x.mean()}, lambda output: output["x"][0]),
    "rows on axis 1": (lambda x: x.T[:, :, None], lambda output: output[:, :, 0].T),
    "with logits": (lambda x: {"logits": -x, "x": x}, lambda output: output["x"]),
    "a dict a row": (lambda x: [{"x": r} for r in x], lambda o: torch.stack([r["x"] for r in o])),
}


@pytest.mark.parametrize("size", [1, 4, 6, 50])
@pytest.mark.parametrize("nesting", NESTINGS)
def test_a_function_sees_all_rows(nesting, size):
    (make, read), x = NESTINGS[nesting], torch.randn(13, 3)

    def spread(output, target):
        return (read(output) * target[:, None]).std()

    y = torch.arange(13.0)
    assert scored(make, spread, x, y, batch_size=size) == pytest.approx(float(spread(make(x), y)))


@pytest.mark.parametrize("after", [2, 4])
@pytest.mark.parametrize("nesting", NESTINGS)
def test_kept_rows_are_resumed(nesting, after, tmp_path):
    (make, read), x = NESTINGS[nesting], torch.randn(13, 3)

    def run(*callbacks):
        metrics = {"spread": lambda output, target: read(output).std()}
        model = compiled(Gives(make), loss=lambda o, t: read(o).square().mean(), metrics=metrics)
        return fit(model, x, torch.zeros(13), batch_size=4, callbacks=list(callbacks))["spread"]

    def interrupt(batch, logs):
        if batch + 1 == after:
            raise KeyboardInterrupt

    backup = ik.callbacks.BackupAndRestore(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        run(ik.callbacks.LambdaCallback(on_train_batch_end=interrupt), backup)
    assert (tmp_path / "backup.pt").exists() and run(backup) == run()


def padded(rows):
    x, y = zip(*rows, strict=True)
    return pad_sequence(x, True), pad_sequence(y, True, -100)


def whole_texts_right(output, target):
    return ((output.argmax(-1) == target) | (target == -100)).all(1).float().mean()


def tag_f1(output, target):
    return sk.f1_score(target[target != -100], output.argmax(-1)[target != -100], average="macro")


@pytest.mark.parametrize("most_bytes", [2**26, 300])
@pytest.mark.parametrize("metric", [whole_texts_right, tag_f1])
def test_ragged_rows_are_padded_with_the_ignored_label(metric, most_bytes, monkeypatch):
    monkeypatch.setattr(kept_rows, "MOST_IN_MEMORY", most_bytes)
    labels = [torch.randint(3, (1 + row % 5,)) for row in range(23)]
    rows = [(F.one_hot(y, 3) + 0.5 * torch.randn(len(y), 3), y) for y in labels]
    for size in (1, 2, 7):
        found = scored(torch.clone, metric, rows, batch_size=size, collate_fn=padded)
        assert found == pytest.approx(float(metric(*padded(rows))))


def images_of_many_sizes():
    return [(torch.randn(2, 3 + n, 9 - n), torch.randint(2, (3 + n, 9 - n))) for n in range(5)]


def test_a_function_that_knows_no_padding_gets_all_positions_as_one_row():
    def pixels_right(output, target):
        return (output.argmax(1) == target).float().mean()

    rows = images_of_many_sizes()
    expected = torch.cat([(x.argmax(0) == y).flatten() for x, y in rows]).float().mean()
    assert scored(torch.clone, pixels_right, rows, batch_size=1) == pytest.approx(float(expected))


def test_a_mean_over_images_of_many_sizes_is_that_mean():
    def decibels(output, target):
        return (output[:, 0] - target).square().mean((1, 2)).log10().mean()

    rows = images_of_many_sizes()
    expected = sum(float(decibels(x[None], y[None])) for x, y in rows) / len(rows)
    assert scored(torch.clone, decibels, rows, batch_size=1) == pytest.approx(expected)


def test_a_function_that_no_way_of_joining_leaves_alone_is_refused():
    def worst_image(output, target):
        return (output.argmax(1) == target).float().mean((1, 2)).min()

    with pytest.raises(ValueError, match="target == -100"):
        scored(torch.clone, worst_image, images_of_many_sizes(), batch_size=1)


@pytest.mark.filterwarnings("error")
def test_a_function_is_never_given_one_batch_of_one_class():
    x, y = torch.randn(20), (torch.arange(20) > 9).float()

    def area(output, target):
        return sk.roc_auc_score(target, output)

    assert scored(torch.clone, area, x, y, batch_size=4) == pytest.approx(area(x, y))


def test_large_outputs_lie_on_disk_until_they_are_scored(monkeypatch):
    monkeypatch.setattr(kept_rows, "MOST_IN_MEMORY", 2**17)
    monkeypatch.setattr(joins, "_MOST_IN_MEMORY", 2**17)
    x, before = torch.randn(64, 4096), len(mapped._storages)
    model = compiled(Gives(torch.clone), loss=no_loss, metrics=[lambda o, t: mapped.is_mapped(o)])
    assert model.evaluate(x, x[:, 0], 4, verbose=0)[1] == 1
    assert len(mapped._storages) <= before


def test_outputs_that_the_disk_cannot_hold_are_refused_early(monkeypatch):
    monkeypatch.setattr(kept_rows, "MOST_IN_MEMORY", 2**10)
    usage = shutil.disk_usage(".")._replace(free=2**16)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    with pytest.raises(OSError, match="TMPDIR") as refusal:
        scored(torch.clone, no_loss, torch.randn(1000, 64), torch.zeros(1000), batch_size=8)
    assert "batch 1 " in refusal.value.__notes__[0]


SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


def test_a_taggers_classes_are_last_though_it_has_as_many_positions():
    config = transformers.BertConfig(vocab_size=20, num_labels=9, **SIZES)
    module, ids = transformers.BertForTokenClassification(config).eval(), torch.randint(20, (6, 9))
    rows = {"input_ids": ids, "labels": module(ids).logits.argmax(-1)}
    assert compiled(module, loss=None, metrics=["accuracy"]).evaluate(rows, verbose=0)[1] == 1


def test_where_the_shape_leaves_the_class_axis_open_it_must_be_named():
    module, x = mlp(), torch.randn(6, 3, 5)
    y = module(x).argmax(-1)

    def loss(output, target):
        return F.cross_entropy(output.flatten(0, 1), target.flatten())

    with pytest.raises(ValueError, match="class_axis=-1"):
        compiled(module, loss=loss, metrics=["accuracy"]).evaluate(x, y, verbose=0)
    model = compiled(module, loss=loss, metrics=["accuracy"], class_axis=-1)
    assert model.evaluate(x, y, verbose=0)[1] == 1
    model = compiled(module, loss=nn.CrossEntropyLoss())
    assert model.evaluate(x, y, verbose=0) == pytest.approx(F.cross_entropy(module(x), y).item())


@pytest.mark.parametrize("method", ["PromptTuning", "PrefixTuning", "PromptEncoder"])
@pytest.mark.parametrize("loss", [None, "crossentropy"])
def test_virtual_tokens_have_no_labels(method, loss):
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, **SIZES))
    config = getattr(peft, f"{method}Config")(task_type="CAUSAL_LM", num_virtual_tokens=3)
    module, ids = peft.get_peft_model(base, config).eval(), torch.randint(20, (6, 7))
    expected = module(input_ids=ids, labels=ids).loss.item()
    model = compiled(module, loss=loss, metrics=["crossentropy"])
    found = model.evaluate({"input_ids": ids, "labels": ids}, batch_size=4, verbose=0)
    assert found == pytest.approx([expected] * 2, rel=1e-5)


def test_few_rows_in_a_batch_hook_do_not_stop_the_run():
    def strict(output, target):
        assert len(target) > 4
        return len(target)

    hook = ik.callbacks.LambdaCallback(on_train_batch_end=lambda *_: None)
    history = fit(compiled(mlp(), metrics=[strict]), *table(12), batch_size=4, callbacks=[hook])
    assert history["strict"] == [12]


@pytest.mark.parametrize("length", [4, 6])
def test_torchmetrics_objects_each_get_the_classes_where_they_read_them(length):
    config = transformers.BertConfig(vocab_size=20, num_labels=4, **SIZES)
    module = transformers.BertForTokenClassification(config).eval()
    rows = {"input_ids": torch.randint(20, (6, length)), "labels": torch.randint(4, (6, length))}
    output, right = module(**rows), torchmetrics.Accuracy("multiclass", num_classes=4)
    both = torchmetrics.MetricCollection({"right": right.clone(), "doubt": Perplexity()})
    model = compiled(module, loss=None, metrics={"alone": right, "both": both})
    found = model.evaluate(rows, batch_size=4, verbose=0, return_dict=True)
    share = (output.logits.argmax(-1) == rows["labels"]).float().mean().item()
    expected = {"alone": share, "right": share, "doubt": output.loss.exp().item()}
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-5)


def top_score(output, target):
    return output.max()


@pytest.mark.parametrize("metric", ["auc", "function", "torchmetrics"])
def test_backups_share_the_rows_that_metrics_keep(metric, tmp_path, monkeypatch):
    x, y, written = torch.randn(64 * 32, 300), torch.randint(300, (64 * 32,)), []
    write, folder = formats.write_archive, tmp_path / "backup"

    def counted(path, *others):
        write(path, *others)
        written.append(path.stat().st_size)

    def run(*callbacks):
        area = torchmetrics.AUROC("multiclass", num_classes=300)
        given = {"score": {"function": top_score, "torchmetrics": area}.get(metric, metric)}
        model = compiled(Gives(torch.clone), metrics=given, seed=0)
        return fit(model, x, y, batch_size=32, callbacks=list(callbacks))

    monkeypatch.setattr(formats, "write_archive", counted)
    crash = ik.callbacks.LambdaCallback(on_train_batch_begin=lambda n, _: 1 / (n - 60))
    with pytest.raises(ZeroDivisionError):
        run(crash, ik.callbacks.BackupAndRestore(folder, 1))
    assert sum(written) < 7 * x.nbytes and len(list(folder.glob("rows-*"))) < 8
    assert run(ik.callbacks.BackupAndRestore(folder, 1)) == run()
    assert not folder.exists()


def test_padding_is_tried_on_every_batch():
    def texts_right(output, target):
        return (output.argmax(-1) == target).all(1).float().mean()

    labels = [torch.randint(3, (4, 9 if n == 1 else 4 + n % 3)) for n in range(20)]
    batches = [(F.one_hot((y + (n < 6)) % 3, 3).float(), y) for n, y in enumerate(labels)]
    assert scored(torch.clone, texts_right, lambda: iter(batches)) == pytest.approx(0.7)


CENTRES = torch.randn(2, 3)
# What the module makes of x, and a metric that reads a part of that which has no rows to join.
OF_ONE_BATCH = {
    "weights": (lambda x: (x, CENTRES), lambda o, t: (o[0] @ o[1].T).argmax(1).float().mean()),
    "number": (lambda x: {"x": x, "n": int((x > 0).sum())}, lambda o, t: o["n"] / len(t)),
    "loss": (lambda x: (x, x.square().mean()), lambda o, t: o[1]),
    "object": (lambda x: torch.distributions.Normal(x, 1), lambda o, t: o.mean.abs().mean()),
    "pairs": (lambda x: x @ x.T, lambda o, t: (o.argmax(1) == torch.arange(len(o))).float().mean()),
}


@pytest.mark.parametrize("rows", [32, 37])
@pytest.mark.parametrize("name", OF_ONE_BATCH)
def test_what_cannot_be_joined_is_scored_with_its_own_batch(name, rows):
    (make, metric), x = OF_ONE_BATCH[name], torch.randn(rows, 3)
    expected = sum(float(metric(make(part), part)) * len(part) for part in x.split(8)) / rows
    assert scored(make, metric, x, x, batch_size=8) == pytest.approx(expected)


@pytest.mark.parametrize("size", [1, 2, 4])
def test_a_state_with_as_many_layers_as_rows_is_joined_along_its_rows(size):
    def metric(state, target):
        return (state[-1] * target[:, None]).std()

    def make(x):
        return torch.stack([x * layer for layer in range(1, size + 1)])

    x, y = torch.randn(16, 3), torch.arange(16.0)
    assert scored(make, metric, x, y, batch_size=size) == pytest.approx(float(metric(make(x), y)))


def test_a_function_that_fails_on_the_whole_output_gets_its_logits():
    x, y = table(13, inputs=3)
    found = scored(lambda x: {"logits": x, "other": -x}, F.cross_entropy, x, y, batch_size=4)
    assert found == pytest.approx(F.cross_entropy(x, y).item())


def test_a_mistake_in_a_function_shows_at_the_first_batch():
    with pytest.raises(AttributeError) as error:
        scored(torch.clone, lambda output, target: output.argmx(), *table(), batch_size=4)
    assert "batch 1 " in error.value.__notes__[0]
