"""Rows of text become the tokens that TRL, or a loop by hand, would make of them."""

import copy
import json
import warnings
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow
import pytest
import torch
import transformers
import trl
from torch import nn
from torch.utils.data import DataLoader

import ipukeras as ik
from ipukeras.integrations import ChatTemplate
from tests.support import texts
from tests.support.texts import PAIRS, said

TEMPLATES = Path(trl.__file__).parent / "chat_templates"


def compiled(module=None, tokenizer=None, **options):
    model = ik.Model(module or texts.model(), processor=tokenizer or texts.tokenizer())
    model.compile("sgd", learning_rate=0.1, **options)
    return model


def ours(rows, tokenizer, module=None):
    model = compiled(module, tokenizer)
    seen = texts.seen_by(model.module)
    model.evaluate(rows, batch_size=3, verbose=0)
    return seen[-len(rows) :]


def of_trl(rows, tokenizer, folder, module=None, **options):
    config = trl.SFTConfig(str(folder), use_cpu=True, bf16=False, report_to=[], **options)
    data = datasets.Dataset.from_list(rows)
    trainer = trl.SFTTrainer(
        module or texts.model(), config, train_dataset=data, processing_class=tokenizer
    )
    return [(row["input_ids"], row["labels"]) for row in trainer.train_dataset]


def as_conversations():
    return [{"prompt": r["messages"][:-1], "completion": r["messages"][-1:]} for r in texts.chats()]


@pytest.mark.filterwarnings("ignore:A prompt's last token")
@pytest.mark.parametrize("around", ["$A", "<s> $A"])
@pytest.mark.parametrize(
    "rows",
    [
        [{"text": prompt + answer} for prompt, answer in PAIRS] + [{"text": "Done.</s>"}],
        [*texts.completions(), {"prompt": "Say hel", "completion": "lo"}],
        as_conversations(),
    ],
    ids=["text", "completions", "conversations"],
)
def test_ids_and_labels_are_those_of_trl(rows, around, tmp_path):
    assert ours(rows, texts.tokenizer(around)) == of_trl(rows, texts.tokenizer(around), tmp_path)


def test_a_real_chat_tokenizer_gives_the_ids_and_labels_of_trl(hub_model, tmp_path):
    name = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    rows = [*texts.chats(), {"messages": said("Ünï 你好 🙂", "🙂 ok", "ok", "ok", "bye")}]
    rows[0]["messages"][1]["content"] = "\n  spaced \n"
    module = texts.model(vocab_size=len(tokenizer))
    found = ours(rows, tokenizer, copy.deepcopy(module))
    assert found == of_trl(rows, tokenizer, tmp_path, module, assistant_only_loss=True)


@pytest.mark.parametrize(
    "family",
    [
        "llama3",
        "llama3_2",
        "qwen2_5",
        "gemma",
        "gemma3",
        "phi3",
        "phi4",
        "mistral",
        "cohere",
        "llama3_1_v2",
        "glm4moe",
    ],
)
def test_the_turns_are_found_as_in_the_templates_that_trl_has_marked(family):
    tokenizer = texts.tokenizer()
    tokenizer.add_tokens(["<|endoftext|>", "<|eot_id|>", "<|im_end|>", "<end_of_turn>"], True)
    tokenizer.add_tokens(["<|start_header_id|>", "<|end_header_id|>"], True)
    marked = (TEMPLATES / f"{family}_training.jinja").read_text()
    long = said(*(text for pair in PAIRS for text in pair))
    long[3]["content"] += " \n"
    for messages in (texts.chats()[2]["messages"], texts.chats()[3]["messages"], long):
        wanted = tokenizer.apply_chat_template(
            messages, chat_template=marked, return_assistant_tokens_mask=True
        )
        for template in ((TEMPLATES / f"{family}.jinja").read_text(), marked):
            tokenizer.chat_template = template
            ids, mask = ChatTemplate(tokenizer).tokens(messages, {})
            assert (ids.tolist(), mask.tolist()) == (wanted.input_ids, wanted.assistant_masks)


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}<|{{ m.role }}|>{% if m.role == 'assistant' %}{% generation %}"
        "{{ m.content }}{% endgeneration %}{% else %}{{ m.content }}{% endif %}<|end|>{% endfor %}",
        # Later turns change earlier ones here.
        "{{ messages | length }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>"
        "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}",
        # This one shows nothing of a content that is a string.
        "{% for m in messages %}<|{{ m.role }}|>{% for p in m.content %}{{ p.text }}{% endfor %}"
        "<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}",
    ],
)
def test_each_answer_is_learned_with_its_end_token_whatever_the_template(template):
    tokenizer = texts.tokenizer(template=template)
    ((_, labels),) = ours([{"messages": said("Two", "Two", "Red", "Two Red")}], tokenizer)
    assert tokenizer.decode([each for each in labels if each >= 0]) == "Two<|end|>Two Red<|end|>"


