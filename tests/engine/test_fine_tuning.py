"""Pretrained models under every option, frozen 16-bit weights, and the loss in pieces."""

import copy
import math
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

import ipukeras as ik
from ipukeras.compiler_core import torch_private
from ipukeras.compiler_core.logits import lazy, pieces
from ipukeras.engine.built_in_step import BuiltInStep
from tests.support import meshes
from tests.support.language_models import WORDS, lora, padded, ragged, tiny
from tests.support.training import assert_same, compiled, fit, mlp, plain_loop, sgd, table

OPTIONS = [
    {},
    {"recompute": True},
    {"micro_batch_size": 3},
    {"precision": "mixed_bfloat16"},
    {"replicas": 2},
    {"jit_compile": True},
    {"memory_limit": "64MiB"},
]
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(lazy, "_LEAST_CLASSES", 0)
    monkeypatch.setattr(lazy, "_MOST_EXPANSION", 1)
    monkeypatch.setattr(pieces, "MOST_LOGITS", 7 * WORDS)


def trained(module, loss, options, *data):
    model = meshes.compiled(module, sgd, loss, **{"micro_batch_size": None} | options)
    fit(model, *data, batch_size=5)
    return model.module


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lora_keeps_its_base_and_equals_the_plain_loop(dtype, options, small_pieces, captures):
    rows, module = ragged(), lora(tiny().to(dtype))
    wide = copy.deepcopy(module).float()
    expected = plain_loop(wide, sgd, lambda m, at: m(**padded(rows[at])).loss, 10, 5)
    found = trained(module, None, options, rows)
    assert {w.dtype for w in found.parameters() if not w.requires_grad} == {dtype}
    assert_same(found.float(), expected, 2e-3 if "precision" in options else 1e-6)
    assert not torch.allclose(*(list(m.parameters())[2] for m in (wide, expected)), atol=1e-5)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_timm_model_equals_the_plain_loop(options, captures):
    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 12, "depth": 2, "num_classes": 3}
    module = timm.create_model("vit_tiny_patch16_224", **sizes)
    x, y = torch.randn(10, 3, 8, 8), torch.randint(3, (10,))
    expected = plain_loop(module, sgd, lambda m, at: F.cross_entropy(m(x[at]), y[at]), 10, 5)
    assert_same(
        trained(module, "ce", options, x, y), expected, 0.1 if "precision" in options else 1e-4
    )


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_frozen_16_bit_backbone_is_widened_only_when_it_is_unfrozen(jit_compile, captures):
    backbone = nn.Sequential(nn.Linear(5, 6), nn.LayerNorm(6)).bfloat16().requires_grad_(False)
    x, y, module = *table(), nn.Sequential(backbone, mlp(6))
    models = [
        compiled(m, sgd, jit_compile=jit_compile) for m in (copy.deepcopy(module).float(), module)
    ]
    for dtype in (torch.bfloat16, torch.float32):
        for model in models:
            fit(model, x, y)
            model.unfreeze()
        assert backbone[0].weight.dtype is dtype
        assert_same(copy.deepcopy(module).float(), models[0].module)
        assert len(models[1].optimizer.state) == (4 if dtype is torch.bfloat16 else 8)


class LargestLogits(torch_private.TorchDispatchMode):
    rows = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        is_float = isinstance(result, torch.Tensor) and result.is_floating_point()
        if is_float and result.ndim > 1 and result.shape[-1] == WORDS:
            self.rows = max(self.rows, math.prod(result.shape[:-1]))
        return result


@pytest.mark.parametrize(
    ("family", "options", "is_in_pieces"),
    [
        ("LlamaForCausalLM", {}, True),
        ("GPT2LMHeadModel", {}, True),
        ("BertForMaskedLM", {}, True),
        ("T5ForConditionalGeneration", {}, True),
        ("Gemma2ForCausalLM", {}, False),  # it caps its logits
        ("MixtralForCausalLM", {"output_router_logits": True}, True),
    ],
)
def test_the_loss_is_in_pieces_where_that_is_the_same(family, options, is_in_pieces, monkeypatch):
    x, module = padded(ragged()), tiny(family, **options)
    expected = plain_loop(module, sgd, lambda m, _: m(**x).loss, 10, 10)
    whole = compiled(expected, sgd, None, ["accuracy", "perplexity"], class_axis=-1)
    scores = whole.evaluate(x, verbose=0)
    monkeypatch.setattr(lazy, "_LEAST_CLASSES", 0)
    monkeypatch.setattr(lazy, "_MOST_EXPANSION", 1)
    monkeypatch.setattr(pieces, "MOST_LOGITS", 7 * WORDS)
    model = compiled(module, sgd, None, ["accuracy", "perplexity"], class_axis=-1)
    with LargestLogits() as largest:
        fit(model, x)
        assert model.evaluate(x, verbose=0) == pytest.approx(scores, rel=1e-5)
    assert_same(module, expected)
    assert (largest.rows < x["labels"].numel() / 2) == is_in_pieces


def test_pieces_skip_padding_and_take_empty_or_wrong_labels(small_pieces, every_shortcut):
    x, module = padded(ragged()), tiny("GPT2LMHeadModel")
    expected = plain_loop(module, sgd, lambda m, _: m(**x).loss, 10, 10)
    model = compiled(module, sgd, None)
    fit(model, x)
    assert_same(module, expected)
    assert model._state.setup.runner.kernels.choices["packed in training"]
    assert model.train_on_batch(x | {"labels": torch.full_like(x["labels"], -100)}) == 0
    with pytest.raises(ValueError, match="out of range"):
        model.train_on_batch(x | {"labels": x["input_ids"] + WORDS})


