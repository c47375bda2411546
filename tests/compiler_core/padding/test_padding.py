"""Padding is left out where it cannot reach the result, which is a plain loop's either way."""

import copy
import queue
import random
import warnings

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import ipukeras as ik
from ipukeras.compiler_core.padding import attempt, guesses
from tests.support.training import assert_same, compiled, fit, plain_loop, sgd

pytestmark = pytest.mark.usefixtures("every_shortcut")
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 30}


@pytest.fixture
def attempts(monkeypatch):
    """Whether each real packed pass got to its end, or every guess failed before it."""
    found, run, try_guess = [], attempt.Unpadded._attempt, attempt.Unpadded._works_on_copy

    def noted(*arguments):
        result, is_real = run(*arguments), arguments[-1] is arguments[0]._embeddings
        found.extend([result is not None] if is_real else [])
        return result

    def tried(*arguments):
        works = try_guess(*arguments)
        found.extend([False] if arguments[-1] == guesses.UNIFORM and not works else [])
        return works

    monkeypatch.setattr(attempt.Unpadded, "_attempt", noted)
    monkeypatch.setattr(attempt.Unpadded, "_works_on_copy", tried)
    return found


def batch(labels="rows", is_left=False):
    mask = (torch.arange(9) < torch.tensor([[9], [2], [5], [1], [4], [8], [3]])).long()
    mask = mask.flip(1) if is_left else mask
    ids = torch.randint(3, 30, mask.shape) * mask
    targets = {
        "rows": torch.randint(2, (7,)),
        "tokens": torch.where(mask == 1, ids % 2, -100),
        "words": torch.where(mask == 1, ids, -100),
        "padding too": ids.clone(),
        "summaries": torch.randint(3, 30, (7, 4)),
        "padded summaries": torch.where(mask == 1, ids, -100).flip(0),
    }
    return {"input_ids": ids, "attention_mask": mask, "labels": targets[labels]}


def pretrained(family, task, dropout=0.0, **options):
    config = transformers.AutoConfig.for_model(family, **SIZES, pad_token_id=0)
    for name, value in config.to_dict().items():
        if "drop" in name and isinstance(value, float) and "layerdrop" not in name:
            setattr(config, name, dropout)
        elif name in ("intermediate_size", "hidden_dim", "d_ff"):
            setattr(config, name, 24)
    config.update({"decoder_start_token_id": 0, "initializer_range": 0.2, **options})
    return getattr(transformers, f"AutoModelFor{task}").from_config(config)


def assert_plain(module, x, **options):
    def loss(module, rows):
        return module(**{name: value[rows] for name, value in x.items()}).loss

    expected = plain_loop(module, sgd, loss, 7, 4, 2)
    model = compiled(module, sgd, None, **options)
    fit(model, x, batch_size=4, epochs=2)
    assert_same(module, expected, 3e-5)
    whole = loss(module.eval(), slice(None)).item()
    assert model.evaluate(x, batch_size=7, verbose=0) == pytest.approx(whole, rel=1e-5)


@pytest.mark.parametrize(
    ("family", "task", "labels", "options"),
    [
        ("bert", "SequenceClassification", "rows", {}),
        ("bert", "TokenClassification", "tokens", {"_attn_implementation": "eager"}),
        ("roberta", "MaskedLM", "words", {}),
        ("distilbert", "SequenceClassification", "rows", {}),
        ("mpnet", "SequenceClassification", "rows", {}),
        ("gpt2", "CausalLM", "words", {}),
        ("gpt2", "SequenceClassification", "rows", {}),
        ("llama", "CausalLM", "words", {"num_key_value_heads": 1}),
        ("t5", "Seq2SeqLM", "summaries", {"num_decoder_layers": 1}),
        ("t5", "Seq2SeqLM", "padded summaries", {"num_decoder_layers": 1}),
        ("gptj", "CausalLM", "words", {"rotary_dim": 4}),
        ("bloom", "CausalLM", "words", {}),
        ("mixtral", "CausalLM", "words", {"num_key_value_heads": 2, "output_router_logits": True}),
        ("xglm", "CausalLM", "words", {"ffn_dim": 24}),
        ("xlm", "SequenceClassification", "rows", {}),
        ("mamba", "CausalLM", "words", {"state_size": 2, "time_step_rank": 2}),
    ],
)
def test_real_families_do_no_work_on_padding(family, task, labels, options, attempts):
    assert_plain(pretrained(family, task, **options), batch(labels))
    assert attempts == [True] * 5


