"""What other libraries and torch's own loader can read, `load_weights` and `load_model` can."""

import copy
import itertools
import math

import diffusers
import peft
import pytest
import timm
import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from torch.ao import quantization

import ipukeras as ik
from tests.support.language_models import WORDS, tiny
from tests.support.training import assert_same, compiled, fit, mlp, table

pytestmark = [pytest.mark.usefixtures("in_own_folder"), pytest.mark.filterwarnings("ignore")]
IDS = torch.arange(12).view(2, 6) + 3
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
SEQUENCES = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
FAMILIES = {
    "renamed": lambda: tiny("ViTForImageClassification", image_size=8, patch_size=4),
    "fused": lambda: tiny("MixtralForCausalLM", **EXPERTS),
    "tied": lambda: tiny("GPTNeoXForCausalLM", tie_word_embeddings=True),
    "with tables that are not saved": lambda: tiny(
        "MarianMTModel", **SEQUENCES, decoder_attention_heads=2, decoder_start_token_id=0
    ),
    "diffusers": lambda: diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2),
}


def trained(module):
    for weight in module.parameters():
        weight.data += weight.requires_grad * torch.randn_like(weight) / 4
    return module.eval()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", [{}, {"max_shard_size": 2000, "variant": "ema"}])
def test_a_folder_is_read_whatever_the_library_did_to_its_weights(family, options):
    saved, loaded = trained(FAMILIES[family]()), FAMILIES[family]()
    saved.save_pretrained("folder", **options)
    weights = list(loaded.parameters())
    ik.Model(loaded).load_weights("folder")
    assert_same(loaded, saved, tolerance=0)
    assert list(map(id, loaded.parameters())) == list(map(id, weights))


def test_renamed_weights_reach_a_wrapped_or_empty_module_and_come_from_a_lone_file(tmp_path):
    saved = FAMILIES["fused"]().bfloat16()
    saved.save_pretrained("folder")
    with torch.device("meta"):
        empty = FAMILIES["fused"]()
    ik.Model(empty).load_weights("folder")
    (tmp_path / "folder/model.safetensors").rename("lone.safetensors")
    ik.Model(torch.compile(inner := FAMILIES["fused"]())).load_weights("lone.safetensors")
    for loaded in (empty, inner):
        assert_same(loaded, saved.float(), tolerance=0)


def test_a_folder_that_does_not_fit_changes_nothing_unless_misfits_are_skipped():
    saved, other = FAMILIES["renamed"](), FAMILIES["renamed"]()
    saved.save_pretrained("folder", max_shard_size=2000)
    other.classifier = nn.Linear(16, 5)
    before = copy.deepcopy(other)
    with pytest.raises(ValueError, match=r"classifier.weight is \(2, 16\) in the file"):
        ik.Model(other).load_weights("folder")
    assert_same(other, before, tolerance=0)
    with pytest.warns(UserWarning, match="misshapen"):
        ik.Model(other).load_weights("folder", skip_mismatch=True)
    assert_same(other.vit, saved.vit, tolerance=0)
    assert_same(other.classifier, before.classifier, tolerance=0)


def test_folders_of_timm_and_older_ones_of_diffusers(tmp_path):
    saved, loaded = (timm.create_model("test_resnet") for _ in range(2))
    timm.models.save_for_hf(saved, "timm")
    ik.Model(loaded).load_weights("timm")
    assert_same(loaded, saved, tolerance=0)
    saved, loaded = (FAMILIES["diffusers"]() for _ in range(2))
    (tmp_path / "old").mkdir()
    with pytest.raises(IsADirectoryError, match="holds nothing"):
        ik.Model(loaded).load_weights("old")
    old = {name.replace(".to_q.", ".query."): each for name, each in saved.state_dict().items()}
    save_file(old, "old/diffusion_pytorch_model.fp16.safetensors")
    ik.Model(loaded).load_weights("old")
    assert_same(loaded, saved, tolerance=0)


def lora(**settings):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"]} | settings)


def adapted(config, name="default"):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        base = tiny(initializer_range=0.3)
    return peft.get_peft_model(base, config, adapter_name=name).eval()


def assert_same_outputs(first, second):
    torch.testing.assert_close(first(input_ids=IDS).logits, second(input_ids=IDS).logits)


PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2}
METHODS = {
    "a whole head": lambda: lora(modules_to_save=["lm_head"], use_dora=True),
    "embeddings": lambda: lora(target_modules=["embed_tokens", "q_proj"]),
    "tokens": lambda: lora(trainable_token_indices=[3, 4]),
    "pissa": lambda: lora(init_lora_weights="pissa"),
    "ia3": peft.IA3Config,
    "adalora": lambda: peft.AdaLoraConfig(init_r=4, target_r=2, total_step=9),
    "loha": lambda: peft.LoHaConfig(r=2, target_modules=["q_proj"]),
    "vera": lambda: peft.VeraConfig(r=2, save_projection=False),
    "prompt": lambda: peft.PromptTuningConfig(**PROMPT),
    "prefix": lambda: peft.PrefixTuningConfig(**PROMPT),
}


NAMES = [("default", "law"), ("law", "law"), ("law", "default")]