@pytest.mark.parametrize("family", ["qwen2_5", "gemma4_v7"])
def test_tools_reach_the_template_and_their_results_are_not_learned(family):
    tokenizer = texts.tokenizer(template=(TEMPLATES / f"{family}.jinja").read_text())
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    tools = json.dumps(
        [{"type": "function", "function": {"name": "ADDER", "description": "Adds."}}]
    )
    messages = [
        *said("Add."),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "RESULT"},
        {"role": "assistant", "content": "Done."},
    ]
    rows = datasets.Dataset.from_list([{"messages": messages, "tools": tools}])
    ((ids, labels),) = ours(rows, tokenizer, texts.model(max_position_embeddings=1000))
    learned = tokenizer.decode([each for each in labels if each >= 0])
    assert "ADDER" in tokenizer.decode(ids) and "RESULT" in tokenizer.decode(ids)
    assert "add" in learned and "Done." in learned and "RESULT" not in learned


class Rows(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, at):
        return self.rows[at]


def columns(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


CONTAINERS = {
    "list": list,
    "frame": pd.DataFrame,
    "frame from parquet": lambda rows: pyarrow.Table.from_pylist(rows).to_pandas(),
    "arrow": pyarrow.Table.from_pylist,
    "columns": columns,
    "data set": datasets.Dataset.from_list,
    "data set as tensors": lambda rows: datasets.Dataset.from_list(rows).with_format("torch"),
    "stream": lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset(),
    "own data set": Rows,
    "loader of lists": lambda rows: DataLoader(rows, 2, collate_fn=list),
    "loader of columns": lambda rows: DataLoader(rows, 2, collate_fn=columns),
}


def by_hand(module, encoded, size=2):
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for at in range(0, len(encoded), size):
        ids, labels = ([torch.tensor(row[n]) for row in encoded[at : at + size]] for n in (0, 1))
        pad = nn.utils.rnn.pad_sequence
        labels = pad(labels, True, -100) if labels[0].ndim else torch.stack(labels)
        mask = pad(list(map(torch.ones_like, ids)), True)
        module.train()(input_ids=pad(ids, True), attention_mask=mask, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return module.state_dict()


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("form", [texts.chats, texts.completions])
def test_every_container_trains_as_a_plain_loop(container, form):
    rows = [row | {"source": "a book", "id": at} for at, row in enumerate(form())]
    model = compiled()
    data = CONTAINERS[container](rows)
    model.fit(data, batch_size=2, shuffle=False, validation_data=data, verbose=0)
    wanted = by_hand(texts.model(), ours(rows, texts.tokenizer()))
    torch.testing.assert_close(model.module.state_dict(), wanted)


@pytest.mark.parametrize("collate", [None, list])
@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_loaders_pairs_are_prompts_and_completions(collate, size):
    model = compiled()
    found = model.evaluate(DataLoader(PAIRS, size, collate_fn=collate), verbose=0)
    assert found == pytest.approx(model.evaluate(texts.completions(), verbose=0))


def test_a_generators_pairs_are_read_as_its_first_batch_shows_or_refused():
    model = compiled()
    wanted = pytest.approx(model.evaluate(texts.completions(), verbose=0))
    assert model.evaluate(iter(DataLoader(PAIRS, 3)), verbose=0) == wanted
    assert model.evaluate(iter([PAIRS[:4], PAIRS[4:]]), verbose=0) == wanted
    with pytest.raises(ValueError, match="rows or columns"):
        model.evaluate(iter([PAIRS[:2]]), verbose=0)


def test_validation_text_is_not_taken_for_columns_or_for_a_pair():
    model, words = compiled(), ("One, two.", "Say hello")
    sets = {"pair": list(words), "frame": pd.DataFrame(texts.chats())}
    logs = model.fit(words, validation_data=sets, verbose=0).history
    for name, data in sets.items():
        assert logs[f"val_{name}_loss"] == [model.evaluate(data, verbose=0)]
    logs = model.fit(words, validation_data=list(words), verbose=0).history
    assert logs["val_loss"] == [model.evaluate(words, verbose=0)]


def test_weights_beside_rows_that_hold_their_labels_stay_weights():
    model = compiled(texts.model("BertForSequenceClassification"), loss="crossentropy")
    rows = [{"text": "One", "label": 0}, {"text": "Say hello", "label": 1}]
    found = model.evaluate(rows, sample_weight=np.array([2.0, 0.0]), verbose=0)
    assert found == pytest.approx(model.evaluate(rows[:1], verbose=0))


def test_a_stream_of_named_labels_asks_for_the_names():
    stream = CONTAINERS["stream"]([{"text": "One", "label": "odd"}])
    with pytest.raises(ValueError, match="class_names"):
        compiled(texts.model("BertForSequenceClassification")).fit(stream, verbose=0)


def test_a_completion_beside_messages_is_their_answer():
    asked, tokenizer = said("One", "Two", "Three"), texts.tokenizer()
    rows = [{"messages": asked, "completion": "Four"}, {"prompt": asked, "completion": "Four"}]
    first, second = ours(rows, tokenizer)
    assert first == second
    assert tokenizer.decode([each for each in first[1] if each >= 0]) == "Four<|end|>\n"


def test_a_prompt_that_merges_with_its_completion_is_reported():
    with pytest.warns(UserWarning, match="Move the space"):
        ours([{"prompt": "Say ", "completion": "hello"}], texts.tokenizer())


def test_labels_whose_end_token_is_not_last_are_left_as_the_tokenizer_made_them():
    tokenizer = texts.tokenizer("$A </s> <s>")  # as mBART's, which end in their language
    ((_, labels),) = ours(
        texts.completions()[:1], tokenizer, texts.model("T5ForConditionalGeneration")
    )
    assert labels == tokenizer(PAIRS[0][1]).input_ids


def test_whole_numbers_serve_as_several_yes_or_no_labels():
    model = compiled(texts.model("BertForSequenceClassification"))
    found = [model.evaluate([{"text": "One", "label": y}], verbose=0) for y in ([1, 0], [1.0, 0.0])]
    assert found[0] == found[1] == model.evaluate(["One"], [[1, 0]], verbose=0)


def test_truth_values_serve_as_two_classes():
    models = [compiled(texts.model("BertForSequenceClassification")) for _ in range(2)]
    found = models[0].evaluate(["One", "Two"], [True, False], verbose=0)
    assert found == models[1].evaluate(["One", "Two"], [1, 0], verbose=0)


def test_the_names_of_a_tokenised_data_sets_classes_replace_the_checkpoints():
    model = ik.Model(texts.model("BertForSequenceClassification", id2label={0: "no", 1: "yes"}))
    model.compile("sgd")
    rows = datasets.Dataset.from_list([{"input_ids": [4, 5], "label": y} for y in ("odd", "even")])
    model.fit(rows.class_encode_column("label"), verbose=0)
    assert model.class_names == ["even", "odd"]


def test_an_assigned_processor_is_used():
    model, other = compiled(), texts.tokenizer(template=texts.TEMPLATE.replace("\\n", "::"))
    model.test_on_batch(texts.chats())
    model.processor = other
    wanted = compiled(tokenizer=other).evaluate(texts.chats(), verbose=0)
    assert model.test_on_batch(texts.chats()) == pytest.approx(wanted)


def test_validating_on_preferences_asks_for_a_test_step_before_training():
    class Own(ik.Model):
        def train_step(self, data):
            raise AssertionError

    model = Own(texts.model(), texts.tokenizer())
    model.compile("sgd")
    with pytest.raises(ValueError, match="test_step"):
        model.fit([{"prompt": "a", "chosen": " b", "rejected": " c"}] * 2, validation_split=0.5)


def test_a_table_may_mix_the_forms():
    rows = [*texts.chats()[:2], *texts.completions()[:2], {"text": "One, two."}]
    assert ours(pd.DataFrame(rows), texts.tokenizer()) == ours(rows, texts.tokenizer())


@pytest.mark.parametrize("family", ["T5ForConditionalGeneration", "BartForConditionalGeneration"])
def test_an_encoder_decoder_reads_the_prompt_and_learns_the_completion(family):
    tokenizer = texts.tokenizer("$A </s>")
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 2} if "Bart" in family else {}
    model = compiled(texts.model(family, **sizes), tokenizer)
    prompts, answers = map(list, zip(*PAIRS, strict=True))
    model.fit(prompts, answers, batch_size=2, shuffle=False, verbose=0)
    encoded = [(tokenizer(a).input_ids, tokenizer(text_target=b).input_ids) for a, b in PAIRS]
    wanted = by_hand(texts.model(family, **sizes), encoded)
    torch.testing.assert_close(model.module.state_dict(), wanted, atol=1e-4, rtol=1e-4)
    assert model.class_names is None


@pytest.mark.parametrize("form", ["rows", "frame", "x and y", "series", "class label", "loader"])
def test_a_classifier_learns_its_labels_and_keeps_their_names(form):
    tokenizer, words = texts.tokenizer("<s> $A </s>"), [prompt for prompt, _ in PAIRS]
    names = ["spam", "ham", "ham", "spam", "ham"]
    rows = [{"text": text, "label": name} for text, name in zip(words, names, strict=True)]
    model = compiled(texts.model("BertForSequenceClassification"), tokenizer)
    model.class_names = ["ham", "spam"] if form == "loader" else None
    data = {
        "rows": lambda: [rows],
        "frame": lambda: [pd.DataFrame(rows)],
        "x and y": lambda: [words, names],
        "series": lambda: [pd.Series(words), pd.Series(names)],
        "class label": lambda: [datasets.Dataset.from_list(rows).class_encode_column("label")],
        "loader": lambda: [DataLoader(list(zip(words, names, strict=True)), 2)],
    }[form]()
    model.fit(*data, batch_size=2, shuffle=False, verbose=0)
    encoded = [(tokenizer(row["text"]).input_ids, int(row["label"] == "spam")) for row in rows]
    plain = texts.model("BertForSequenceClassification")
    torch.testing.assert_close(model.module.state_dict(), by_hand(plain, encoded))
    assert model.class_names == ["ham", "spam"]
    logits = plain.eval()(**tokenizer(words, padding=True, return_tensors="pt")).logits.detach()
    for found in (model.predict(words, verbose=0), model.predict_on_batch(rows)):
        np.testing.assert_allclose(found["logits"], logits, atol=1e-5)


def test_the_one_batch_methods_and_plan_take_text():
    rows, model = texts.chats()[:2], compiled()
    assert model.plan(rows).peak_bytes > 0
    loss = model.evaluate(rows, verbose=0)
    assert [model.test_on_batch(rows), model.train_on_batch(rows)] == pytest.approx([loss] * 2)


class Bigram(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(texts.VOCABULARY, texts.VOCABULARY)

    def forward(self, input_ids, attention_mask):
        return self.table(input_ids)


def test_a_module_that_only_gives_logits_learns_the_next_token():
    model = compiled(Bigram(), loss="crossentropy", class_axis=-1)
    ids = torch.tensor([*texts.tokenizer()("Say hello").input_ids, 2])
    wanted = nn.functional.cross_entropy(model.module.table(ids[:-1]), ids[1:]).item()
    assert model.evaluate([{"text": "Say hello"}], verbose=0) == pytest.approx(wanted)


@pytest.mark.parametrize("container", ["list", "stream", "own data set"])
def test_long_rows_are_cut_and_counted_once(container):
    rows = [{"text": "one two " * count} for count in (1, 30, 1, 30, 30)]
    model = compiled(tokenizer=texts.tokenizer(model_max_length=20))
    seen = texts.seen_by(model.module)
    with warnings.catch_warnings(record=True, action="always") as found:
        model.fit(CONTAINERS[container](rows), batch_size=2, epochs=2, verbose=0)
    (message,) = [str(each.message) for each in found if "too long" in str(each.message)]
    assert "3 of 5 rows" in message and "20 tokens" in message
    assert max(len(ids) for ids, _ in seen) == 20


def test_a_classifiers_long_row_keeps_its_end_token_and_fits_the_positions():
    module = texts.model("RobertaForSequenceClassification", max_position_embeddings=12)
    with pytest.warns(UserWarning, match="1 of 1 rows"):
        ((ids, _),) = ours([{"text": "one " * 30, "label": 1}], texts.tokenizer("$A </s>"), module)
    assert (len(ids), ids[-1]) == (11, 2)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": said("Anyone?")}, "nothing to learn: no message has the role 'assistant'"),
        ({"text": ""}, "nothing to learn: its text is empty"),
        ({"prompt": "Hi", "answer": "Ho"}, "nothing to learn: it has no completion"),
        ({"prompt": "Hi", "completion": float("nan")}, "nothing to learn"),
        ({"prompt": "one " * 200, "completion": "two"}, "nothing to learn: it is too long"),
        ({"prompt": "Hi", "completion": None, "text": "Hi"}, "it has no completion"),
        ({"prompt": "Hi", "completion": 4}, "completion must be a string"),
        ({"messages": '[{"role": "user"}]'}, "messages must be a list"),
        ({"messages": [{"role": "user", "content": None}]}, "has no content"),
        ({"text": "Hi", "image": np.zeros(3)}, "has an image"),
        ({"text": "Hi", "completion": "Ho"}, "a completion, but no prompt"),
        ({"question": "Hi"}, "a row needs text"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "train_step of your own"),
    ],
)
def test_a_bad_row_is_named_before_any_update(row, message):
    model = compiled()
    with pytest.raises(ValueError, match=f"Row 5 cannot be used.*{message}"):
        model.fit([*texts.chats(), row], batch_size=1, shuffle=False, verbose=0)
    torch.testing.assert_close(model.module.state_dict(), texts.model().state_dict())


