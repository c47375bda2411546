"""What `save_pretrained` writes gives our predictions elsewhere, and files keep the processor."""

import copy
import json
import tempfile
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import ipukeras as ik
from tests.support.language_models import WORDS, lora, ragged, tiny, tiny_pair

TEXTS = ["a b c", "d", "e f", "g h a", "b b", "c d e f"]
IDS = torch.arange(3, 15).view(2, 6)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ik.set_random_seed(0)


def tokenizer():
    words = ["[PAD]", "[UNK]", "[SEP]", "[CLS]", "[MASK]", "my_file", *"abcdefghijklmnop"]
    made = transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)})
    made.add_tokens(["<new>"])
    made.chat_template = {"default": "{{ messages[0].content }}", "other": "a"}
    return made


def published(module, **options):
    module.save_pretrained("base")
    tokenizer().save_pretrained("base")
    return type(module).from_pretrained("base", **options)


def names_in(folder):
    return {each.name for each in Path(folder).iterdir()}


def snapshot(module):
    tensors = {n: t.flatten().view(torch.uint8).tolist() for n, t in module.state_dict().items()}
    settings = getattr(module, "generation_config", module.config)
    return tensors, repr(module), module.config.to_dict(), settings.to_dict()


@pytest.mark.parametrize("kind", ["whole", "adapter", "added", "merged"])
def test_a_pipeline_gives_the_classifiers_predictions_and_names(kind):
    published(tiny("BertModel", initializer_range=0.5))
    module = transformers.BertForSequenceClassification.from_pretrained("base", num_labels=3)
    if kind == "added":
        module.add_adapter(peft.LoraConfig(modules_to_save=["classifier"]))
    elif kind != "whole":
        module = lora(module, task_type="SEQ_CLS")
    model = ik.Model(module, processor=tokenizer())
    model.compile("adamw", learning_rate=0.05)
    model.fit([{"text": text, "label": "zyx"[at % 3]} for at, text in enumerate(TEXTS)], verbose=0)
    before = snapshot(module)
    model.save_pretrained("out", merge=kind == "merged")
    assert snapshot(module) == before
    assert ("adapter_config.json" in names_in("out")) == (kind in ("adapter", "added"))
    expected = torch.tensor(model.predict(TEXTS, verbose=0).logits).softmax(1)
    found = pipeline("text-classification", "out")(TEXTS, top_k=None)
    found = [[{e["label"]: e["score"] for e in row}[name] for name in "xyz"] for row in found]
    np.testing.assert_allclose(found, expected, atol=1e-5)
    if kind == "adapter":
        model.load_weights("out")
        with pytest.raises(ValueError, match="has no adapter"):
            ik.Model(tiny("BertForSequenceClassification", num_labels=3)).load_weights("out")


@pytest.mark.parametrize(
    "loss, outputs, activation",
    [
        (None, 1, torch.clone),
        ("mae", 1, torch.clone),
        (torch.nn.functional.mse_loss, 2, torch.clone),
        (torch.nn.BCEWithLogitsLoss(), 2, torch.sigmoid),
        ("binary_crossentropy", 3, torch.sigmoid),
        ("crossentropy", 2, lambda logits: logits.softmax(1)),
    ],
)
@pytest.mark.parametrize("in_rows", [False, True])
def test_a_pipeline_reads_the_outputs_as_the_loss_did(loss, outputs, activation, in_rows):
    published(tiny("BertModel", initializer_range=0.5))
    module = transformers.BertForSequenceClassification.from_pretrained("base", num_labels=outputs)
    model = ik.Model(lora(module, task_type="SEQ_CLS"), tokenizer())
    model.compile("adamw", loss)
    y = torch.rand(len(TEXTS), outputs).squeeze(1).tolist()
    rows = [{"text": text, "label": label} for text, label in zip(TEXTS, y, strict=True)]
    model.fit(*([rows] if in_rows else [TEXTS, y]), verbose=0)
    model.save_pretrained("out")
    expected = activation(torch.tensor(model.predict(TEXTS, verbose=0).logits))
    found = pipeline("text-classification", "out")(TEXTS, top_k=None)
    found = [[e["score"] for e in sorted(row, key=lambda e: e["label"])] for row in found]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_setting_on_which_a_pipeline_would_fail_is_left_to_its_call():
    model = ik.Model(tiny(), tokenizer())
    model.compile("sgd", generation={"max_new_tokens": 2, "stop_strings": ["a"]})
    with pytest.warns(UserWarning, match="cannot hold 'stop_strings'"):
        model.save_pretrained("out")
    assert pipeline("text-generation", "out")("b c")[0]["generated_text"].startswith("b c")


