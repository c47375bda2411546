"""A decoder's fused layers keep less for the backward pass, and learn what a plain loop does."""

import copy
import functools
import gc
from unittest import mock

import peft
import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional
from transformers.models.llama import modeling_llama

import ipukeras as ik
from ipukeras.compiler_core import shortcuts
from ipukeras.compiler_core.kernels import decoder_layers
from ipukeras.compiler_core.padding import attempt, fused_layers, remade, row_attention
from ipukeras.compiler_core.padding.packed import Packed
from ipukeras.compiler_core.padding.tokens import Packing, Tokens
from tests.support.language_models import lora, padded, ragged, tiny
from tests.support.training import assert_same, compiled, fit, plain_loop, sgd

pytestmark = pytest.mark.usefixtures("every_shortcut")
EVERYTHING = {"RMSNorm", "Gate", "by row"}


@pytest.fixture
def used(monkeypatch):
    found, result, attend = set(), decoder_layers.Kernel.result, row_attention.attend
    monkeypatch.setattr(
        decoder_layers.Kernel, "result", lambda *x: found.add(type(x[0]).__name__) or result(*x)
    )
    monkeypatch.setattr(row_attention, "attend", lambda *x: found.add("by row") or attend(*x))
    monkeypatch.setattr(shortcuts, "_LEAST_TO_REFILL", 0)
    return found


def decoder(family="Llama", **options):
    options |= {"num_attention_heads": 4, "initializer_range": 0.2}
    module = tiny(f"{family}ForCausalLM", **options)
    for weight in module.parameters():
        nn.init.normal_(weight, 1, 0.3) if weight.ndim == 1 else None
    return module


def assert_own_loss_is_plain(module, loss):
    class Own(ik.Model):
        def train_step(self, data):
            return {"loss": self.minimize(functools.partial(loss, self.module), data)}

    x = padded(ragged(6))
    expected = plain_loop(module, sgd, lambda m, at: loss(m, {k: x[k][at] for k in x}), 6, 3)
    model = Own(module)
    model.compile(sgd, jit_compile=False, device="cpu")
    fit(model, x, batch_size=3)
    assert_same(module, expected, 3e-5)


def assert_plain(module, x=None, **options):
    x = x or padded(ragged(6))
    loss = lambda m, rows: m(**{name: each[rows] for name, each in x.items()}).loss  # noqa: E731
    expected = plain_loop(module, sgd, loss, 6, 3)
    fit(compiled(module, sgd, None, **options), x, batch_size=3)
    assert_same(module, expected, 3e-5)


@pytest.mark.parametrize(
    ("family", "options", "fused"),
    [
        ("Llama", {"mlp_bias": True}, EVERYTHING),
        ("Qwen3", {}, EVERYTHING),
        ("Mistral", {"sliding_window": 3}, EVERYTHING),
        ("Gemma", {}, {"Gate", "by row"}),
        ("Llama", {"hidden_act": "relu", "attn_implementation": "eager"}, {"RMSNorm"}),
    ],
)
def test_families(family, options, fused, used):
    assert_plain(decoder(family, **options))
    assert used == fused


@pytest.mark.parametrize("recompute", [False, True, ["*.mlp.down_proj", "*.self_attn"]], ids=str)
def test_lora_on_every_layer(recompute, used):
    assert_plain(lora(decoder(), target_modules="all-linear"), recompute=recompute)
    assert "by row" in used


@pytest.mark.parametrize("options", [{}, {"precision": "mixed_bfloat16"}], ids=str)
def test_loras_dropout_draws_what_pefts_own_forward_does(options, used, monkeypatch):
    module, x = lora(decoder(), target_modules="all-linear", lora_dropout=0.3), padded(ragged(6))
    twin = copy.deepcopy(module)
    fit(compiled(module, sgd, None, seed=1, **options), x, batch_size=6)
    assert used == ({"by row"} if options else EVERYTHING)
    monkeypatch.setattr(shortcuts.Shortcuts, "apply_to", lambda _: False)
    fit(compiled(twin, sgd, None, seed=1, **options), x, batch_size=6)
    assert_same(module, twin, 2e-2 if options else 1e-5)


