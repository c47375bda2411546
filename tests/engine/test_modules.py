"""Modules as people write them, and Hugging Face's heads."""

import dataclasses

import numpy as np
import pytest
import torch
import torchmetrics
import transformers
from torch import nn
from torch.nn import functional

import ipukeras as ik
from tests.support import training
from tests.support.training import assert_same, compiled, fit, plain_loop, sgd, table

SIZES = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


class Shaped(nn.Linear):
    def __init__(self, outputs, shape):
        super().__init__(5, outputs)
        self.shape = shape

    def forward(self, x):
        return self.shape(super().forward(x))


@pytest.mark.parametrize("rows", [5, 6, 7])
def test_a_recurrent_state_is_joined_along_its_rows(rows):
    module, x = nn.LSTM(5, 4, num_layers=2, batch_first=True), torch.randn(rows, 6, 5)
    found = ik.Model(module).predict(x, batch_size=3, verbose=0)
    with torch.no_grad():
        output, state = module(x)
    for ours, theirs in zip((found[0], *found[1]), (output, *state), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_a_squeezed_output_survives_a_last_batch_of_one_row():
    x, y = table(9, classes=2)
    module = Shaped(1, torch.squeeze)
    model = compiled(module, loss="crossentropy", metrics=["accuracy"], learning_rate=0)
    accuracy = ((module(x) > 0) == y).float().mean().item()
    assert fit(model, x, y, batch_size=4)["accuracy"] == pytest.approx([accuracy])
    assert ik.Model(Shaped(3, torch.squeeze)).predict(x, 4, verbose=0).shape == (9, 3)


def test_predict_keeps_the_objects_of_every_batch():
    module = Shaped(3, lambda scores: (torch.distributions.Categorical(logits=scores), "same"))
    found, word = ik.Model(module).predict(table(9)[0], 4, verbose=0)
    assert ([each.batch_shape for each in found], word) == ([(4,), (4,), (1,)], "same")


@dataclasses.dataclass
class Parts:
    kind: torch.Tensor
    size: torch.Tensor


def test_losses_find_the_fields_of_a_dataclass():
    (x, y), module = table(9), Shaped(4, lambda scores: Parts(scores[:, :3], scores[:, 3]))
    model = compiled(module, loss={"kind": "crossentropy", "size": "mse"})
    found = model.evaluate(x, {"kind": y, "size": x[:, 0]}, 4, verbose=0, return_dict=True)
    assert found["kind_loss"] == pytest.approx(functional.cross_entropy(module(x).kind, y).item())
    assert model.predict(x, 4, verbose=0).size.shape == (9,)


def bert(kind):
    rates = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return kind(transformers.BertConfig(intermediate_size=8, **SIZES, **rates))


@pytest.mark.parametrize("form", ["y after ids", "y after a dict", "rows with a label"])
def test_labels_reach_a_classification_head(form):
    ids, y = torch.randint(20, (7, 6)), torch.randint(2, (7,))
    module = bert(transformers.BertForSequenceClassification)
    expected = plain_loop(module, sgd, lambda m, r: m(ids[r], labels=y[r]).loss, 7, 5)
    rows = [
        {"input_ids": a, "label": bool(b)} for a, b in zip(ids.tolist(), y.tolist(), strict=True)
    ]
    data = {"y after ids": (ids, y), "y after a dict": ({"input_ids": ids}, y)}.get(form, (rows,))
    model = compiled(module, sgd, None, ["accuracy"], micro_batch_size=2)
    assert "accuracy" in fit(model, *data, batch_size=5)
    assert_same(module, expected)


def test_positions_reach_a_question_answering_head():
    ids, module = torch.randint(20, (7, 6)), bert(transformers.BertForQuestionAnswering)
    y = {"start_positions": torch.randint(6, (7,)), "end_positions": torch.randint(6, (7,))}
    found = compiled(module, loss=None).evaluate({"input_ids": ids}, y, 3, verbose=0)
    assert found == pytest.approx(module(ids, **y).loss.item())


@pytest.mark.parametrize("form", ["own", "named", "function"])
def test_a_decoders_labels_are_scored_one_position_earlier(form):
    config = transformers.GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0)
    module, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(20, (7, 6))
    x = {"input_ids": ids, "labels": ids.masked_fill(torch.rand(7, 6) < 0.4, -100)}

    def shifting(logits, labels):
        return functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    loss = {"own": None, "named": "crossentropy", "function": shifting}[form]
    metrics = {"ours": "perplexity", "theirs": torchmetrics.text.Perplexity(ignore_index=-100)}
    model = compiled(module, loss=loss, metrics=metrics, class_axis=-1, micro_batch_size=2)
    expected = module(**x).loss.item()
    found = model.evaluate(x, batch_size=5, verbose=0)
    assert found == pytest.approx([expected, np.exp(expected), np.exp(expected)], rel=1e-5)


def test_a_scripted_module_with_buffers_trains():
    module, (x, y) = training.normed(), training.table(16)
    expected = training.plain_loop(
        module,
        training.sgd,
        lambda m, rows: nn.functional.cross_entropy(m(x[rows]), y[rows]),
        16,
        8,
    )
    scripted = torch.jit.script(module)
    training.fit(training.compiled(scripted, training.sgd), x, y, batch_size=8)
    training.assert_same(scripted, expected)