@pytest.mark.parametrize(
    "outputs, names, expected",
    [(3, "ab", ["a", "b", "LABEL_2"]), (1, "ab", ["b"]), (2, "abc", ["LABEL_0", "LABEL_1"])],
)
def test_names_that_do_not_fit_the_head_leave_a_sound_folder(outputs, names, expected, recwarn):
    model = ik.Model(tiny("BertForSequenceClassification", num_labels=outputs))
    model.class_names = names
    model.save_pretrained("out")
    assert list(type(model.module).from_pretrained("out").config.id2label.values()) == expected
    assert any("3 names for 2" in str(each.message) for each in recwarn) == (outputs == 2)


@pytest.mark.parametrize("in_loader", [False, True])
def test_a_checkpoint_has_the_collators_tokenizer_and_keeps_the_users(in_loader):
    words, model = tokenizer(), ik.Model(tiny("BertForSequenceClassification"))
    model.compile("adamw")
    rows = [{**words(text), "label": at % 2} for at, text in enumerate(TEXTS)]
    words.save_pretrained("out-1")
    words.add_tokens(["<newer>"])
    given = {"collate_fn": transformers.DataCollatorWithPadding(words)}
    given = {"x": torch.utils.data.DataLoader(rows, 3, **given)} if in_loader else given
    keep = ik.callbacks.ModelCheckpoint("out-{epoch}", save_pretrained=True)
    model.fit(**{"x": rows} | given, callbacks=[keep], verbose=0)
    assert AutoTokenizer.from_pretrained("out-1").get_vocab() == words.get_vocab()
    assert "tokenizer.earlier-1.json" in names_in("out-1")


@pytest.mark.parametrize("own", [{}, {"do_sample": True, "temperature": 0.6}])
def test_a_pipeline_generates_with_our_settings(own):
    module, words = lora(tiny(initializer_range=0.5, eos_token_id=None)), tokenizer()
    module.generation_config.update(**own)
    options = {"max_new_tokens": 7, "no_repeat_ngram_size": 1} | dict.fromkeys(
        own.keys() & {"do_sample"}, False
    )
    model = ik.Model(module, processor=words)
    model.compile("adamw", generation=options)
    model.save_pretrained("out", merge=True)
    chat = [{"role": "user", "content": "a <new> b"}]
    served = pipeline("text-generation", "out")
    (found,) = served(chat, return_full_text=False)
    assert [found["generated_text"].strip()] == model.generate([chat])
    model.save_pretrained("adapter")
    assert not names_in("adapter") & {"config.json", "model.safetensors"}
    settings = transformers.GenerationConfig.from_pretrained("adapter")
    assert settings.to_diff_dict() == served.model.generation_config.to_diff_dict()


