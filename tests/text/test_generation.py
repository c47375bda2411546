"""`generate` gives what one row at a time would, and its text is scored as the libraries do."""

import csv

import datasets
import jiwer
import pandas as pd
import peft
import pytest
import sacrebleu
import torch
import transformers
from rouge_score.rouge_scorer import RougeScorer
from torch.utils.data import DataLoader

import ipukeras as ik
from ipukeras.integrations import TEXT_SCORES
from tests.support import texts
from tests.support.language_models import lora
from tests.support.texts import PAIRS, said

PROMPTS = [prompt for prompt, _ in PAIRS]
NAMES = ["exact_match", "rouge", "bleu", "wer", "cer"]


def alone(module, ids, **options):
    ids = torch.tensor([ids])
    row = module.eval().generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)[0]
    return row[1 if module.config.is_encoder_decoder else ids.shape[1] :].tolist()


def prompt_tuned():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return peft.get_peft_model(texts.model(), config)


DECODER = {"decoder_layers": 1, "decoder_attention_heads": 2, "init_std": 0.5}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 10}
LONG_ROPE |= {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
MODULES = {
    "llama": texts.model,
    "gpt2": lambda: texts.model("GPT2LMHeadModel", pad_token_id=None),
    "lora": lambda: lora(texts.model()),
    "prompt tuning": prompt_tuned,
    "no position_ids": lambda: texts.model("BartForCausalLM", **DECODER),
    "mamba": lambda: texts.model("MambaForCausalLM"),
    "long rope": lambda: texts.model(rope_parameters=LONG_ROPE),
    "t5": lambda: texts.model("T5ForConditionalGeneration", initializer_factor=5.0),
    "bart": lambda: texts.model("BartForConditionalGeneration", **DECODER),
}


@pytest.mark.filterwarnings("ignore:Position ids")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {"max_new_tokens": 6}) for kind in MODULES),
        ("llama", {"max_length": 14}),
        ("llama", {"max_new_tokens": 6, "repetition_penalty": 0.3}),
        ("llama", {"max_new_tokens": 6, "no_repeat_ngram_size": 1}),
        ("llama", {"max_new_tokens": 6, "num_beams": 3}),
        ("llama", {"max_new_tokens": 6, "prompt_lookup_num_tokens": 2}),
        ("t5", {"max_new_tokens": 6, "num_beams": 2}),
    ],
)
def test_a_batch_gives_what_each_row_alone_would(kind, options):
    module = MODULES[kind]()
    rows = [torch.randint(3, 300, (length,)).tolist() for length in (2, 9, 1, 5, 9, 3, 7)]
    # So that rows end at different times.
    options = options | {"eos_token_id": [2, *alone(module, rows[3], **options)[2:3]]}
    wanted = [alone(module, row, **options) for row in rows]
    assert ik.Model(module.train()).generate(rows, batch_size=4, **options) == wanted
    assert module.training


def test_rows_of_like_length_go_together_and_are_padded_on_the_left():
    module, masks = texts.model(), []
    module.register_forward_pre_hook(
        lambda _, args, given: masks.append(given["position_ids"].tolist()), with_kwargs=True
    )
    ik.Model(module).generate([[5], [5] * 4, [5] * 2, [5] * 3], 2, max_new_tokens=1)
    assert masks == [[[0, 1, 2, 3], [0, 0, 1, 2]], [[0, 1], [0, 0]]]


def test_text_and_conversations_are_answered_without_their_prompts():
    module, tokenizer = texts.model(), texts.tokenizer("<s> $A", pad_token=None)
    asked = [tokenizer(each).input_ids for each in PROMPTS]
    asked += [tokenizer.apply_chat_template(said("Hi"), add_generation_prompt=True).input_ids]
    wanted = [alone(module, each, max_new_tokens=5) for each in asked]
    wanted = tokenizer.batch_decode(wanted, skip_special_tokens=True)
    model = ik.Model(module, processor=tokenizer)
    model.compile("sgd", generation={"max_new_tokens": 5})
    assert model.generate([*PROMPTS, said("Hi")]) == wanted
    assert model.generate([{"messages": said("Hi", "Ho")}]) == model.generate(said("Hi"))
    rows = texts.completions()
    stream = datasets.Dataset.from_list(rows).to_iterable_dataset()
    padded = texts.tokenizer("<s> $A")(PROMPTS, padding=True, return_tensors="pt")
    beside = [{"prompt": prompt, "text": prompt + answer} for prompt, answer in PAIRS]
    for x in (
        rows,
        beside,
        pd.DataFrame(rows),
        pd.Series(PROMPTS),
        stream,
        padded,
        DataLoader(PROMPTS, 2),
    ):
        assert model.generate(x) == wanted[:-1]
    assert (model.generate(PROMPTS[0]), model.generate([])) == (wanted[:1], [])
    assert (tokenizer.padding_side, tokenizer.pad_token) == ("right", None)