@pytest.mark.parametrize(
    ("family", "message"),
    [
        ("BertForMaskedLM", "DataCollatorForLanguageModeling"),
        ("BertForSequenceClassification", "has no label"),
        ("T5ForConditionalGeneration", "needs prompt and completion"),
    ],
)
def test_bare_text_is_refused_where_it_would_teach_nothing(family, message):
    with pytest.raises(ValueError, match=message):
        compiled(texts.model(family)).fit([{"text": "Say hello"}], verbose=0)


@pytest.mark.parametrize("container", ["list", "frame", "columns", "data set", "stream"])
@pytest.mark.parametrize("rows", [texts.chats(), texts.completions(), [{"text": "a b", "id": 1}]])
def test_text_without_a_processor_says_what_to_do(container, rows):
    model = ik.Model(texts.model())
    model.compile("sgd")
    with pytest.raises(ValueError, match="processor="):
        model.fit(CONTAINERS[container](rows), verbose=0)


def test_a_librarys_errors_get_the_way_out():
    t5 = texts.model("T5ForConditionalGeneration")
    classifier = texts.model("GPT2ForSequenceClassification", pad_token_id=None)
    with pytest.raises(ValueError, match="call generate"):
        compiled(t5).predict(["One"], verbose=0)
    with pytest.raises(ValueError, match=r"config\.pad_token_id"):
        compiled(classifier).fit(["One", "Two"], [0, 1], verbose=0)
    with pytest.raises(IndexError, match="num_labels"):
        compiled(texts.model("BertForSequenceClassification")).fit(
            ["One"] * 3, list("abc"), verbose=0
        )


