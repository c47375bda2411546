"""Calls the `generate` of Transformers on batches that give what each row alone would."""

import inspect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ipukeras.compiler_core import listed
from ipukeras.integrations.base import Adapter, is_instance
from ipukeras.integrations.chat import ChatTemplate

Prompt = dict[str, np.ndarray]  # one row's arguments of `generate`
_TOKENIZER = "transformers.tokenization_utils_base", "PreTrainedTokenizerBase"
_USUAL_NEW_TOKENS = 20
_FOR_ONE_ROW = {"assistant_model", "assistant_early_exit", "prompt_lookup_num_tokens"}
# Any other setting may count the padding or read it, as `max_length` and n-gram bans do.
_BLIND_TO_PADDING = {
    *("max_new_tokens", "min_new_tokens", "num_beams", "early_stopping", "length_penalty"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "stop_strings"),
    *("suppress_tokens", "begin_suppress_tokens", "use_cache", "cache_implementation"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "transformers_version", "_from_model_config"),
    *("output_attentions", "output_hidden_states", "return_dict_in_generate", "tokenizer"),
    "repetition_penalty",  # since a row is padded with a token that it has anyway
}


def tokenizer_of(processor: Any) -> Any:
    """Returns the part of a processor that reads text, which may be all of it."""
    tokenizer = getattr(processor, "tokenizer", None)
    return tokenizer if hasattr(tokenizer, "model_max_length") else processor


def is_processor(value: Any) -> bool:
    return is_instance(tokenizer_of(value), *_TOKENIZER)


def require_processor(processor: Any) -> None:
    if processor is not None and not is_processor(processor):
        raise TypeError(
            f"processor is a {type(processor).__name__}, but must be a tokenizer, or a processor "
            "that has one, as AutoTokenizer.from_pretrained and AutoProcessor.from_pretrained give."
        )


def _ids(given: Any) -> list[int]:
    return [] if given is None else torch.as_tensor(given).flatten().tolist()