@pytest.fixture(scope="module")
def taught():
    """It knows the answers, and ends them with a token that its configuration does not name."""
    model = ik.Model(texts.model(hidden_size=32, initializer_range=0.05), texts.tokenizer())
    model.compile("adam", learning_rate=0.02)
    model.fit(texts.chats(), epochs=50, verbose=0)
    return model.module


def test_a_taught_model_stops_at_the_end_of_its_turn(taught):
    model = ik.Model(taught, texts.tokenizer())
    answers = [row["messages"][-1]["content"] for row in texts.chats()]
    assert model.generate(texts.chats(), max_new_tokens=40) == answers
    stopped = model.generate(texts.chats(), max_new_tokens=40, stop_strings=[","])
    assert stopped == ["".join(each.partition(",")[:2]) for each in answers]


def held_out():
    rows = texts.chats()
    rows[0]["messages"][-1]["content"] = "Red, like the sea at night."
    rows[2]["messages"][-1]["content"] = "Hello there, café!"
    return rows


def reference_scores(found, answers):
    pairs = list(zip(found, answers, strict=True))
    rouge = [RougeScorer(["rougeL"]).score(b, a)["rougeL"].fmeasure for a, b in pairs]
    return [
        sum(a == b for a, b in pairs) / len(pairs),
        sum(rouge) / len(pairs),
        sacrebleu.corpus_bleu(found, [answers]).score / 100,
        jiwer.wer(answers, found),
        jiwer.cer(answers, found),
    ]


@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 1}, {"replicas": 2}])
def test_the_scores_are_those_of_the_reference_libraries(taught, options):
    model, rows = ik.Model(taught, texts.tokenizer()), held_out()
    metrics = [*NAMES[:2], "accuracy", *NAMES[2:]]
    model.compile("sgd", metrics=metrics, generation={"max_new_tokens": 40}, **options)
    answers = [row["messages"][-1]["content"] for row in rows]
    wanted = reference_scores(model.generate(rows), answers)
    assert wanted[0] == 0.6
    for data, size in ((rows, 2), (datasets.Dataset.from_list(rows).to_iterable_dataset(), 3)):
        logs = model.evaluate(data, batch_size=size, verbose=0, return_dict=True)
        assert list(logs) == ["loss", *metrics]
        assert [logs[name] for name in NAMES] == pytest.approx(wanted)
    assert model.test_on_batch(rows, return_dict=True) == pytest.approx(logs, rel=1e-4)


def test_rows_that_are_tokenised_already_are_scored_on_their_last_answer(taught):
    model = ik.Model(taught, texts.tokenizer())
    model.compile("sgd", metrics=["exact_match"], generation={"max_new_tokens": 40})
    rows = []
    for row in held_out():
        prompt = model.processor.apply_chat_template(
            row["messages"][:-1], add_generation_prompt=True
        )
        ids, start = (
            model.processor.apply_chat_template(row["messages"]).input_ids,
            len(prompt.input_ids),
        )
        rows.append({"input_ids": ids, "labels": [-100] * start + ids[start:]})
    assert model.evaluate(rows, verbose=0)[1] == pytest.approx(0.6)


@pytest.mark.parametrize("kind", ["rouge1", "rouge2"])
def test_rouge_counts_words_as_its_authors_do_and_reads_other_scripts_too(kind):
    score = TEXT_SCORES[kind].function
    found, answer = "The café's 2 cats_ran, the cats ran.", "the cats ran to the café"
    assert score([found], [answer]) == pytest.approx(
        RougeScorer([kind]).score(answer, found)[kind][2]
    )
    for text in ("Привет, мир", "你好世界"):
        assert (score([text], [text]), score([""], [text])) == (1, 0)