@pytest.mark.parametrize("least", [0, 2**36])
def test_a_large_batch_is_packed_even_without_padding(least, used, monkeypatch):
    monkeypatch.setattr(attempt, "_LEAST_TO_SPARE", least)
    ids = torch.randint(3, 23, (6, 20)).index_fill(1, torch.tensor(19), 2)
    assert_plain(decoder(), {"input_ids": ids, "labels": ids})
    assert used == EVERYTHING - ({"by row"} if least else set())


def test_hooks_and_changed_code_are_obeyed(used, monkeypatch):
    own = modeling_llama.LlamaRMSNorm.forward
    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", lambda *x: 2 * own(*x))
    module = decoder()
    for block in module.model.layers:
        block.mlp.act_fn.register_forward_hook(lambda _, x, out: out + 1)
    assert_plain(module)
    assert used == {"by row"}


@pytest.mark.parametrize(
    "kind",
    [modeling_llama.LlamaRMSNorm, modeling_llama.LlamaMLP, peft.tuners.lora.Linear, nn.Linear],
)
def test_code_that_the_pass_itself_changes_is_obeyed(kind, used):
    def loss(module, data, own=kind.forward):
        with mock.patch.object(kind, "forward", lambda *x: 2 * own(*x)):
            return module(**data).loss

    assert_own_loss_is_plain(lora(decoder()), loss)
    assert used


def test_a_norms_weight_that_is_changed_and_put_back_gives_torchs_gradient(used):
    def loss(module, data):
        weight = module.model.norm.weight
        weight.data.add_(0.5)
        found = module(**data).loss
        weight.data.sub_(0.5)
        return found

    assert_own_loss_is_plain(decoder(), loss)
    assert used == EVERYTHING


def test_a_call_without_gradients_leaves_the_other_call_packed(used):
    def loss(module, data):
        with torch.no_grad(), module.disable_adapter():
            reference = module(**data).loss
        return (module(**data).loss - reference).exp()

    assert_own_loss_is_plain(lora(decoder()), loss)
    assert used == EVERYTHING


def test_rows_without_padding_are_unpacked_without_a_copy():
    rows, tokens = torch.randn(6, 4), Tokens(torch.ones(2, 3, dtype=torch.bool), Packing())
    whole = Packed(rows, tokens, (0, 1)).unpacked()
    assert whole.data_ptr() == rows.data_ptr()
    assert torch.equal(whole, rows.view(2, 3, 4))


def test_rows_that_are_made_again_are_freed_and_give_second_derivatives():
    kept = torch.tensor([[True, True, True], [True, False, False]])
    x, up, down = (torch.randn(shape, requires_grad=True) for shape in ([4, 6], [6, 6], [2, 6]))
    scale = nn.Parameter(torch.randn(6))
    normal = fused_layers.rms_norm(Packed(x, Tokens(kept, Packing()), (0, 1)), scale, 0.1)
    gated = fused_layers.gated("silu", inner := functional.linear(normal, up), inner.tanh())
    found = functional.linear(gated, down).rows
    memory = [StorageWeakRef(each.rows.untyped_storage()) for each in (normal, gated)]
    del normal, gated
    gc.collect(0)
    assert all(each.expired() for each in memory)

    def derivatives(result):
        first = torch.autograd.grad(result.sin().sum(), (x, up, down, scale), create_graph=True)
        return first, torch.autograd.grad(sum(g.square().sum() for g in first), (x, up, scale))

    inner = functional.rms_norm(x, [6], scale, 0.1) @ up.T
    expected = functional.silu(inner) * inner.tanh() @ down.T
    torch.testing.assert_close(derivatives(found), derivatives(expected), rtol=1e-3, atol=1e-3)


def test_a_weight_that_is_changed_before_the_backward_pass_is_still_refused():
    x, weight = torch.randn(3, 4, requires_grad=True), torch.randn(2, 4, requires_grad=True)
    rows = remade.note(x.sin(), torch.sin, x)
    with remade.sparing(rows, weight):
        result = functional.linear(rows, weight)
    weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="inplace operation"):
        result.sum().backward()