@pytest.mark.parametrize(("method", "names"), list(zip(METHODS, itertools.cycle(NAMES))))
def test_an_adapter_gives_its_outputs(method, names):
    saved, loaded = (
        trained(adapted(METHODS[method](), names[0])),
        adapted(METHODS[method](), names[1]),
    )
    saved.save_pretrained("folder")
    ik.Model(loaded).load_weights("folder")
    assert_same_outputs(loaded, saved)


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        (lora(init_lora_weights="pissa"), lora(), "init_lora_weights"),
        (lora(init_lora_weights="olora"), lora(init_lora_weights="pissa"), "init_lora_weights"),
        (lora(use_rslora=True), lora(), "use_rslora"),
        (lora(alpha_pattern={"q_proj": 3}), lora(), "alpha_pattern"),
        (lora(modules_to_save=["norm"]), lora(), "norm"),
        (peft.VeraConfig(r=2), peft.VeraConfig(r=2, projection_prng_key=1), "projection_prng_key"),
        (METHODS["loha"](), peft.LoHaConfig(r=2, target_modules=["q_proj"], alpha=3), "alpha"),
    ],
)
def test_an_adapter_that_would_give_other_outputs_is_refused(first, second, cause):
    for saved, loaded in ((first, second), (second, first)):
        trained(adapted(copy.deepcopy(saved))).save_pretrained("folder")
        before = copy.deepcopy(module := adapted(copy.deepcopy(loaded)))
        with pytest.raises(ValueError, match=cause):
            ik.Model(module).load_weights("folder")
        assert_same(module, before, tolerance=0)


def test_a_computed_prompt_is_refused_by_a_module_that_would_compute_it_again():
    config = peft.PromptEncoderConfig(**PROMPT, encoder_hidden_size=4)
    trained(adapted(config)).save_pretrained("folder")
    with pytest.raises(ValueError, match="finished prompt"):
        ik.Model(adapted(config)).load_weights("folder")


def test_each_of_several_adapters_is_read_whatever_its_dropout_or_random_start():
    saved = adapted(lora(lora_dropout=0.5, init_lora_weights="gaussian"))
    loaded = adapted(lora(target_modules=["v_proj", "self_attn.q_proj"]))
    for module in (saved, loaded):
        module.add_adapter("law", lora(r=3, init_lora_weights=False))
    trained(saved).save_pretrained("folder")
    ik.Model(loaded).load_weights("folder")
    assert_same(loaded, saved, tolerance=0)


def test_an_adapter_that_transformers_itself_added():
    saved = tiny()
    loaded = copy.deepcopy(saved)
    for module in (saved, loaded):
        module.add_adapter(lora(), "law")
    trained(saved).save_pretrained("folder")
    ik.Model(loaded).load_weights("folder")
    assert_same(loaded, saved, tolerance=0)


def test_a_configuration_comes_back_whole_but_for_its_paths(tmp_path):
    labels = {"auto_map": 0, "attn_implementation": 1, "name_or_path": 2}
    parts = [tiny("BertModel", label2id=labels, id2label=dict(enumerate(labels))).config]
    parts += [tiny("BertModel", limits=[-math.inf, 1.0], implementation="mine").config]
    config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(*parts)
    config._attn_implementation = "eager"
    module = transformers.EncoderDecoderModel(config)
    expected = module.config.to_dict()
    module.config.decoder.name_or_path = str(tmp_path)
    ik.Model(module).save("model.pt")
    assert str(tmp_path).encode() not in (tmp_path / "model.pt").read_bytes()
    loaded = ik.load_model("model.pt").module
    assert loaded.config.to_dict() == expected and expected["decoder"]["vocab_size"] == WORDS
    assert loaded.decoder.config._attn_implementation == "eager"
    assert_same(loaded, module, tolerance=0)


def observed(seed=0):
    torch.manual_seed(seed)
    module = nn.Sequential(quantization.QuantStub(), mlp(), quantization.DeQuantStub())
    module.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(module)


def test_buffers_that_torch_resizes_come_back_from_every_file():
    data = table()

    def run(*callbacks):
        model = compiled(observed(), "adam", seed=0)
        fit(model, *data, epochs=3, callbacks=[*callbacks, ik.callbacks.BackupAndRestore("backup")])
        return model

    whole = run()
    with pytest.raises(ZeroDivisionError):
        run(ik.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: 1 / (2 - epoch)))
    whole.save("model.pt")
    whole.save_weights("model.safetensors")
    (loaded := ik.Model(observed(1))).load_weights("model.safetensors")
    for model in (run(), loaded, ik.load_model("model.pt", observed(1))):
        assert_same(model.module, whole.module, tolerance=0)


def test_a_hook_may_resize_a_buffer():
    def grow(layer, state, prefix, *_):
        layer.seen = torch.empty_like(state[f"{prefix}seen"])

    saved, loaded = mlp(), mlp()
    for layer in (*saved, *loaded):
        layer.register_buffer("seen", torch.zeros(0))
        layer.register_load_state_dict_pre_hook(grow)
    saved[2].seen = torch.rand(7)
    ik.Model(saved).save_weights("model.safetensors")
    ik.Model(loaded).load_weights("model.safetensors")
    assert_same(loaded, saved, tolerance=0)


def test_buffers_that_torch_would_not_resize_are_refused():
    module = nn.Sequential(observed(), nn.BatchNorm1d(3, affine=False))
    module(table()[0])
    ik.Model(module).save_weights("model.safetensors")
    other = nn.Sequential(observed(1), nn.BatchNorm1d(4, affine=False))
    before = copy.deepcopy(other)
    with pytest.raises(ValueError, match=r"misshapen \(2\): 1.running"):
        ik.Model(other).load_weights("model.safetensors")
    assert_same(other, before, tolerance=0)