@pytest.mark.parametrize(
    ("family", "task", "labels"),
    [("gpt2", "CausalLM", "words"), ("bert", "SequenceClassification", "rows")],
)
def test_of_left_padding_only_what_is_read_is_computed(family, task, labels, attempts):
    assert_plain(pretrained(family, task), batch(labels, is_left=True))
    assert attempts == [True] * 5


@pytest.mark.parametrize("whose", ["ours", "its own", "both"])
@pytest.mark.parametrize(
    ("family", "task", "labels"),
    [("gpt2", "CausalLM", "words"), ("bert", "SequenceClassification", "rows")],
)
def test_recomputed_blocks_leave_it_out_too(family, task, labels, whose, attempts):
    module = pretrained(family, task)
    if whose != "ours":
        with warnings.catch_warnings(action="ignore"):  # later releases give it another name
            module.gradient_checkpointing_enable()
    assert_plain(module, batch(labels), recompute=whose != "its own")
    assert attempts == [True] * 5


def test_so_does_a_recomputed_block_that_holds_the_embedding(attempts):
    module = pretrained("t5", "Seq2SeqLM", num_decoder_layers=1)
    assert_plain(module, batch("padded summaries"), recompute=["encoder", "decoder"])
    assert attempts == [True] * 5


def test_so_does_a_model_under_lora(attempts):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    module = peft.get_peft_model(pretrained("llama", "CausalLM", num_key_value_heads=2), lora)
    assert_plain(module, batch("words"))
    assert attempts == [True] * 5


@pytest.mark.parametrize(
    ("family", "task", "x"),
    [
        ("gpt2", "CausalLM", lambda: batch("padding too")),
        ("fnet", "SequenceClassification", batch),
        ("bert", "SequenceClassification", lambda: batch() | {"attention_mask": torch.ones(7, 9)}),
        ("convbert", "SequenceClassification", batch),
    ],
)
def test_padding_that_reaches_the_loss_is_computed(family, task, x, attempts):
    assert_plain(pretrained(family, task), x())
    assert attempts == [False, False]  # once in training, and once in evaluation


@pytest.mark.parametrize(
    "options", [{}, {"micro_batch_size": 2}, {"precision": "mixed_bfloat16"}, {"recompute": True}]
)
def test_dropout_draws_the_masks_of_the_padded_batch(options, attempts, monkeypatch):
    module, x = pretrained("bert", "SequenceClassification", dropout=0.3), batch()
    twin = copy.deepcopy(module)
    fit(compiled(module, sgd, None, seed=1, **options), x, batch_size=7)
    assert attempts
    assert all(attempts)
    monkeypatch.setattr(attempt, "_LEAST_SHARE", 2)
    fit(compiled(twin, sgd, None, seed=1, **options), x, batch_size=7)
    assert_same(module, twin, 5e-3 if "precision" in options else 1e-5)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x

    @staticmethod
    def backward(context, gradient):
        return -gradient


