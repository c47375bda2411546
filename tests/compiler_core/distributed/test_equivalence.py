"""Every mesh learns what a plain loop learns from the same micro-batches."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional

import ipukeras as ik
from ipukeras.compiler_core import LocalRunner
from tests.support.meshes import (
    BOTH,
    REPLICAS,
    SGD,
    STAGES,
    Skips,
    Tied,
    assert_same,
    compiled,
    fit,
    ids,
    plain_loop,
    rows,
    runner_of,
)

MESHES = pytest.mark.parametrize(("replicas", "stages"), [(2, 1), (1, 2), (2, 2)])


def mesh(replicas, stages, start):
    return {"replicas": replicas, "pipeline": [start] if stages > 1 else None}


@pytest.fixture(scope="module")
def resnet():
    from torchvision.models import resnet18

    torch.manual_seed(0)
    module, x, y = resnet18(num_classes=5), torch.randn(14, 3, 40, 40), torch.randint(5, (14,))
    for layer in list(module.modules()):  # at a kink, rounding would change a whole gradient
        if hasattr(layer, "relu"):
            layer.relu = nn.SiLU()
    module.maxpool = nn.AvgPool2d(2)
    optimizer = functools.partial(torch.optim.SGD, lr=0.001)
    return module, x, y, optimizer, plain_loop(module, x, y, optimizer=optimizer)


@MESHES
def test_resnet18(resnet, replicas, stages):
    module, x, y, optimizer, expected = resnet
    model = compiled(module, optimizer, **mesh(replicas, stages, "layer3"))
    fit(model, x, y)
    assert_same(model.module, expected)
    assert not torch.allclose(expected.conv1.weight, module.conv1.weight, atol=1e-4)


@pytest.fixture(scope="module")
def bert():
    from transformers import BertConfig, BertForMaskedLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    module = BertForMaskedLM(BertConfig(vocab_size=30, num_hidden_layers=2, **sizes, **no_dropout))
    tokens = torch.randint(30, (15, 7))
    x = {
        "input_ids": tokens,
        "attention_mask": (torch.arange(7) < torch.randint(3, 8, (15, 1))).long(),
        "labels": torch.where(torch.rand(15, 7) < 0.4, tokens, -100),
    }
    x["labels"][4:8] = -100  # a micro-batch with nothing to learn
    expected = copy.deepcopy(module)
    optimizer = SGD(expected.parameters())
    for batch in (slice(12), slice(12, None)):
        expected(**{name: column[batch] for name, column in x.items()}).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return module, x, expected


@pytest.mark.parametrize(
    ("replicas", "stages", "schedule"), [(2, 1, "1f1b"), (1, 2, "1f1b"), (2, 2, "gpipe")]
)
def test_bert_with_its_decoder_tied_to_its_embedding(bert, replicas, stages, schedule, tmp_path):
    module, x, expected = bert
    options = mesh(replicas, stages, "bert.encoder.layer.1")
    model = compiled(module, loss=None, pipeline_schedule=schedule, **options)
    fit(model, x)
    assert_same(model.module, expected)

    model.save(tmp_path / "model.pt")
    loaded = ik.load_model(tmp_path / "model.pt", copy.deepcopy(module)).module
    assert loaded.cls.predictions.decoder.weight is loaded.bert.embeddings.word_embeddings.weight
    assert_same(loaded, expected)


@pytest.mark.parametrize(
    "options",
    [
        REPLICAS,
        STAGES,
        BOTH,
        {"replicas": 4},
        {"pipeline": ["middle", "last", "head"]},
        {"pipeline": ["middle.1"], "recompute": ["first", "middle"]},
        BOTH | {"recompute": True, "pipeline_schedule": "gpipe"},
    ],
    ids=str,
)
def test_long_skips_with_batch_norm_clipping_and_a_short_last_batch(options):
    module, (x, y) = Skips(), rows(50)
    model = compiled(module, clip_norm=0.5, **options)
    fit(model, x, y, batch_size=22, epochs=2)
    assert_same(model.module, plain_loop(module, x, y, 22, epochs=2, clip_norm=0.5))


def test_batch_norm_with_a_plain_mean_of_its_statistics():
    module, (x, y) = Skips(functools.partial(nn.BatchNorm1d, momentum=None)), rows(28)
    model = compiled(module, **REPLICAS)
    fit(model, x, y)
    assert_same(model.module, plain_loop(module, x, y))


def test_a_weight_tied_between_the_first_and_the_last_of_four_stages():
    module, (x, y) = Tied(padding_idx=1), ids(28)
    adam = functools.partial(torch.optim.AdamW, lr=0.01)
    model = compiled(module, adam, clip_norm=0.1, pipeline=["body", "body.1", "decoder"])
    fit(model, x, y)
    assert_same(model.module, plain_loop(module, x, y, optimizer=adam, clip_norm=0.1))


class Table(nn.Module):
    def __init__(self, words, sparse):
        super().__init__()
        self.words, self.last = nn.Embedding(words, 8, sparse=sparse), nn.Linear(8, 5)
        self.unused = nn.Linear(2, 2)

    def forward(self, x):
        return self.last(self.words(x).sum(1))


@pytest.mark.parametrize(
    ("words", "sparse", "options"), [(2**17, False, REPLICAS), (50, True, REPLICAS)], ids=str
)
def test_embeddings_of_which_a_batch_uses_few_rows(words, sparse, options):
    module, (x, y) = Table(words, sparse), ids(28, words)
    optimizer = functools.partial(torch.optim.SGD, lr=0.1, weight_decay=0 if sparse else 0.1)
    model = compiled(module, optimizer, **options)
    fit(model, x, y)
    assert_same(model.module, plain_loop(module, x, y, optimizer=optimizer))


@pytest.mark.parametrize("options", [REPLICAS, {"pipeline": ["decoder"]}], ids=str)
@pytest.mark.parametrize("precision", ["mixed_float16", "mixed_bfloat16", "float16", "bfloat16"])
def test_every_precision_equals_the_folded_mesh(precision, options):
    module, (x, y) = Tied(), ids(24)
    common = {"precision": precision, "loss_scaling": 64.0, "stochastic_rounding": False}
    model, folded = compiled(module, **common, **options), compiled(module, **common)
    losses = [fit(each, x, y).history["loss"] for each in (model, folded)]
    assert losses[0] == pytest.approx(losses[1], rel=0.01)
    assert_same(model.module, folded.module, 0.01)
    assert not torch.allclose(model.module.body[0].weight.float(), module.body[0].weight, atol=0.03)


def test_stochastic_rounding_keeps_the_copies_of_a_weight_equal():
    x, y = ids(24)
    model = compiled(Tied(), precision="bfloat16", replicas=2, pipeline=["decoder"])
    fit(model, x, y)
    alone = compiled(model.module, precision="bfloat16")
    assert (model.predict(x, verbose=0) == alone.predict(x, verbose=0)).all()


def test_replicas_draw_the_dropout_masks_of_the_folded_mesh():
    module, (x, y) = Skips(lambda width: nn.Dropout(0.5)), rows(28)
    model, folded = compiled(module, **REPLICAS), compiled(module, **REPLICAS)
    runner = runner_of(folded)
    alone = LocalRunner(runner.module, runner.objective, runner.optimizer, runner.plan)
    folded._state.setup.main.runner = alone
    for each in (model, folded):
        fit(each, x, y)
    assert_same(model.module, folded.module)


def test_a_recomputed_stage_draws_its_dropout_masks_again():
    module, (x, y) = Skips(lambda width: nn.Dropout(0.5)), rows(24)
    kept = compiled(module, **STAGES)
    recomputed = compiled(module, recompute=["first", "middle"], **STAGES)
    for each in (kept, recomputed):
        fit(each, x, y)
    assert_same(recomputed.module, kept.module)
    assert not torch.allclose(kept.module.head.weight, plain_loop(module.eval(), x, y).head.weight)


@pytest.mark.parametrize("options", [REPLICAS, STAGES], ids=str)
def test_a_frozen_first_stage_and_its_thaw(options):
    module, (x, y) = Skips(), rows(24)
    model, alone = compiled(module, **options), compiled(module)
    for each in (model, alone):
        each.freeze("first", "middle")
        fit(each, x, y)
        assert_same(each.module.middle, module.middle, 0)
        each.unfreeze()
        fit(each, x, y)
    assert_same(model.module, alone.module)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -0.5 * gradient


class Awkward(nn.Module):
    """What a forward pass may do besides calling layers."""

    def __init__(self):
        super().__init__()
        self.shared, self.teacher = nn.Linear(6, 6), nn.Linear(6, 6)
        self.last = nn.ModuleList([nn.LSTM(3, 3, batch_first=True), nn.Linear(6, 5)])
        self.register_buffer("level", torch.ones(6))

    def forward(self, x):
        with torch.no_grad():
            hint = self.teacher(x)
        x = Reversal.apply(self.shared(x)) * self.level
        self.level = 0.9 * self.level + 0.1 * x.detach().abs().mean(0)
        x = self.last[0]((x + torch.tensor([0.5]))[:, :, None].view(-1, 2, 3))[0].flatten(1)
        return self.last[1](self.shared(x) + hint)


def test_custom_gradients_shared_layers_and_reassigned_buffers_in_a_pipeline():
    module, (x, y) = Awkward(), rows(24)
    model = compiled(module, **STAGES)
    fit(model, x, y)
    assert_same(model.module, plain_loop(module, x, y))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(6, 5) for _ in range(3))
        nn.utils.parametrizations.weight_norm(self.experts[0])

    def forward(self, x):
        return self.experts[int(x[0, :3].argmax())](x)


def test_replicas_take_branches_on_data_and_optimizers_of_the_users_own():
    class Signs(torch.optim.Optimizer):
        def __init__(self, weights):
            super().__init__(weights, {})
            self.size = 0.01

        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                if weight.grad is not None:
                    weight -= self.size * (weight.grad + 0.1).sign()

    module, (x, y) = Experts(), rows(40)
    model = compiled(module, Signs, **REPLICAS)
    fit(model, x, y, batch_size=8)
    assert_same(model.module, plain_loop(module, x, y, 8, optimizer=Signs))


@pytest.mark.parametrize("options", [REPLICAS, BOTH, REPLICAS | {"shard": "weights"}], ids=str)
def test_the_gradients_for_histograms_are_those_of_the_trained_weights(options):
    module, (x, y), found = Skips(nn.LayerNorm), rows(12), {}
    model = compiled(module, **options)
    look = ik.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: found.update(model._state.fit.gradients())
    )
    fit(model, x, y, callbacks=[look])
    expected = plain_loop(module, x, y)
    assert_same(model.module, expected)
    functional.cross_entropy(expected(x), y).backward()
    torch.testing.assert_close(found, {name: w.grad for name, w in expected.named_parameters()})


@pytest.mark.slow
def test_compiled_stages():
    module, (x, y) = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 5)), rows(24)
    model = compiled(module, pipeline=["2"], jit_compile=True)
    fit(model, x, y)
    assert_same(model.module, plain_loop(module, x, y))
    state = runner_of(model).state_dict()
    for tiers in (state["jit"], state["grid"]["choices"][1]["jit"]):
        assert [shape["tier"] for shape in tiers["shapes"].values()] == ["compiled"]