def test_generate_in_a_hook_is_in_eval_mode_and_leaves_the_runs_numbers():
    import transformers

    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "vocab_size": WORDS, "resid_pdrop": 0.9}
    module, said = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)), []

    def noisy():  # which draws from the global generator
        yield from ({"input_ids": i, "labels": i} for i in torch.randint(WORDS, (2, 3, 4)))

    def speak(epoch, logs):
        for sample in (False, False, True, True):
            start = torch.ones(4, 1, dtype=torch.int64)
            said.append(model.module.generate(start, max_new_tokens=8, do_sample=sample).tolist())

    found = []
    for callbacks in ([], [ik.callbacks.LambdaCallback(on_epoch_end=speak)]):
        torch.manual_seed(1)
        model = compiled(copy.deepcopy(module), loss=None)
        found.append(fit(model, noisy, epochs=2, callbacks=callbacks))
    assert found[0] == found[1] and "generate" not in vars(model.module)
    assert said[0] == said[1] and said[2] != said[3]


def run_example(name, argument, monkeypatch):
    """Its namespace, and for each `fit` the module at its start and the batches that it got."""
    fits, update, start = [], BuiltInStep.run, ik.Model.fit

    def noting_start(model, *args, **options):
        fits.append((copy.deepcopy(model.module), []))
        return start(model, *args, **options)

    def noting_batch(step, scope):
        fits[-1][1].append(scope.batch)
        return update(step, scope)

    monkeypatch.setattr(ik.Model, "fit", noting_start)
    monkeypatch.setattr(BuiltInStep, "run", noting_batch)
    monkeypatch.setattr(sys, "argv", [name, argument])
    assert len((EXAMPLES / name).read_text().splitlines()) < 40
    return runpy.run_path(str(EXAMPLES / name)), fits


def loop(module, batches, loss_of, peak_of, decay, warmup, clips=False):
    weights = [(name, weight) for name, weight in module.named_parameters() if weight.requires_grad]
    groups = [
        {"params": [w], "lr": peak_of(n), "weight_decay": decay * (w.ndim > 1)} for n, w in weights
    ]
    optimizer, rise = torch.optim.AdamW(groups), int(warmup * len(batches))

    def share(step):
        fall = (1 + math.cos(math.pi * (step - rise) / (len(batches) - rise))) / 2
        return (step + 1) / rise if step < rise else fall

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, share)
    for batch in batches:
        optimizer.zero_grad()
        loss_of(batch).backward()
        if clips:
            nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimizer.step()
        schedule.step()


def assert_same_change(found, expected, start):
    """Adam makes a whole step of a gradient that is only rounding, so single weights may differ."""
    ours, theirs, first = (
        nn.utils.parameters_to_vector(m.parameters()) for m in (found, expected, start)
    )
    assert (ours - theirs).norm() < 0.005 * (theirs - first).norm()


def test_the_lora_example_equals_its_plain_loop(hub_model, in_own_folder, monkeypatch):
    import transformers

    hub_model("distilbert/distilgpt2")
    load = transformers.AutoModelForCausalLM.from_pretrained
    steady = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    monkeypatch.setattr(
        transformers.AutoModelForCausalLM, "from_pretrained", lambda n: load(n, **steady)
    )
    Path("text.txt").write_text("".join(f"Count {'to ' * (n % 3)}{n}.\n\n" for n in range(12)))
    found, ((start, batches),) = run_example("lora.py", "text.txt", monkeypatch)
    plain = copy.deepcopy(start)
    loop(plain, batches, lambda batch: plain(**batch.x).loss, lambda _: 2e-3, 0.01, 0.1, clips=True)
    assert_same_change(found["tuned"], plain, start)


def test_the_image_example_equals_its_plain_loop(hub_model, in_own_folder, monkeypatch):
    hub_model("timm/resnet18.a1_in1k")
    create = timm.create_model  # in float32, Adam would magnify the rounding at ReLUs' kinks
    monkeypatch.setattr(timm, "create_model", lambda *a, **k: create(*a, **k).double())
    for number, pixels in enumerate(
        np.random.default_rng(0).integers(0, 255, (8, 9, 9, 3), np.uint8)
    ):
        Path(f"images/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"images/{number % 2}/{number}.png")
    found, ((start, first), (middle, second)) = run_example(
        "image_fine_tuning.py", "images", monkeypatch
    )
    plain = copy.deepcopy(start).eval()
    loop(plain, first, lambda b: F.cross_entropy(plain(b.x), b.y), lambda _: 1e-2, 0.05, 0)
    assert_same(middle, plain, 1e-4)
    plain.train().requires_grad_()

    def peak_of(name):
        return found["peaks"].get(name.partition(".")[0], 5e-5)

    loop(plain, second, lambda b: F.cross_entropy(plain(b.x), b.y), peak_of, 0.05, 0.2)
    assert_same_change(found["network"], plain, middle)


@pytest.mark.parametrize("activation", ["gelu_new", "gelu_fast", "gelu_accurate"])
def test_a_spelled_out_gelu_is_fused_and_gives_the_same(activation, every_shortcut, monkeypatch):
    rows, module = ragged(), tiny("GPT2LMHeadModel", activation_function=activation)
    expected = plain_loop(module, sgd, lambda m, at: m(**padded(rows[at])).loss, 10, 5)
    calls, gelu = [], F.gelu
    monkeypatch.setattr(F, "gelu", lambda *a, **k: calls.append(1) or gelu(*a, **k))
    fit(compiled(module, sgd, None), rows, batch_size=5)
    assert calls and not any("forward" in vars(layer) for layer in module.modules())
    assert_same(module, expected, 1e-6)
