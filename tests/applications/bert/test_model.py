import copy
import dataclasses
import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import ipukeras as ik
from ipukeras.applications import Bert
from ipukeras.applications.bert import pretrained
from tests.applications.bert import samples

TASKS = ("classification", "question-answering", "pretraining")


def model_and_data(task, tmp_path, family="bert", **shape):
    options = {"classes": samples.COLOURS} if task == "classification" else {}
    architecture = samples.architecture(family, **shape)
    model = Bert(
        task, architecture=architecture, tokenizer=samples.tokenizer(), max_length=24, **options
    )
    if task == "classification":
        texts, labels = samples.labelled_texts(11)
        return model, model.load_data(texts, labels=labels)
    if task == "pretraining":
        return model, model.load_data(samples.documents(5))
    path = samples.write_json(tmp_path / "squad.json", samples.squad(7, unanswerable=True))
    return model, model.load_data(path)


def whole(data):
    return data.collate([data[row] for row in range(len(data))])


def transformers_loss(model, transformer, data):
    """The loss over all of `data` as Transformers computes it."""
    if model.task == "classification":
        inputs, labels = whole(data)
        return transformer(**inputs, labels=labels).loss
    if model.task == "question-answering":
        # One row at a time, as Transformers lets padding take part in the softmax.
        rows = [data.collate([data[row]]) for row in range(len(data))]
        outputs = [
            transformer(**x, start_positions=y["start"], end_positions=y["end"]) for x, y in rows
        ]
        return sum(output.loss for output in outputs) / len(data)
    batch = whole(data)
    labels = torch.full_like(batch["input_ids"], -100)
    batch["labels"] = labels.scatter(1, batch.pop("masked_positions"), batch["labels"])
    if transformer.config.model_type == "albert":
        batch["sentence_order_label"] = batch.pop("next_sentence_label")
    return transformer(**batch).loss


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 3, "recompute": True}], ids=str)
def test_an_update_is_that_of_a_plain_loop_over_transformers(tmp_path, task, options):
    model, data = model_and_data(task, tmp_path)
    reference = copy.deepcopy(model.transformer)
    loss = transformers_loss(model, reference, data)
    loss.backward()
    for parameter in reference.parameters():
        parameter.data -= 0.5 * parameter.grad
    model.compile("sgd", learning_rate=0.5, clip_norm=None, jit_compile=False, **options)
    history = model.fit(data, batch_size=len(data), verbose=0)
    assert history.history["loss"] == pytest.approx([loss.item()], rel=1e-5)
    torch.testing.assert_close(model.transformer.state_dict(), reference.state_dict())


@pytest.mark.parametrize("family", ["distilbert", "roberta", "albert", "electra", "mpnet"])
@pytest.mark.parametrize("task", TASKS)
def test_other_families_give_the_loss_of_transformers(tmp_path, task, family):
    shape = {"pad_token_id": 0, "type_vocab_size": 1} if family == "roberta" else {}
    model, data = model_and_data(task, tmp_path, family, **shape)
    expected = transformers_loss(model, model.transformer, data).item()
    logs = model.evaluate(data, batch_size=4, verbose=0, return_dict=True)
    assert logs["loss"] == pytest.approx(expected, rel=1e-5)
    assert not model.transformer.base_model._forward_hooks


def test_pretraining_accuracies_count_hidden_tokens_and_pairs(tmp_path):
    model, data = model_and_data("pretraining", tmp_path)
    model.compile(learning_rate=0.05, jit_compile=False)
    model.fit(data, batch_size=4, epochs=3, verbose=0)
    assert isinstance(model.optimizer, ik.optimizers.LAMB)
    logs = model.evaluate(data, batch_size=3, verbose=0, return_dict=True)
    batch = whole(data)
    positions, labels = batch.pop("masked_positions"), batch.pop("labels")
    order = batch.pop("next_sentence_label")
    tokens, pairs = (logits.argmax(-1) for logits in model.transformer(**batch)[:2])
    right = (tokens.gather(1, positions) == labels)[labels >= 0].float().mean().item()
    assert logs["masked_token_accuracy"] == pytest.approx(right) and right > 0
    right = (pairs == order)[order >= 0].float().mean().item()
    assert logs["next_sentence_accuracy"] == pytest.approx(right)