def test_a_missing_template_and_a_wrong_processor_are_named():
    with pytest.raises(ValueError, match="no chat template"):
        compiled(tokenizer=texts.tokenizer(template=None)).fit(texts.chats(), verbose=0)
    with pytest.raises(TypeError, match="processor is a str"):
        ik.Model(texts.model(), processor="gpt2")


def test_a_resumed_run_on_text_ends_with_the_same_bits(tmp_path):
    def run(folder, stop=None):
        def interrupt(batch, logs):
            if batch == stop:
                raise KeyboardInterrupt

        model = compiled(seed=1, metrics=["cer"], generation={"max_new_tokens": 3})
        backup = ik.callbacks.BackupAndRestore(folder, save_freq=1)
        hook = ik.callbacks.LambdaCallback(on_train_batch_end=interrupt)
        options = {"validation_split": 0.2, "callbacks": [backup, hook], "verbose": 0}
        return model, model.fit(texts.chats(), batch_size=1, epochs=2, **options).history

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "a", stop=2)
    (resumed, logs), (whole, wanted) = run(tmp_path / "a"), run(tmp_path / "b")
    torch.testing.assert_close(
        resumed.module.state_dict(), whole.module.state_dict(), atol=0, rtol=0
    )
    assert logs == wanted


def test_whisper_learns_and_transcribes_sound(hub_model):
    name = hub_model("openai/whisper-tiny")
    processor = transformers.AutoProcessor.from_pretrained(name, language="en", task="transcribe")
    sizes = {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1}
    config = transformers.AutoConfig.from_pretrained(name, **sizes)
    module = transformers.WhisperForConditionalGeneration(config).eval()
    module.generation_config = transformers.GenerationConfig.from_pretrained(name)
    sounds = [np.random.default_rng(size).normal(size=size) for size in (4000, 9000)]
    answers = ["Hello.", "Good day to you."]
    rows = [
        {"audio": {"array": sound, "sampling_rate": 16000}, "text": text}
        for sound, text in zip(sounds, answers, strict=True)
    ]
    features = processor(sounds, sampling_rate=16000, return_tensors="pt").input_features
    target = processor.tokenizer(answers, padding=True, return_tensors="pt")
    labels = target.input_ids.masked_fill(target.attention_mask == 0, -100)[:, 1:]
    ids = module.generate(features, language="en", task="transcribe", max_new_tokens=3)
    model = compiled(module, processor, metrics=["wer"], generation={"max_new_tokens": 3})
    loss, errors = model.evaluate(rows, verbose=0)
    assert loss == pytest.approx(module(features, labels=labels).loss.item(), rel=1e-4)
    assert errors >= 1
    wanted = processor.batch_decode(ids, skip_special_tokens=True)
    assert model.generate(rows) == model.generate(sounds) == wanted
    with pytest.raises(ValueError, match="8000 Hz"):
        model.fit([{"audio": {"array": sounds[0], "sampling_rate": 8000}, "text": "a"}], verbose=0)
    with pytest.raises(ValueError, match="8000 Hz"):
        model.generate([{"audio": sounds[0], "sampling_rate": 8000}])