def generation_options(part: Adapter, processor: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `given`, with what the processor implies and the model's own settings lack."""
    if processor is None or not part.generates:
        return dict(given)
    tokenizer, config, implied = tokenizer_of(processor), part.module.generation_config, {}
    own = _ids(config.eos_token_id)
    end_of_turn = ChatTemplate(tokenizer).end_of_turn if tokenizer.chat_template else None
    taught = dict.fromkeys([tokenizer.eos_token_id, end_of_turn])
    if lacking := [each for each in taught if each is not None and each not in own]:
        implied["eos_token_id"] = own + lacking
    if part.is_multilingual:
        for name in ("language", "task"):
            if getattr(tokenizer, name, None) and not getattr(config, name, None):
                implied[name] = getattr(tokenizer, name)
    return overridden(implied, given)


def overridden(defaults: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns both, without the defaults that Transformers would let win over `options`."""
    config = options.get("generation_config")
    given = {*options, *(config.to_diff_dict() if config else ())}
    given |= {"max_new_tokens"} if "max_length" in given else set()
    return {name: each for name, each in defaults.items() if name not in given} | dict(options)


def require_generation(module: nn.Module, part: Adapter, options: Any) -> None:
    """Raises unless the module can give one text for each row under these options."""
    if not (part.generates and hasattr(module, "generate")):
        raise TypeError(
            f"A {type(module).__name__} cannot generate text. That takes a model of Transformers "
            "with a generate method, such as one from AutoModelForCausalLM."
        )
    if not isinstance(options, Mapping):
        raise TypeError(f"generation={options!r} must be a dict, as {{'max_new_tokens': 64}}.")
    known = {"tokenizer", "skip_special_tokens", *vars(part.module.generation_config)}
    for method in (type(part.module).generate, part.module.forward, module.forward):
        known.update(inspect.signature(method).parameters)
    if unknown := sorted(options.keys() - known):
        raise ValueError(f"{listed(unknown)} is no option of Transformers' generate.")
    if options.get("num_return_sequences") not in (None, 1) or options.get(
        "return_dict_in_generate"
    ):
        raise ValueError(
            "generate gives one text for each input. For num_return_sequences or "
            "return_dict_in_generate, repeat the input or call model.module.generate."
        )


class Generator:
    """`part` is the adapter of the model in `module` that generates."""

    def __init__(
        self, module: Any, part: Adapter, processor: Any, options: Mapping[str, Any]
    ) -> None:
        from transformers import GenerationConfig

        self._module, self._part, options = module, part, dict(options)
        self._skips_special = options.pop("skip_special_tokens", True)
        self._tokenizer = None if processor is None else tokenizer_of(processor)
        config = options.get("generation_config") or GenerationConfig()
        settings = part.module.generation_config.to_diff_dict() | config.to_diff_dict()
        usual = GenerationConfig._get_default_generation_params()
        self._settings = {
            name: value
            for name, value in (settings | dict(options)).items()
            if value is not None and not (name in usual and usual[name] == value)
        } | {name: options[name] for name in ("max_length", "max_new_tokens") if options.get(name)}
        self.ends = _ids(self._settings.get("eos_token_id"))
        self._pad = self._settings.get("pad_token_id", next(iter(self.ends), 0))
        self._options = {"pad_token_id": self._pad, **options}
        for name, plain in (("num_return_sequences", 1), ("return_dict_in_generate", False)):
            self._options |= {name: plain} if name in self._settings else {}
        if "stop_strings" in self._settings:
            self._options.setdefault("tokenizer", self._tokenizer)

    def _may_pad(self) -> bool:
        model, names = self._part.module, set(self._settings)
        takes = inspect.signature(model.forward).parameters
        if self._part.is_encoder_decoder:
            return "attention_mask" in takes and not any(n.startswith("encoder_") for n in names)
        # An adapter's virtual tokens would be parted from the text, and Mamba's like read padding.
        config = getattr(self._module, "active_peft_config", None)
        has_state = any(isinstance(layer, nn.Conv1d) for layer in model.modules())
        if getattr(config, "is_prompt_learning", False) or has_state:
            return False
        names -= {"max_length"} if "max_new_tokens" in names else set()
        return {"attention_mask", "position_ids"} <= takes.keys() and names <= _BLIND_TO_PADDING

    def batches(self, prompts: Sequence[Prompt], size: int) -> Iterator[list[int]]:
        """Yields the rows of each batch. The longest come first, so that memory runs out early."""
        may_pad = self._may_pad()
        # RWKV mixes up the states of a batch's rows.
        has_state = "state" in inspect.signature(self._part.module.forward).parameters
        if has_state or self._settings.keys() & _FOR_ONE_ROW:
            size = 1
        # A row that has ended moves on with its batch, and must not leave the model's positions.
        room = math.inf if self._part.is_encoder_decoder else self._part.most_tokens
        rope = getattr(self._part.module.config.get_text_config(), "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":  # past this, all rows of a batch turn otherwise
            room = min(room, rope["original_max_position_embeddings"])
        room -= self._settings.get("max_new_tokens", _USUAL_NEW_TOKENS)

        def length(row: int) -> int:
            return sum(each.size for each in prompts[row].values())

        def kind(row: int) -> Any:
            if "input_ids" in prompts[row] and length(row) > room:
                return row
            is_text = prompts[row].keys() == {"input_ids"}
            return None if may_pad and is_text else [a.shape for a in prompts[row].values()]

        for _, group in itertools.groupby(sorted(range(len(prompts)), key=length)[::-1], kind):
            while rows := list(itertools.islice(group, size)):
                yield rows

    def stacked(self, prompts: Sequence[Prompt]) -> dict[str, Tensor]:
        """A decoder goes on from a row's last token, so it is padded on the left."""
        if prompts[0].keys() != {"input_ids"}:
            return {n: torch.from_numpy(np.stack([p[n] for p in prompts])) for n in prompts[0]}
        rows = [prompt["input_ids"] for prompt in prompts]
        ids, mask = np.zeros((2, len(rows), max(map(len, rows))), np.int64)
        for at, row in enumerate(rows):
            span = slice(len(row)) if self._part.is_encoder_decoder else slice(-len(row), None)
            ids[at] = self._pad if self._part.is_encoder_decoder else row[0]
            ids[at, span], mask[at, span] = row, 1
        return {"input_ids": torch.from_numpy(ids), "attention_mask": torch.from_numpy(mask)}

    def __call__(self, batch: Mapping[str, Tensor]) -> list[list[int]]:
        """Returns each row's new ids, up to and with its end token."""
        options = self._options
        if not self._part.is_encoder_decoder and "max_new_tokens" in self._settings:
            room = self._part.last_position - batch["input_ids"].shape[1]
            options = options | (
                {"max_new_tokens": room} if room < self._settings["max_new_tokens"] else {}
            )
        rows = self._module.generate(**batch, **options)
        if not self._part.is_encoder_decoder:
            rows = rows[:, batch["input_ids"].shape[1] :]
        else:
            first = self._settings.get("decoder_start_token_id", self._settings.get("bos_token_id"))
            rows = rows[:, 1:] if rows.shape[1] and rows[0, 0] in _ids(first) else rows
        return [self._finished(row) for row in rows.tolist()]

    def before_end(self, ids: list[int]) -> list[int]:
        return list(itertools.takewhile(lambda each: each not in self.ends, ids))

    def text(self, ids: list[int]) -> str:
        assert self._tokenizer is not None
        return self._tokenizer.decode(self.before_end(ids), skip_special_tokens=self._skips_special)

    def _finished(self, ids: list[int]) -> list[int]:
        end = len(self.before_end(ids))
        if self._settings.keys() & {"stop_strings", "stopping_criteria"}:  # which leave no token
            while end == len(ids) > 1 and ids[-1] == self._pad:
                ids, end = ids[:-1], end - 1
        return ids[: end + 1]