@pytest.mark.parametrize("task", TASKS)
def test_a_saved_model_needs_no_other_file(tmp_path, task):
    model, data = model_and_data(task, tmp_path)
    model.fit(data, batch_size=4, verbose=0)
    model.save(tmp_path / "model.pt")
    loaded = ik.load_model(tmp_path / "model.pt")
    assert (type(loaded), loaded.config, loaded.class_names) == (
        Bert,
        model.config,
        model.class_names,
    )
    assert loaded.tokenizer("Red Café?") == model.tokenizer("Red Café?")
    for each in (model, loaded):
        each.fit(data, batch_size=len(data), verbose=0)
    torch.testing.assert_close(loaded.module.state_dict(), model.module.state_dict())
    if task == "pretraining":
        head, encoder = loaded.transformer.cls.predictions, loaded.transformer.bert
        assert head.decoder.weight is encoder.embeddings.word_embeddings.weight


def test_transformers_reads_what_save_pretrained_writes(tmp_path):
    model, _ = model_and_data("classification", tmp_path, initializer_range=0.5)
    model.save_pretrained(tmp_path / "shared")
    texts = samples.labelled_texts(9)[0]
    expected = transformers.pipeline("text-classification", str(tmp_path / "shared"))(texts)
    found = model.classify(texts, batch_size=4)
    assert [row["label"] for row in found] == [row["label"] for row in expected]
    scores = [row["score"] for row in expected]
    assert [row["probability"] for row in found] == pytest.approx(scores, abs=1e-4)


def test_masks_are_filled_as_by_transformers(tmp_path):
    model, _ = model_and_data("pretraining", tmp_path, initializer_range=0.5)
    model.save_pretrained(tmp_path / "shared")
    pipeline = transformers.pipeline("fill-mask", str(tmp_path / "shared"), top_k=1)
    first, second = pipeline("red [MASK]")[0], pipeline("[MASK] old town [MASK] is")
    expected = [[first["token_str"]], [], [best[0]["token_str"] for best in second]]
    assert model.fill_masks(["red [MASK]", "none", "[MASK] old town [MASK] is"]) == expected


def test_predict_keeps_the_order_of_rows_of_any_length(tmp_path):
    model, data = model_and_data("classification", tmp_path, initializer_range=0.5)
    expected = model.module(**whole(data)[0]).logits.detach()
    found = model.predict(data, batch_size=4, verbose=0)["logits"]
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_new_classes_replace_the_head_alone(tmp_path, checkpoint):
    first = Bert("classification", checkpoint, ["a", "b", "c"])
    assert first.new_weights == ["classifier.bias", "classifier.weight"]
    rates = [group["lr"] for group in first.optimizer.param_groups]
    assert rates[-1] == pytest.approx(30 * rates[0])
    first.save(tmp_path / "model.pt")
    first.save_pretrained(tmp_path / "folder")
    for source in ("model.pt", "", "folder", "folder/model.safetensors"):
        more = Bert("classification", tmp_path / source, classes=5)
        torch.testing.assert_close(more.module.bert.state_dict(), first.module.bert.state_dict())
        assert more.class_names == list("01234") and more.module.classifier.out_features == 5
        turned = Bert("classification", tmp_path / source, classes=["c", "a", "b"])
        assert torch.equal(
            turned.module.classifier.weight, first.module.classifier.weight[[2, 0, 1]]
        )
        assert Bert(weights=tmp_path / source).class_names == ["a", "b", "c"]


def test_a_pretrained_encoder_serves_another_task(tmp_path):
    model, _ = model_and_data("pretraining", tmp_path)
    model.save(tmp_path / "model.pt")
    reader = Bert("question-answering", tmp_path / "model.pt")
    expected = model.transformer.bert.encoder.state_dict()
    torch.testing.assert_close(reader.module.bert.encoder.state_dict(), expected)
    assert reader.tokenizer.get_vocab() == model.tokenizer.get_vocab()