class Own(nn.Module):
    """Layers by name, on ids that are padded with zeros."""

    def __init__(self, *steps):
        super().__init__()
        self.steps, self.calls, self.count = steps, 0, torch.zeros(())
        self.embedding, self.linear = nn.Embedding(30, 8), nn.Linear(8, 8)
        self.norm, self.over_time = nn.BatchNorm1d(8), nn.Conv1d(8, 8, 3, padding=1)
        self.block = nn.TransformerEncoderLayer(8, 2, 12, 0.0, batch_first=True)

    def attend(self, x, is_hidden):
        scores = (self.linear(x) @ x.mT / 3).masked_fill(is_hidden, -torch.inf)
        return scores.softmax(-1) @ x

    def nested(self, x):
        return checkpoint(lambda x: self.linear(x.sin()) * x, x.tanh(), use_reentrant=False).sin()

    def deep(self, ids):
        return self.linear(self.embedding(ids)).tanh()

    def keep(self, x):
        self.kept = x.detach()
        return x

    def keep_in_checkpoint(self, x):
        self.kept = x
        return checkpoint(self.linear, x, use_reentrant=False)

    def catch(self, x):
        try:
            return x - x.mean()
        except Exception:
            return x

    def write_through(self, x):
        x = x * 2
        x[:, 0].neg_()
        return x

    def write_under(self, x):
        view = (x := x * 2).transpose(1, 2)
        x += 1
        return view.transpose(1, 2)

    def forward(self, ids):
        self.calls += 1
        self.count += 1
        x, is_real = self.embedding(ids), ids != 0
        layers = {
            "linear": lambda x: functional.relu(self.linear(x), inplace=True) + x,
            "encoder": lambda x: self.block(x, src_key_padding_mask=~is_real),
            "attention": lambda x: self.attend(x, ~is_real[:, None]),
            "causal": lambda x: self.attend(x, torch.ones(9, 9, dtype=torch.bool).triu(1)),
            "halves": lambda x: torch.cat(x.chunk(2, -1)[::-1], -1).softmax(-1),
            "flat": lambda x: self.linear(x.reshape(-1, 8)).view(-1, 9, 2, 4).mT.flatten(2),
            "positions": lambda x: x + torch.arange(9.0)[:, None].sin(),
            "checkpoint": lambda x: checkpoint(self.linear, x, use_reentrant=False),
            "checkpoints": lambda x: checkpoint(self.nested, x, use_reentrant=False),
            "embedded again": lambda x: x + checkpoint(self.deep, ids, use_reentrant=False),
            "shifted": lambda x: x + functional.pad(x, (0, 0, 1, -1)),
            "first": lambda x: x[:, 0],
            "last": lambda x: x[torch.arange(len(ids)), is_real.sum(1) - 1],
            "masked mean": lambda x: (x * is_real[..., None]).sum(1) / is_real.sum(1, True),
            "masked max": lambda x: x.masked_fill(~is_real[..., None], -1e9).amax(1),
            # The padding reaches the result of these.
            "unmasked encoder": self.block,
            "unmasked attention": lambda x: self.attend(x, torch.eye(9, dtype=torch.bool)),
            "convolution": lambda x: self.over_time(x.mT).mT,
            "batch norm": lambda x: self.norm(x.flatten(0, 1)).view_as(x),
            "rolled": lambda x: x.roll(1, 1),
            "listed": lambda x: x + x.tolist()[1][-1][0],
            "mean": lambda x: x.mean(1),
            "max": lambda x: x.max(1).values,
            "end": lambda x: x[:, -1],
            "soft mask": lambda x: (x * (is_real[..., None] + 0.1)).sum(1),
            "reversed": Reversed.apply,
        }
        for step in self.steps:
            x = (layers.get(step) or getattr(self, step))(x)
        return x


BLIND = ["linear", "encoder", "attention", "causal", "halves", "flat", "positions"]
BLIND += ["checkpoint", "checkpoints", "shifted"]
SEEING = ["unmasked encoder", "unmasked attention", "batch norm", "listed", "reversed", "keep"]
SEEING += ["embedded again", "keep_in_checkpoint", "catch", "write_through", "write_under"]
BLIND_ENDS = ["first", "last", "masked mean", "masked max"]


