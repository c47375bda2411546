"""Each example of a language model learns what its plain loop does.

All rows fit one batch, so their order does not matter. `make test` puts tiny models in the place of
the hub's, and `make test-slow` runs on the real ones.
"""

import copy
import functools
import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers
from rouge_score.rouge_scorer import RougeScorer
from torch.nn import functional

import ipukeras as ik
from tests.support import texts

EXAMPLES = Path(__file__).parents[2] / "examples"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STAND_INS = {
    SMOL: ("LlamaForCausalLM", "$A", {"eos_token": "<|end|>"}),
    "google-t5/t5-small": ("T5ForConditionalGeneration", "$A </s>", {}),
    "sentence-transformers/all-MiniLM-L6-v2": ("BertModel", "<s> $A </s>", {}),
}


@pytest.fixture(params=["tiny", pytest.param("real", marks=pytest.mark.slow)])
def run(request, tmp_path, monkeypatch, hub_model):
    """Runs an example without dropout, and returns its names, its rows and its untrained module."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    starts, compile_model = [], ik.Model.compile

    def noting(self, *args, **options):
        for layer in self.module.modules():
            for name in ("p", "dropout"):
                if isinstance(getattr(layer, name, None), float):
                    setattr(layer, name, 0.0)
        starts.append(copy.deepcopy(self.module).train())
        compile_model(self, *args, device="cpu", **options)

    def example(script, name, form, count):
        if request.param == "real":
            hub_model(name)
        else:  # a folder of that name comes before the hub
            family, around, options = STAND_INS[name]
            sizes = {"hidden_size": 64, "intermediate_size": 64, "max_position_embeddings": 256}
            texts.model(family, **sizes, initializer_range=0.1).save_pretrained(name)
            texts.tokenizer(around, **options).save_pretrained(name)
        made_up = runpy.run_path(str(EXAMPLES / "sample_texts.py"))["made_up"]
        rows = [made_up(form, number) for number in range(count)]
        Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        monkeypatch.setattr(sys, "argv", [script, "rows.jsonl"])
        monkeypatch.setattr(ik.Model, "compile", functools.wraps(compile_model)(noting))
        assert len((EXAMPLES / script).read_text().splitlines()) < 40
        return runpy.run_path(str(EXAMPLES / script)), rows, starts[0]

    return example


def plain_loop(module, loss, rate, updates):
    """Yields each update's loss."""
    optimizer = torch.optim.AdamW([w for w in module.parameters() if w.requires_grad], rate)
    for _ in range(updates):
        (value := loss()).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield value.item()


def assert_same_change(trained, plain, start):
    """Adam makes a whole step of a gradient that is only rounding, so a few weights may differ."""
    weights = [
        torch.cat([w.detach().flatten() for w in each.parameters() if w.requires_grad])
        for each in (trained, plain, start)
    ]
    assert (weights[0] - weights[1]).norm() < 0.03 * (weights[1] - weights[2]).norm()


def chat_batch(tokenizer, prompts, answers):
    whole = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
    batch = tokenizer.apply_chat_template(whole, padding=True, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    for row, prompt in zip(labels, prompts, strict=True):
        asked = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)
        row[: len(asked.input_ids)] = -100
    return batch, labels


def test_instruction_tuning(run, capsys):
    names, rows, start = run("instruction_tuning.py", SMOL, "messages", 9)
    chats, module = [row["messages"] for row in rows[:8]], copy.deepcopy(start)
    batch, labels = chat_batch(names["tokenizer"], [c[:1] for c in chats], [c[1:] for c in chats])
    losses = list(plain_loop(module, lambda: module(**batch, labels=labels).loss, 1e-3, 2))
    model = names["model"]
    assert model.history.history["loss"] == pytest.approx(losses, rel=1e-3)
    assert_same_change(model.module, module, start)
    assert capsys.readouterr().out.endswith(f"{model.generate(rows[-1:])[0]}\n")


def test_summarisation(run):
    names, rows, start = run("summarisation.py", "google-t5/t5-small", "completion", 9)
    model, module = names["model"], copy.deepcopy(start)
    tokenizer, options = model.processor, {"padding": True, "return_tensors": "pt"}
    prompts, answers = ([row[name] for row in rows] for name in ("prompt", "completion"))
    batch = tokenizer(prompts[:8], text_target=answers[:8], **options)
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    losses, scores, kept = [], [], []
    for loss in plain_loop(module, lambda: module(**batch).loss, 5e-4, 3):
        ids = module.generate(**tokenizer(prompts[8:], **options), **names["generation"])
        text = tokenizer.decode(ids[0], skip_special_tokens=True)
        scores.append(RougeScorer(["rougeL"]).score(answers[8], text)["rougeL"].fmeasure)
        losses.append(loss)
        kept.append(copy.deepcopy(module))
    assert model.history.history["loss"] == pytest.approx(losses, rel=1e-3)
    assert model.history.history["val_rouge"] == pytest.approx(scores)
    best = transformers.AutoModelForSeq2SeqLM.from_pretrained("summariser")
    assert_same_change(best, kept[scores.index(max(scores))], start)


def test_preference_tuning(run):
    names, rows, start = run("preference_tuning.py", SMOL, "preference", 5)
    model, module = names["model"], copy.deepcopy(start)

    def margin(scorer):
        found = []
        for side in ("chosen", "rejected"):
            columns = ([row[name] for row in rows] for name in ("prompt", side))
            batch, labels = chat_batch(model.processor, *columns)
            chances = scorer(**batch).logits[:, :-1].log_softmax(-1)
            chosen = chances.gather(2, labels[:, 1:, None].clamp(0))[..., 0]
            found.append((chosen * (labels[:, 1:] >= 0)).sum(1))
        return found[0] - found[1]

    def loss():
        return -functional.logsigmoid(0.1 * (margin(module) - reference)).mean()

    with torch.no_grad():
        reference = margin(start)
    losses = list(plain_loop(module, loss, 2e-4, 2))
    assert model.history.history["loss"] == pytest.approx(losses, rel=1e-3)
    assert_same_change(model.module, module, start)


def test_sentence_embeddings(run, request):
    count = 1024 if "real" in request.node.name else 130
    name = "sentence-transformers/all-MiniLM-L6-v2"
    names, rows, start = run("sentence_embeddings.py", name, "pair", count)
    model, module = names["model"], copy.deepcopy(start)

    def embedded(side):
        batch = model.processor([row[side] for row in rows], padding=True, return_tensors="pt")
        mask = batch.attention_mask[..., None]
        return functional.normalize((module(**batch)[0] * mask).sum(1) / mask.sum(1))

    def loss():
        scores = embedded("anchor") @ embedded("positive").T
        return functional.cross_entropy(20 * scores, torch.arange(count))

    losses = list(plain_loop(module, loss, 1e-4, 2))
    assert model.history.history["loss"] == pytest.approx(losses, rel=1e-3)
    assert_same_change(model.module, module, start)