def test_incomplete_checkpoints_are_refused(tmp_path, checkpoint):
    folder = shutil.copytree(checkpoint, tmp_path / "copy")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    with pytest.raises(FileNotFoundError, match="has no vocabulary"):
        Bert(weights=folder)
    samples.architecture(num_hidden_layers=3).save_pretrained(folder)
    with pytest.raises(ValueError, match=r"does not fit its config.json.*layer\.2"):
        Bert(weights=folder)
    (folder / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(ValueError, match="damaged"):
        Bert(weights=folder)
    transformers.GPT2Config().save_pretrained(folder)
    with pytest.raises(ValueError, match="'gpt2', which is no BERT-family encoder"):
        Bert(weights=folder)
    (folder / "config.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        Bert(weights=folder)


def test_a_stored_configuration_cannot_name_code_to_load(checkpoint):
    stored = Bert(weights=checkpoint).config
    assert str(checkpoint) not in json.dumps(stored)
    extras = {"auto_map": {"AutoModel": "module.Class"}, "attn_implementation": "owner/kernel"}
    config = pretrained.rebuilt_config(stored["architecture"] | extras)
    assert not hasattr(config, "auto_map") and config._attn_implementation is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "ner"}, "task='ner' is unknown"),
        ({"task": "pretraining", "classes": 3}, "classes= is for classification"),
        ({"classes": ["a", "a"]}, "all different"),
        ({"classes": 1}, "two or more"),
        ({"max_length": 65}, "max_length=65 .* this model's 64"),
        ({"overlap": 8}, "overlap is for the task question-answering"),
        ({"tokenizer": samples.byte_tokenizer()}, "tokenizer has 262 tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_are_named(checkpoint, options, message):
    with pytest.raises(ValueError, match=message):
        Bert(weights=checkpoint, **options)


def test_text_that_was_not_loaded_is_refused_with_the_way_out(tmp_path):
    model, data = model_and_data("question-answering", tmp_path)
    read = model.read(tmp_path / "squad.json", model.task)
    for given in (["a", "b"], np.array(["a"]), [("a", "b")], tmp_path, read):
        for method in (model.fit, model.evaluate, model.predict):
            with pytest.raises(TypeError, match=r"x is text or a path.*model\.load_data"):
                method(given)
    with pytest.raises(TypeError, match="validation_data is text"):
        model.fit(data, validation_data=read)
    with pytest.raises(ValueError, match="need every question's answers"):
        model.fit(model.load_data([("which?", "half a pair \ud800")]), verbose=0)


def test_roberta_runs_at_the_longest_row_allowed():
    shape = samples.architecture("roberta", vocab_size=262)
    model = Bert(architecture=shape, tokenizer=samples.byte_tokenizer())
    assert model.config["max_length"] == 62
    with pytest.warns(UserWarning, match="cut short"):
        assert len(model.classify(["x" * 200])) == 1


@pytest.fixture(scope="module")
def kept_models():
    """Living models share their worker, which is slow to start."""
    models = []
    yield models
    models.clear()


@pytest.mark.parametrize("task", ["question-answering", "pretraining"])
def test_two_stages_learn_what_one_does(tmp_path, task, kept_models):
    results = []
    for options in ({}, {"layers_per_ipu": [1, 1]}):
        torch.manual_seed(0)
        model, data = model_and_data(task, tmp_path)
        kept_models.append(model)
        # One row a pass at one width, so that a single shape is traced.
        data.format = dataclasses.replace(data.format, pad_to_multiple_of=24)
        model.compile("sgd", learning_rate=0.5, jit_compile=False, micro_batch_size=1, **options)
        history = model.fit(data, batch_size=len(data), validation_data=data, verbose=0)
        logs = {name: values[0] for name, values in history.history.items()}
        results.append((logs, model.module.state_dict()))
    assert results[1][0] == pytest.approx(results[0][0], rel=1e-4)
    torch.testing.assert_close(results[1][1], results[0][1])


@pytest.mark.parametrize(
    ("options", "multiple", "widths"),
    [
        ({}, None, {3, 10, 11, 20}),
        ({"layers_per_ipu": 1}, None, {8, 16, 24}),
        ({"jit_compile": True}, None, {8, 16, 24}),
        ({"jit_compile": True}, 10, {10, 20}),
    ],
)
def test_traced_steps_get_few_widths_unless_the_padding_is_given(
    tmp_path, monkeypatch, options, multiple, widths
):
    model, _ = model_and_data("classification", tmp_path)
    data = model.load_data(["cat " * n for n in (1, 8, 9, 18)], pad_to_multiple_of=multiple)
    model.compile(**options)
    for method in ("fit", "evaluate", "predict"):
        monkeypatch.setattr(ik.Model, method, lambda _, given: given)
        rows = getattr(model, method)(data)
        assert {rows.collate([row])["input_ids"].shape[1] for row in rows} == widths
    assert data.format.pad_to_multiple_of == multiple


def test_a_published_reader_answers_real_questions(hub_model, shared_data):
    model = Bert(
        "question-answering", hub_model("distilbert/distilbert-base-cased-distilled-squad")
    )
    question = model.read(shared_data("xquad"), model.task).questions[0]
    model.configure(max_length=128)
    assert len(model.load_data([question])) > 2
    assert model.answer([question])[0]["answer"] == question.answers[0].text == "308"
