"""Decoders under wrappers: their caches, and which label each position is scored against."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import ipukeras as ik
from tests.support.training import assert_same, compiled, fit, plain_loop, sgd

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, **SIZES))


def llava():
    vision = transformers.CLIPVisionConfig(image_size=4, patch_size=2, **SIZES)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=llama().config, image_token_index=19
    )
    return transformers.LlavaForConditionalGeneration(config)


def xlm():
    config = transformers.XLMConfig(vocab_size=20, emb_dim=8, n_layers=1, n_heads=2)
    return transformers.XLMWithLMHeadModel(config)


def lora():
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))


class Wrapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = llama()

    def forward(self, input_ids, attention_mask, labels=None):
        return self.inner(input_ids, attention_mask, labels=labels)


def padded(rows=5):
    ids, mask = torch.randint(3, 19, (rows, 6)), torch.ones(rows, 6, dtype=torch.int64)
    mask[::2, 4:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


@pytest.mark.parametrize("make", [Wrapped, lora])
def test_a_wrapped_decoder_is_recomputed_without_its_cache(make):
    module, x, seen = make(), padded(), []
    expected = plain_loop(module, sgd, lambda m, r: m(**{k: v[r] for k, v in x.items()}).loss, 5, 3)
    config = next(m.config for m in module.modules() if hasattr(m, "config"))
    note = ik.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(config.use_cache))
    model = compiled(module, sgd, None, recompute=True, micro_batch_size=2)
    fit(model, x, batch_size=3, callbacks=[note], validation_data=x)
    assert_same(module, expected)
    assert [*seen, config.use_cache] == [True, True]


def test_a_wrapper_that_reads_the_cache_keeps_it():
    class InTwoPieces(Wrapped):
        def forward(self, ids):
            first = self.inner(ids[:, :3])
            (name,) = first.keys() - {"logits"}  # releases differ in the cache's name
            return self.inner(ids[:, 3:], **{name: first[name]}).logits

    module, ids = InTwoPieces(), padded()["input_ids"]
    found = torch.from_numpy(ik.Model(module).predict(ids, verbose=0))
    torch.testing.assert_close(found, module.inner(ids).logits[:, 3:])


@pytest.mark.parametrize("make", [llava, xlm, Wrapped, lora])
def test_labels_are_shifted_if_the_models_own_loss_shifts_them(make):
    module, x = make().eval(), padded()
    found = compiled(module, class_axis=-1).evaluate(x, verbose=0)
    assert found == pytest.approx(module(**x).loss.item(), rel=1e-5)


def test_a_head_of_ones_own_on_a_decoder_is_not_shifted():
    class Tagger(Wrapped):
        def forward(self, input_ids):
            return self.inner(input_ids).logits[..., :3]

    module, ids, tags = Tagger(), padded()["input_ids"], torch.randint(3, (5, 6))
    found = compiled(module, class_axis=-1).evaluate({"input_ids": ids, "labels": tags}, verbose=0)
    assert found == pytest.approx(functional.cross_entropy(module(ids).mT, tags).item())


def test_y_reaches_a_model_whose_wrapper_hides_its_arguments():
    module, x = lora(), padded()
    expected, y = module(**x).loss.item(), x.pop("labels")
    assert compiled(module, loss=None).evaluate(x, y, verbose=0) == pytest.approx(expected)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_tensor_in_loss_weights_is_read_at_each_update(jit_compile, captures):
    module, x, weight, losses = nn.Linear(2, 1), torch.randn(8, 2), torch.tensor(1.0), []

    def loss_of(module, rows):
        losses.append(2.0 ** -len(losses) * functional.mse_loss(module(x[rows]), x[rows, :1]))
        return losses[-1]

    expected = plain_loop(copy.deepcopy(module), sgd, loss_of, 8, 2)
    halve = ik.callbacks.LambdaCallback(on_train_batch_end=lambda *_: weight.mul_(0.5))
    model = compiled(module, sgd, "mse", loss_weights=weight, jit_compile=jit_compile)
    history = fit(model, x, x[:, :1], batch_size=2, callbacks=[halve])
    assert_same(module, expected)
    assert history["loss"] == pytest.approx([torch.stack(losses).mean().item()])