def test_callbacks_monitor_the_scores_in_their_own_direction(tmp_path):
    model = ik.Model(texts.model(hidden_size=32, initializer_range=0.05), texts.tokenizer())
    options = {"metrics": ["rouge", "wer"], "generation": {"max_new_tokens": 8}}
    model.compile("adam", learning_rate=0.02, **options)
    callbacks = [
        ik.callbacks.ModelCheckpoint(tmp_path / "best.pt", "val_rouge", save_best_only=True),
        ik.callbacks.EarlyStopping("val_wer", patience=9, restore_best_weights=True),
        ik.callbacks.CSVLogger(tmp_path / "log.csv"),
    ]
    rows = texts.completions()
    run = {"max_updates": 32, "validate_every": 8, "callbacks": callbacks, "verbose": 0}
    logs = model.fit(rows, validation_data=rows, **run).history
    assert "rouge" not in logs and max(logs["val_rouge"]) > logs["val_rouge"][0]
    assert model.evaluate(rows, verbose=0)[2] == min(logs["val_wer"])
    assert "val_wer" in next(csv.reader((tmp_path / "log.csv").read_text().splitlines()))
    model.load_weights(tmp_path / "best.pt")
    assert model.evaluate(rows, verbose=0)[1] == max(logs["val_rouge"])


def test_sampling_for_a_score_or_in_a_hook_does_not_change_what_is_learned():
    def weights(samples):
        module = texts.model("GPT2LMHeadModel")
        module.transformer.drop.p = 0.3
        model, generation = (
            ik.Model(module, texts.tokenizer()),
            {"do_sample": True, "max_new_tokens": 3},
        )
        model.compile("sgd", metrics=["cer"] * samples, generation=generation, seed=0)
        hook = ik.callbacks.LambdaCallback(on_epoch_end=lambda *_: samples and model.generate("Hi"))
        model.fit(texts.chats(), epochs=2, validation_split=0.4, callbacks=[hook], verbose=0)
        return module.state_dict(), torch.rand(1)

    torch.testing.assert_close(weights(True), weights(False), atol=0, rtol=0)


@pytest.mark.parametrize("precision", ["float32", "mixed_bfloat16", "bfloat16"])
def test_a_frozen_half_base_generates_at_each_precision(precision):
    model = ik.Model(lora(texts.model().bfloat16()), texts.tokenizer())
    model.compile("sgd", precision=precision)
    assert [bool(each) for each in model.generate(PROMPTS[:2], max_new_tokens=3)] == [True] * 2


def test_a_file_without_the_processor_opens_without_the_metrics_of_text(tmp_path):
    model, file = ik.Model(lora(texts.model()), texts.tokenizer()), tmp_path / "small.pt"
    model.compile("sgd", metrics=["accuracy", "cer"], generation={"max_new_tokens": 2})
    model.save(file, trainable_only=True)
    whole = ik.load_model(file, ik.Model(lora(texts.model()), texts.tokenizer()))
    assert whole.evaluate(texts.chats(), verbose=0) == model.evaluate(texts.chats(), verbose=0)
    with pytest.warns(UserWarning, match="holds no processor"):
        bare = ik.load_model(file, lora(texts.model()))
    logs = bare.evaluate([{"input_ids": [4, 5], "labels": [4, 5]}], verbose=0, return_dict=True)
    assert list(logs) == ["loss", "accuracy"]


def test_what_a_template_sets_before_an_answer_is_not_scored():
    framed = "('<s>hmm<|system|> ' if m.role == 'assistant' else '') + m.content"
    tokenizer = texts.tokenizer(template=texts.TEMPLATE.replace("m.content", framed))
    model = ik.Model(texts.model(hidden_size=32, initializer_range=0.05), tokenizer)
    model.compile(
        "adam", None, ["exact_match"], learning_rate=0.02, generation={"max_new_tokens": 20}
    )
    rows = [{"messages": said("One", "Two")}, {"messages": said("Three", "Red")}]
    model.fit(rows, epochs=50, verbose=0)
    assert model.generate(rows) == ["hmm Two", "hmm Red"]
    assert model.evaluate(rows, verbose=0)[1] == 1


def answered(**answer):
    return {"messages": [*said("One"), {"role": "assistant", **answer}]}