@pytest.mark.parametrize(
    "family, config",
    [
        ("Llama", peft.LoraConfig(target_modules=["q_proj", "lm_head"])),
        ("Llama", peft.LoraConfig(target_modules=["embed_tokens", "v_proj"], use_dora=True)),
        ("Llama", peft.LoraConfig(modules_to_save=["lm_head", "norm"])),
        ("Llama", peft.LoraConfig(trainable_token_indices=[3, 4])),
        ("Llama", peft.IA3Config()),
        ("Llama", peft.LoraConfig(layer_replication=[(0, 2), (1, 2)])),
        ("T5", peft.LoraConfig(target_modules=["q", "lm_head"])),
        ("T5", peft.LoraConfig()),
        ("Bart", peft.LoraConfig(modules_to_save=["lm_head"])),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_merged_folder_computes_what_the_adapter_does(family, config, dtype):
    base = tiny(tie_word_embeddings=True) if family == "Llama" else tiny_pair(family)
    module = peft.get_peft_model(base.to(dtype), copy.deepcopy(config)).eval()
    for weight in module.parameters():
        weight.data += 0.05 * torch.randn_like(weight) * weight.requires_grad
    before = snapshot(module)
    ik.Model(module).save_pretrained("out", merge=True)
    assert snapshot(module) == before
    loaded, inputs = type(base).from_pretrained("out"), {"input_ids": IDS, "labels": IDS}
    assert not hasattr(loaded, "peft_config")
    expected = module.float()(**inputs).logits
    torch.testing.assert_close(loaded(**inputs).logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("family", ["LlamaForCausalLM", "GPT2LMHeadModel"])
def test_a_quantised_base_is_merged_without_rounding(bits, family):
    quantising = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "initializer_range": 0.1}
    base = published(tiny(family, **sizes), quantization_config=quantising, device_map="cpu")
    module = lora(base).train()
    before = snapshot(module)
    ik.Model(module).save_pretrained("out", merge=True)
    assert snapshot(module) == before
    assert "quantization_config" not in json.loads(Path("out/config.json").read_text())
    plain = type(base).from_pretrained("out")
    torch.testing.assert_close(plain(IDS).logits, module(IDS).logits, atol=0.1, rtol=0)
    name, layer = next(each for each in base.named_modules() if hasattr(each[1], "lora_A"))
    exact = peft.utils.integrations.dequantize_module_weight(layer.base_layer)
    exact = exact + layer.get_delta_weight("default")
    found = plain.get_submodule(name).weight
    torch.testing.assert_close(found.T if "GPT2" in family else found, exact)


def test_what_cannot_be_merged_is_an_error_that_costs_nothing():
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    for module, message in ((tiny(), "has none"), (peft.get_peft_model(tiny(), prompt), "prompt")):
        ik.Model(module).save_pretrained(message)
        files = names_in(message)
        with pytest.raises(ValueError, match=message):
            ik.Model(module).save_pretrained(message, merge=True)
        assert names_in(message) == files


def test_an_adapter_and_a_merged_model_do_not_mix_in_one_folder():
    model = ik.Model(lora(published(tiny())), processor=tokenizer())
    model.compile("adamw", learning_rate=0.05)
    for merge in (False, True, False):
        model.fit(ragged(), verbose=0)
        model.save_pretrained("out", merge=merge)
        found = AutoModelForCausalLM.from_pretrained("out")(IDS).logits
        torch.testing.assert_close(found, model.module(IDS).logits)
    assert "model.safetensors" in names_in("out.earlier-2")
    with pytest.raises(FileExistsError, match="base"):
        model.save_pretrained("base", merge=True)


def test_subfolders_are_removed_with_their_folder_and_changed_weights_in_them_stay():
    model = ik.Model(peft.get_peft_model(tiny(), peft.LoraConfig(), "named"), tokenizer())
    model.compile("adamw", learning_rate=0.01)
    keep = ik.callbacks.ModelCheckpoint("out-{epoch}", "loss", keep_best=1, save_pretrained=True)
    model.fit(ragged(), epochs=2, callbacks=[keep], verbose=0)
    assert names_in(".") == {"out-2"}
    Path("out-2/named/adapter_model.safetensors").write_text("the user's")
    with pytest.raises(FileExistsError, match="named/adapter_model"):
        model.save_pretrained("out-2")


def test_a_file_gives_the_processor_back_and_holds_no_path():
    module = published(tiny())
    words = AutoTokenizer.from_pretrained(Path("base").resolve())
    model = ik.Model(module, processor=words)
    model.compile("adamw", generation={"max_new_tokens": 3})
    model.save("model.pt")
    assert tempfile.gettempdir().encode() not in Path("model.pt").read_bytes()
    loaded = ik.load_model("model.pt")
    assert type(loaded.processor) is type(words)
    assert loaded.processor.get_vocab() == words.get_vocab()
    assert loaded.processor.chat_template == words.chat_template
    assert loaded.generate(TEXTS) == model.generate(TEXTS)
    loaded.save_pretrained("out")
    assert transformers.GenerationConfig.from_pretrained("out").max_new_tokens == 3
    own = tokenizer()
    assert ik.load_model("model.pt", ik.Model(tiny(), own)).processor is own
    model.save("small.pt", trainable_only=True)
    assert "processor" not in torch.load("small.pt")


def test_a_stored_processor_can_name_no_code_and_no_other_place(tmp_path):
    ik.Model(tiny(), processor=tokenizer()).save("model.pt")
    content = torch.load("model.pt")
    files = content["processor"]["files"]
    settings = json.loads(files["tokenizer_config.json"]) | {"auto_map": {"AutoTokenizer": "a.B"}}
    files |= {"tokenizer_config.json": json.dumps(settings), str(tmp_path / "stray.json"): "{}"}
    torch.save(content, "changed.pt")
    assert "auto_map" not in ik.load_model("changed.pt").processor.init_kwargs
    assert "stray.json" not in names_in(".")
    content["processor"]["class"] = "Trainer2"
    torch.save(content, "changed.pt")
    with pytest.warns(UserWarning, match="Trainer2"):
        assert ik.load_model("changed.pt").processor is None


def test_a_speech_models_processor_and_settings_reach_a_pipeline():
    words = ["<|endoftext|>", *"abcdefghijklmnopqrstu", "<|notimestamps|>"]
    vocabulary = {word: at for at, word in enumerate(words)}
    assert len(vocabulary) == WORDS
    features = transformers.WhisperFeatureExtractor(4, 16, 2, 1, 4)
    both = transformers.WhisperProcessor(features, transformers.WhisperTokenizer(vocabulary, []))
    model = ik.Model(tiny_pair("Whisper").eval(), processor=both)
    model.compile("adamw", generation={"max_new_tokens": 5})
    model.save("model.pt")
    ik.load_model("model.pt").save_pretrained("out")
    sound = np.random.default_rng(0).normal(size=16).astype("float32")
    (expected,) = model.generate([{"audio": sound}])
    assert expected
    assert pipeline("automatic-speech-recognition", "out")(sound) == {"text": expected}