def assert_own_is_plain(module):
    ids, y = batch()["input_ids"], torch.randint(8, (7,))
    expected = plain_loop(module, sgd, lambda m, r: functional.cross_entropy(m(ids[r]), y[r]), 7, 7)
    model = compiled(module, sgd)
    fit(model, ids, y, batch_size=7)
    assert_same(module, expected, 2e-5)
    assert module.calls == module.count == 1
    found = torch.from_numpy(model.predict(ids, verbose=0))
    torch.testing.assert_close(found, module.eval()(ids), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_ones_own_layers_that_are_blind_to_padding(seed, attempts):
    rng = random.Random(seed)
    assert_own_is_plain(
        Own(BLIND[seed % len(BLIND)], *rng.sample(BLIND, 3), "linear", BLIND_ENDS[seed % 4])
    )
    assert attempts == [True, True]


@pytest.mark.parametrize(
    "steps",
    [*((s, "last") for s in SEEING), ("mean",), ("max",), ("soft mask",)],
    ids=str,
)
def test_ones_own_layers_that_see_it(steps, attempts):
    assert_own_is_plain(Own("linear", "positions", *steps))
    assert not attempts[0]


@pytest.mark.parametrize("steps", [("convolution", "last"), ("rolled", "last"), ("end",)], ids=str)
def test_ones_own_layers_that_see_only_its_edges(steps, attempts):
    assert_own_is_plain(Own("positions", "linear", *steps))
    assert attempts == [True, True]


@pytest.mark.parametrize("step", ["unmasked encoder", "batch norm", "convolution", "positions"])
def test_padding_that_is_all_alike_is_computed_once(step, attempts):
    assert_own_is_plain(Own(*["linear"] * 6, step, "mean"))
    assert attempts == [True, True]


def test_a_trial_runs_no_recomputed_block_of_the_users(attempts):
    module, x = Own("linear", "encoder", "first"), batch()
    calls = queue.SimpleQueue()  # which a trial neither copies nor restores
    module.block.norm1.register_forward_hook(lambda layer, *_: calls.put(layer))
    fit(compiled(module, sgd, recompute=["block"]), x["input_ids"], x["labels"], batch_size=7)
    assert attempts == [True]
    assert [calls.get() for _ in range(calls.qsize())].count(module.block.norm1) == 2


def test_predictions_for_each_token_hold_the_paddings_too():
    module, ids = Own("linear"), batch()["input_ids"]
    found = ik.Model(module).predict(ids, verbose=0)
    torch.testing.assert_close(torch.from_numpy(found), module(ids))


def test_a_named_loss_and_accuracy_over_tokens_leave_it_out(attempts):
    module, x = Own("linear"), batch("tokens")
    ids, y, is_real = x["input_ids"], x["labels"], x["attention_mask"] == 1
    model = compiled(module, sgd, metrics=["accuracy"], class_axis=-1)
    logits = module(ids)[is_real]
    right = (logits.argmax(1) == y[is_real]).float().mean()
    expected = [functional.cross_entropy(logits, y[is_real]).item(), right.item()]
    assert model.evaluate(ids, y, verbose=0) == pytest.approx(expected)
    assert attempts == [True]


def test_auto_does_not_trade_it_for_a_program(captures, always_pays):
    x = batch()
    fit(compiled(Own("linear", "first"), jit_compile="auto"), x["input_ids"], x["labels"], epochs=9)
    assert captures == []


def test_a_later_call_that_gives_up_restores_what_the_user_has_put_in_since(attempts):
    class Counting(nn.Sequential):
        def forward(self, ids):
            self.state["calls"][0] += 1
            x = self[1](self[0](ids))
            return x.cumsum(1)[:, -1] if ids[0, 0] == 8 else x[:, 0]

    module = Counting(nn.Embedding(9, 4), nn.Linear(4, 3))
    model = ik.Model(module)
    for first in (5, 5, 8):
        module.state = getattr(module, "state", {})
        module.state["calls"] = [0]
        model.predict_on_batch(torch.tensor([[first, 6, 7], [4, 0, 0]]))
        assert module.state["calls"] == [1]


@pytest.mark.parametrize("method", ["test_on_batch", "evaluate"])
def test_calls_that_change_nothing_do_not_walk_the_module_again(method, monkeypatch, attempts):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj"])
    module = peft.get_peft_model(pretrained("llama", "CausalLM", num_key_value_heads=2), lora)
    call, walks, walk = getattr(compiled(module, sgd, None), method), [], attempt.Reach
    monkeypatch.setattr(attempt, "Reach", lambda *roots: walks.append(roots) or walk(*roots))
    for _ in range(2):
        call(batch("words"))
    before = len(walks)
    call(batch("words"))
    assert (len(walks), attempts) == (before, [True] * 3)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_later_layer_may_attend_to_what_an_earlier_one_masked(in_place, attempts):
    class Unmasking(nn.Sequential):
        def forward(self, ids):
            x, mask = self[1](self[0](ids))[:, None], (ids != 0)[:, None, None]
            x = functional.scaled_dot_product_attention(x, x, x, mask) * 0.5 + x
            mask = mask.fill_(True) if in_place else mask | True
            return functional.scaled_dot_product_attention(x, x, x, mask)[:, 0, 0]

    module, ids = Unmasking(nn.Embedding(30, 4), nn.Linear(4, 3)), batch()["input_ids"]
    found = ik.Model(module).predict_on_batch(ids)
    torch.testing.assert_close(torch.from_numpy(found), module(ids))


def test_a_write_through_the_view_that_einsum_gives_is_kept(attempts):
    class Writing(nn.Sequential):
        def forward(self, ids):
            x = self[1](self[0](ids))
            torch.einsum("btd->bdt", x)[:, :2] = 0
            return x[:, 0]

    module, ids = Writing(nn.Embedding(9, 4), nn.Linear(4, 3)), torch.tensor([[5, 6, 7], [4, 0, 0]])
    torch.testing.assert_close(
        torch.from_numpy(ik.Model(module).predict_on_batch(ids)), module(ids)
    )
