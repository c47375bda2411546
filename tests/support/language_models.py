"""Tiny models of real families, and rows for them."""

import peft
import torch
import transformers

WORDS = 23
_SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "head_dim": 8}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": WORDS}
_SIZES |= {"max_position_embeddings": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_OF_T5 = {"d_ff": 16, "d_kv": 8, "decoder_start_token_id": 0, "num_decoder_layers": 1}


def tiny(family="LlamaForCausalLM", **options):
    kind = getattr(transformers, family)
    config = kind.config_class(**_SIZES | (_OF_T5 if "T5" in family else {}) | options)
    for name in list(vars(config)):
        if "drop" in name:
            setattr(config, name, 0.0)
    return kind(config)


def tiny_pair(family):
    """An encoder-decoder model that ends no text by itself."""
    if family == "T5":
        module = tiny("T5ForConditionalGeneration")
    else:
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
        sizes = {f"{side}_{n}": v for side in ("encoder", "decoder") for n, v in sizes.items()}
        sizes |= {"d_model": 16, "vocab_size": WORDS, "decoder_start_token_id": 1, "init_std": 0.5}
        sizes |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
        sizes |= {"num_mel_bins": 4, "max_source_positions": 4} if family == "Whisper" else {}
        kind = getattr(transformers, f"{family}ForConditionalGeneration")
        module = kind(kind.config_class(**sizes))
    module.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=module.config.decoder_start_token_id, pad_token_id=0
    )
    return module


def lora(base=None, **options):
    config = {"task_type": "CAUSAL_LM", "r": 2, "init_lora_weights": False} | options
    return peft.get_peft_model(base or tiny(), peft.LoraConfig(**config))


def ragged(count=10):
    generator = torch.Generator().manual_seed(count)
    rows = [torch.randint(3, WORDS, (3 + at * 5 % 7,), generator=generator) for at in range(count)]
    return [{"input_ids": ids.tolist(), "labels": ids.tolist()} for ids in rows]


def padded(rows):
    def table(lists, fill):
        return torch.tensor([each + [fill] * (max(map(len, lists)) - len(each)) for each in lists])

    ids = table([row["input_ids"] for row in rows], 0)
    labels = [row.get("labels", row.get("label")) for row in rows]
    labels = table(labels, -100) if isinstance(labels[0], list) else torch.tensor(labels)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}
