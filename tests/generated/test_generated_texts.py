"""Draws runs on text, and compares their weights and generated scores with a plain loop's."""

import copy

import datasets
import jiwer
import pandas as pd
import pytest
import torch

import ipukeras as ik
from tests.support import texts
from tests.support.draws import for_draws, lengths
from tests.support.language_models import lora

WORDS = ["one", "two", "Red,", "night.", "é", "the", "你好"]
CONTAINERS = [list, pd.DataFrame, lambda r: datasets.Dataset.from_list(r).to_iterable_dataset()]


def check(rng):
    def words():
        return " ".join(rng.choices(WORDS, k=rng.randint(1, 6)))

    is_chat, size, tokenizer = rng.random() < 0.5, rng.randint(1, 4), texts.tokenizer("<s> $A")
    pairs = [(f"{words()}\n", words()) for _ in range(rng.randint(1, 7))]
    rows, encoded = [], []
    for prompt, answer in pairs:
        if is_chat:
            rows.append({"messages": texts.said(prompt, answer)})
            parts = f"<|user|>\n{prompt.strip()}<|end|>\n<|assistant|>\n", f"{answer}<|end|>\n"
        else:
            rows.append({"prompt": prompt, "completion": answer})
            parts = f"<s>{prompt}", f"{answer}</s>"
        encoded.append([tokenizer.encode(part, add_special_tokens=False) for part in parts])
    module = texts.model(rng.choice(["LlamaForCausalLM", "GPT2LMHeadModel"]))
    module = lora(module) if module.config.model_type == "llama" and rng.random() < 0.5 else module
    plain = copy.deepcopy(module)
    generation = {"max_new_tokens": rng.randint(1, 5), "num_beams": rng.choice([1, 2])}
    generation["repetition_penalty"] = rng.choice([1.0, 1.5])
    options = {"micro_batch_size": rng.choice([None, 1, 2]), "recompute": rng.choice([None, True])}
    model, data = ik.Model(module, processor=tokenizer), rng.choice(CONTAINERS)(rows)
    model.compile("sgd", None, ["cer"], learning_rate=0.05, generation=generation, **options)
    history = model.fit(data, batch_size=size, shuffle=False, validation_data=data, verbose=0)

    optimizer = torch.optim.SGD(plain.parameters(), 0.05)
    for group in (encoded[at : at + size] for at in range(0, len(encoded), size)):
        for asked, said in group:
            ids, labels = torch.tensor([[asked + said], [[-100] * len(asked) + said]])
            share = len(said) / sum(len(each) for _, each in group)
            (plain(input_ids=ids, labels=labels).loss * share).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(module.state_dict(), plain.state_dict(), atol=1e-4, rtol=1e-4)
    found = []
    for asked, _ in encoded:
        ids = module.eval().generate(torch.tensor([asked]), eos_token_id=[2, 3], **generation)
        found.append(tokenizer.decode(ids[0, len(asked) :], skip_special_tokens=True))
    wanted = jiwer.cer([answer for _, answer in pairs], found)
    assert history.history["val_cer"] == [pytest.approx(wanted)]


@lengths
def test_drawn_runs_on_text_equal_a_plain_loop(length):
    for_draws(12 * length, check)