@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 1, "recompute": True}])
def test_a_step_of_ones_own_calls_the_module_as_fit_does(options):
    class Own(ik.Model):
        def train_step(self, data):
            return {"loss": self.minimize(lambda batch: self(batch).loss, data)}

    rows = [{"text": text, "label": at % 2, "source": "a"} for at, (text, _) in enumerate(PAIRS)]
    models = [
        kind(texts.model("BertForSequenceClassification"), texts.tokenizer())
        for kind in (Own, ik.Model)
    ]
    for model in models:
        model.compile("sgd", **options)
        model.fit(rows, batch_size=3, shuffle=False, verbose=0)
    torch.testing.assert_close(*(model.module.state_dict() for model in models))


@pytest.mark.parametrize("container", ["list", "own data set"])
def test_a_step_of_ones_own_gets_the_other_columns_with_their_gaps(container):
    class Own(ik.Model):
        def test_step(self, data):
            seen.update(data)
            return {"loss": self({name: data[name] for name in ("input_ids", "labels")}).loss}

    first, second = texts.completions()[:2]
    first |= {"label": True, "score": None, "about": {"id": 1}}
    second |= {"label": False, "score": 2.0, "about": None, "note": "a"}
    model, seen = Own(texts.model(), texts.tokenizer()), {}
    model.compile("sgd")
    model.evaluate(CONTAINERS[container]([first, second]), verbose=0)
    assert seen["label"].tolist() == [True, False]
    found = [list(seen[name]) for name in ("score", "about", "note")]
    assert found == [[None, 2.0], [{"id": 1}, None], [None, "a"]]


def test_calling_the_model_hands_a_dict_or_a_tuple_whole_to_a_forward_that_needs_it_so():
    class Whole(nn.Module):
        def forward(self, batch):
            return batch

    class Parts(nn.Module):
        def forward(self, a, b=0):
            return a, b

    for x in ({"a": 1, "b": 2}, {"batch": 1, "b": 2}, (1, 2)):
        assert ik.Model(Whole())(x) == x
    model = ik.Model(Parts())
    assert model({"a": 1, "b": 2, "label": 3}) == model((1, 2)) == model({"a": 1}, b=2) == (1, 2)


def test_a_subclass_may_keep_a_processor_of_its_own():
    model = ik.Model(nn.Linear(1, 1))
    assert model.processor is None
    model.processor = str.split
    model.compile("sgd", "mse")
    assert model.evaluate(torch.ones(2, 1), torch.ones(2, 1), verbose=0) >= 0