def as_tokens(*answer):
    return {"input_ids": [9, 10, *answer, 2], "labels": [-100, -100, *answer, 2]}


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ({"prompt": "One", "completion": " two</s>"}, {"prompt": "One", "completion": " one"}),
        ({"prompt": "One", "completion": "<|user|>"}, {"prompt": "One", "completion": "<s>"}),
        (as_tokens(4), as_tokens(5)),
        (answered(tool_calls=[{"name": "dog"}]), answered(content="")),
        (answered(thinking="one", content="Two"), answered(thinking="one", content="Red")),
    ],
    ids=["end token", "special token", "tokenised", "call", "reasoning"],
)
def test_saying_just_what_was_taught_scores_full_marks_and_another_answer_none(right, wrong):
    framed = "(m.thinking + '<|system|>' if m.thinking else '') + m.content"
    framed += " + (m.tool_calls[0].name if m.tool_calls else '')"
    tokenizer = texts.tokenizer(template=texts.TEMPLATE.replace("m.content", framed))
    model = ik.Model(texts.model(hidden_size=32, initializer_range=0.05), tokenizer)
    options = {"learning_rate": 0.02, "generation": {"max_new_tokens": 12}}
    model.compile("adam", None, ["exact_match"], **options)
    model.fit([right], epochs=30, verbose=0)
    assert [model.evaluate([row], verbose=0)[1] for row in (right, wrong)] == [1, 0]


def test_special_tokens_are_kept_on_request():
    model = ik.Model(texts.model(), texts.tokenizer())
    options = {"max_new_tokens": 1, "sequence_bias": [[[4], 100.0]]}
    assert model.generate("One", **options) == [""]
    assert model.generate("One", skip_special_tokens=False, **options) == ["<|user|>"]


@pytest.mark.filterwarnings("ignore:.*too long")
def test_text_ends_where_a_table_of_positions_does():
    tokenizer = texts.tokenizer(truncation_side="left")
    model = ik.Model(texts.model("GPT2LMHeadModel", max_position_embeddings=16), tokenizer)
    model.compile("sgd", metrics=["cer"], generation={"max_new_tokens": 8, "eos_token_id": 0})
    assert len(ik.Model(model.module).generate([[5] * 13, [5]], max_new_tokens=8)[0]) == 3
    rows = [{"prompt": " one" * count, "completion": " two"} for count in (1, 13, 40)]
    assert model.evaluate(rows, verbose=0)[1] > 0
    rotary = texts.model(max_position_embeddings=4)
    assert ik.Model(rotary).generate([[5] * 6], max_new_tokens=3) == [
        alone(rotary, [5] * 6, max_new_tokens=3)
    ]


def test_mistakes_are_named_early():
    model, bare = ik.Model(texts.model(), texts.tokenizer()), ik.Model(texts.model())
    classifier = ik.Model(texts.model("BertForSequenceClassification"), texts.tokenizer())
    for call, message in [
        (lambda: model.compile(generation={"max_new_token": 3}), "max_new_token.* is no option"),
        (lambda: model.compile(generation=3), "must be a dict"),
        (lambda: model.generate("Hi", num_return_sequences=2), "one text for each input"),
        (lambda: ik.Model(MODULES["gpt2"]()).generate([[3], [3] * 200]), "Row 1 .* too long"),
        (lambda: model.generate(["Hi", None]), "Row 1 .* must be text"),
        (lambda: bare.generate(["Hi"]), "processor="),
        (lambda: bare.compile(metrics=["bleu"]), "processor="),
        (lambda: classifier.generate(["Hi"]), "cannot generate"),
        (lambda: classifier.compile(metrics=["wer"]), "cannot generate"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    model.compile("sgd", metrics=["rouge"])
    with pytest.raises(ValueError, match="something to ask"):
        model.fit([{"text": text} for text in PROMPTS], validation_split=0.4, verbose=0)
    assert model.history is None


def test_a_configuration_object_is_followed():
    module, config = texts.model(), transformers.GenerationConfig(max_new_tokens=4, num_beams=2)
    wanted = [alone(module, row, generation_config=config) for row in ([4, 5, 6], [7])]
    model = ik.Model(module)
    model.compile("sgd", generation={"max_new_tokens": 9})
    assert model.generate([[4, 5, 6], [7]], generation_config=config) == wanted
