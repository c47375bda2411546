"""An exported encoder-decoder model decodes, whatever its example was."""

import pytest
import torch
import transformers

import ipukeras as ik
from tests.support.language_models import WORDS, lora, tiny, tiny_pair
from tests.support.onnx_graphs import runtime

slow = pytest.mark.slow


def sources(family, rows, length):
    if family == "Whisper":
        return {"input_features": torch.randn(rows, 4, 8)}
    mask = torch.ones(rows, length, dtype=torch.int64)
    mask[1:, length // 2 + 1 :] = 0
    return {"input_ids": torch.randint(3, WORDS, (rows, length)), "attention_mask": mask}


def opened(path):
    if path.suffix == ".pt2":
        module = torch.export.load(path).module()
        return lambda inputs: module(**inputs)["logits"]
    session = runtime(path)
    shapes = {each.name: each.shape for each in session.get_inputs()}
    assert shapes["decoder_input_ids"] == ["batch", "decoder_sequence"]
    assert shapes.get("input_ids", ["batch", "sequence"]) == ["batch", "sequence"]
    return lambda inputs: torch.tensor(
        session.run(["logits"], {name: each.numpy() for name, each in inputs.items()})[0]
    )


@pytest.mark.parametrize(
    "family, suffix, length, given, task",
    [
        ("T5", "pt2", 4, {"decoder_input_ids": 4, "decoder_attention_mask": 4}, ""),
        pytest.param("T5", "pt2", 1, {"labels": 1}, "SEQ_2_SEQ_LM", marks=slow),
        pytest.param("T5", "onnx", 4, {"labels": 4}, "SEQ_2_SEQ_LM", marks=slow),
        pytest.param("T5", "onnx", 2, {"decoder_input_ids": 1}, "", marks=slow),
        pytest.param("Bart", "pt2", 5, {}, "", marks=slow),
        pytest.param("Bart", "pt2", 2, {"decoder_input_ids": 2}, "SEQ_2_SEQ_LM", marks=slow),
        pytest.param("Bart", "onnx", 3, {"decoder_input_ids": 3}, "", marks=slow),
        ("Whisper", "pt2", 0, {"labels": 3}, None),
        pytest.param("Whisper", "pt2", 0, {"decoder_input_ids": 4}, "", marks=slow),
        pytest.param("Whisper", "onnx", 0, {"decoder_input_ids": 1}, None, marks=slow),
    ],
)
def test_a_greedy_loop_over_the_file_generates(tmp_path, family, suffix, length, given, task):
    ik.set_random_seed(0)
    module = tiny_pair(family)
    if task != "":
        module = lora(module, task_type=task, target_modules=["q" if family == "T5" else "q_proj"])
    example = {name: torch.ones(1, size, dtype=torch.int64) for name, size in given.items()}
    ik.Model(module).export(tmp_path / f"m.{suffix}", sources(family, 1, length) | example)
    served, module = opened(tmp_path / f"m.{suffix}"), module.eval()
    for rows, length in ((1, 1), (3, 4), (2, 7)):
        inputs = sources(family, rows, length)
        tokens = torch.full((rows, 1), module.config.decoder_start_token_id)
        for _ in range(8):
            step = inputs | {"decoder_input_ids": tokens}
            if "decoder_attention_mask" in given:
                step["decoder_attention_mask"] = torch.ones_like(tokens)
            logits = served(step)
            torch.testing.assert_close(logits, module(**step).logits, atol=1e-3, rtol=1e-3)
            tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], 1)
        expected = module.generate(**inputs, max_new_tokens=8)
        assert tokens[:, 1:].tolist() == expected[:, -8:].tolist()


@pytest.mark.parametrize(
    "family", ["BertForSequenceClassification", pytest.param("T5", marks=slow)]
)
def test_the_example_may_be_text(tmp_path, family):
    words = transformers.BertTokenizer(vocab={w: at for at, w in enumerate(["[PAD]", *"abc"])})
    module = (tiny_pair if family == "T5" else tiny)(family).eval()
    ik.Model(module, processor=words).export(tmp_path / "m.pt2", ["a", "b c"])
    inputs = words(["a b c a", "c", "b"], padding=True, return_tensors="pt")
    if family == "T5":
        inputs["decoder_input_ids"] = inputs.pop("token_type_ids")[:, :1]
    found = torch.export.load(tmp_path / "m.pt2").module()(**inputs)
    torch.testing.assert_close(found["logits"], module(**inputs).logits)
