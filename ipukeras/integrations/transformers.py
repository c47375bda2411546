"""What the models, layers and collators of Transformers need."""

import functools
import importlib
import inspect
import json
import math
import operator
import re
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ipukeras.compiler_core import Forward, Library, by_token, forward_by, fused_layers, low_rank
from ipukeras.integrations.base import Adapter, is_instance, shell_of

_KEY = "transformers"  # of a model's description in an archive
# These could name a path of this machine, or have Transformers fetch and run code.
_UNSAFE = re.compile(
    "name_or_path|auto_map|(attn|experts)_implementation|quantization_config|custom_generate"
)
_BLOOM = "transformers.models.bloom.modeling_bloom"
_LLAMA = "transformers.models.llama.modeling_llama"
_GATES = {
    "torch.nn.modules.activation.SiLU.forward": "silu",
    "transformers.activations.SiLUActivation.forward": "silu",
    "transformers.activations.GELUTanh.forward": "gelu_tanh",
}
_TANH_GELUS = ("NewGELUActivation", "AccurateGELUActivation", "FastGELUActivation")
_TOKEN_TABLES = {"input_ids", "attention_mask", "token_type_ids", "labels"}
_FEW_TOKENS = 16


def _is_stock(kind: type) -> bool:
    """Whether Transformers itself exports this class, as it does not a subclass of the user's."""
    return getattr(sys.modules["transformers"], kind.__name__, None) is kind


def _safe(config: Any) -> Any:
    """A number is safe under any key, which may be the name of one of the user's classes."""
    if isinstance(config, list):
        return list(map(_safe, config))
    if not isinstance(config, Mapping):
        return config
    return {
        key: _safe(value)
        for key, value in config.items()
        if isinstance(value, int | float) or not _UNSAFE.search(key)
    }


def _shell(module: nn.Module, dtype_of: Callable[[str], torch.dtype]) -> Any:
    """A copy without values, into which Transformers can put tensors."""
    shell = shell_of(module)
    for prefix, layer in shell.named_modules():
        for tensors in (layer._parameters, layer._buffers):
            for name, tensor in tensors.items():
                if tensor is not None:
                    whole_name = f"{prefix}.{name}".lstrip(".")
                    dtype = dtype_of(whole_name) if tensor.is_floating_point() else tensor.dtype
                    empty = torch.empty(tensor.shape, dtype=dtype, device="meta")
                    is_weight = tensors is layer._parameters
                    tensors[name] = nn.Parameter(empty, False) if is_weight else empty
    return shell


class TransformersAdapter(Adapter):
    is_pretrained = True

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        config, kinds = module.config, type(module).__mro__
        self.has_stock_forward = _is_stock(next(each for each in kinds if "forward" in vars(each)))
        self.has_binary_labels = getattr(config, "problem_type", "") == "multi_label_classification"
        self.has_classes_last = module.main_input_name != "pixel_values"
        self.was_loaded = bool(module.name_or_path)
        self.cache_switch = config if getattr(config, "use_cache", None) is True else None
        self.pad_id = getattr(config, "pad_token_id", None) or 0

    @staticmethod
    def claims(module: nn.Module) -> bool:
        return is_instance(module, "transformers.modeling_utils", "PreTrainedModel")

    @property
    def has_vocabulary_head(self) -> bool:
        return self.module.get_output_embeddings() is not None

    @property
    def may_shift_labels(self) -> bool:
        if self.is_encoder_decoder:
            return False
        return not self.has_stock_forward or self.has_vocabulary_head

    @property
    def generates(self) -> bool:
        return self.module.can_generate()

    @property
    def is_encoder_decoder(self) -> bool:
        return getattr(self.module.config, "is_encoder_decoder", False)

    def _positions(self, *names: str) -> float:
        config = self.module.config
        config = config if self.is_encoder_decoder else config.get_text_config()
        found = (getattr(config, name, None) for name in (*names, "max_position_embeddings"))
        return next((each for each in found if isinstance(each, int) and each > 0), math.inf)

    @property
    def most_tokens(self) -> float:
        embeddings = getattr(self.module.base_model, "embeddings", None)
        # RoBERTa and MPNet number their positions from after the padding token's id.
        reserved = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
        most = self._positions("max_encoder_position_embeddings", "max_seq_len")
        return most - (0 if reserved is None else reserved + 1)

    @property
    def most_labels(self) -> float:
        return self._positions("max_target_positions", "max_decoder_position_embeddings")

    @property
    def last_position(self) -> float:
        is_rotary = getattr(self.module.config.get_text_config(), "rope_parameters", None)
        return math.inf if is_rotary else self.most_tokens

    @property
    def is_multilingual(self) -> bool:
        return getattr(getattr(self.module, "generation_config", None), "is_multilingual", False)

    @property
    def decoder_start_id(self) -> int | None:
        return getattr(self.module.config, "decoder_start_token_id", None)

    @property
    def class_names(self) -> list[str]:
        names = getattr(self.module.config, "id2label", None) or {}
        found = [str(names[number]) for number in sorted(names)]
        return [] if found[:1] == ["LABEL_0"] else found  # which are only placeholders

    @staticmethod
    def is_cache(value: Any) -> bool:
        return is_instance(value, "transformers.cache_utils", "Cache")

    @staticmethod
    def shortened(keywords: dict[str, Any]) -> dict[str, Any]:
        tables = {k: v for k, v in keywords.items() if isinstance(v, Tensor) and v.ndim > 1}
        if "input_ids" not in tables or not tables.keys() <= _TOKEN_TABLES:
            return keywords
        # Of rows that are padded on the left, the end has the text.
        mask = tables.get("attention_mask")
        is_left = mask is not None and not mask[:, 0].all()
        kept = slice(-_FEW_TOKENS, None) if is_left else slice(_FEW_TOKENS)
        return keywords | {key: table[:, kept] for key, table in tables.items()}

    def for_export(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any] | None:
        """An encoder-decoder model decodes by being given ever more of its own output."""
        if not (self.is_encoder_decoder and self.generates):
            return None
        named = inspect.signature(self.module.forward).bind_partial(*args).arguments | keywords
        named.pop("labels", None)
        if "decoder_input_ids" not in named and "decoder_inputs_embeds" not in named:
            rows = len(next(each for each in named.values() if isinstance(each, Tensor)))
            named["decoder_input_ids"] = torch.zeros(rows, 1, dtype=torch.int64)
        return named

    def description(self) -> dict[str, Any]:
        if not _is_stock(type(self.module)):  # a later release could not import its code
            return {}
        if getattr(self.module, "is_quantized", False):  # only loading makes such layers
            return {}
        configs = {n: getattr(self.module, n, None) for n in ("config", "generation_config")}
        found = {n: json.loads(c.to_json_string(use_diff=False)) for n, c in configs.items() if c}
        described = {"class": type(self.module).__name__, "configs": json.dumps(_safe(found))}
        if _is_stock(type(self.module.config)):
            described["config_class"] = type(self.module.config).__name__
        # Only eager attention caps its scores, or returns them.
        return {_KEY: described | {"is_eager": self.module.config._attn_implementation == "eager"}}

    def converted(self, stored: Mapping[str, Any]) -> Mapping[str, Any]:
        """Runs the loader of `from_pretrained`, which renames, fuses and transposes."""
        from transformers import conversion_mapping, core_model_loading, modeling_utils

        own = self.module.state_dict()
        is_plain = all(isinstance(each, Tensor) for each in (*own.values(), *stored.values()))
        if not is_plain or getattr(self.module, "is_quantized", False):
            return stored
        # In the file's types, what is only renamed is neither copied nor rounded.
        types = {name: each.dtype for name, each in stored.items() if each.is_floating_point()}
        renamed = {types[name] for name in types.keys() - own.keys()} or {torch.float32}
        widest = functools.reduce(torch.promote_types, renamed)
        shell = _shell(self.module, lambda name: types.get(name, widest))
        mapping = conversion_mapping.get_model_conversion_mapping(shell)
        config = modeling_utils.LoadStateDictConfig(weight_mapping=mapping)
        report, _ = core_model_loading.convert_and_load_state_dict_in_model(
            shell, dict(stored), config
        )
        absent = set(report.missing_keys)
        shell._adjust_missing_and_unexpected_keys(report)
        state = {name: each for name, each in shell.state_dict().items() if not each.is_meta}
        # Some tables are computed, and never saved. A weight tied to a loaded one is no such table.
        weights = self.module.state_dict(keep_vars=True)
        loaded = {id(weights[name]) for name in state}
        excused = absent - report.missing_keys | absent & set(shell._keys_to_ignore_on_save or ())
        state |= {name: own[name] for name in excused if id(weights[name]) not in loaded}
        # What did not fit is handed on by its shape alone, to be reported.
        misfits = dict.fromkeys(report.unexpected_keys, ())
        misfits |= {name: shape for name, shape, _ in report.mismatched_keys}
        return state | {name: torch.zeros(()).expand(shape) for name, shape in misfits.items()}


def _holds_experts(layer: nn.Module) -> bool:
    """Whether it is one of the library's own layers behind its interface for experts."""
    is_stock = type(layer).__module__.startswith("transformers.models.")
    return is_stock and _home(layer.forward) == "transformers.integrations.moe"


def _home(function: Any) -> str:
    return getattr(function, "__globals__", {}).get("__name__", "")


def _is_like_llamas(layer: nn.Module, attribute: str, kind: str) -> bool:
    """Whether its `forward` has the code of that class, as those of many families have."""
    own: Any = type(layer).forward
    is_stock = _home(own).startswith("transformers.models.") and hasattr(layer, attribute)
    if not (is_stock and getattr(layer.forward, "__func__", None) is own):
        return False
    model = getattr(importlib.import_module(_LLAMA), kind).forward
    code = operator.attrgetter("__code__.co_code", "__code__.co_names", "__code__.co_consts")
    return _home(model) == _LLAMA and code(own) == code(model)


def _rms_norm(layer: Any, x: Tensor) -> Tensor | None:
    weight = dict(layer.named_parameters(recurse=False)).get("weight")  # not a parametrization's
    return fused_layers.rms_norm(x, weight, layer.variance_epsilon)


def _gated_mlp(layer: Any, x: Tensor) -> Tensor | None:
    activation, code = layer.act_fn, getattr(layer.act_fn, "forward", None)
    name = _GATES.get(f"{_home(code)}.{getattr(code, '__qualname__', '')}")
    if not (name and low_rank.are_unobserved([activation])) or vars(activation).get("inplace"):
        return None
    gate, other = layer.gate_proj(x), layer.up_proj(x)
    product = fused_layers.gated(name, gate, other)
    return layer.down_proj(activation(gate) * other if product is None else product)


class TransformersLayers(Library):
    def faster_forward(self, layer: nn.Module) -> Forward | None:
        """Experts sort their tokens. Other layers are spelled out, and keep many tensors."""
        if _holds_experts(layer):
            return by_token(layer.forward)
        if _is_like_llamas(layer, "variance_epsilon", "LlamaRMSNorm"):
            return functools.partial(forward_by, _rms_norm, layer)
        if _is_like_llamas(layer, "gate_proj", "LlamaMLP"):
            return functools.partial(forward_by, _gated_mlp, layer)
        is_blooms = is_instance(layer, _BLOOM, "BloomGelu")
        if not (is_blooms or is_instance(layer, "transformers.activations", *_TANH_GELUS)):
            return None
        home = getattr(layer.forward, "__module__", None)
        is_unchanged = home in ("transformers.activations", _BLOOM)
        return functools.partial(functional.gelu, approximate="tanh") if is_unchanged else None

    def only_multiplies(self, layer: nn.Module) -> bool:
        return is_instance(layer, "transformers.pytorch_utils", "Conv1D")

    def initialise(self, layer: Any) -> bool:
        if not TransformersAdapter.claims(layer):
            return False
        for each in (*layer.modules(), *layer.parameters(), *layer.buffers()):
            vars(each).pop("_is_hf_initialized", None)  # or it would be passed over
        layer.initialize_weights()
        return True


def _exported(name: str, base: type, path: Path) -> Any:
    kind = getattr(sys.modules["transformers"], name, None)
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise ValueError(
            f"{path} holds a {name}, which this Transformers does not have. Build the module, and "
            "call load_model(path, module)."
        )
    return kind


def rebuilt_module(content: Mapping[str, Any], path: Path) -> nn.Module | None:
    """Makes the model that an archive describes, if it describes one."""
    if not (described := content.get(_KEY)):
        return None
    import transformers

    kind = _exported(described["class"], transformers.PreTrainedModel, path)
    config_class = kind.config_class
    if "config_class" in described:
        config_class = _exported(described["config_class"], transformers.PreTrainedConfig, path)
    configs = _safe(json.loads(described["configs"]))
    with tempfile.TemporaryDirectory() as folder:  # only the reader of files decodes infinities
        file = Path(folder, "config.json")
        file.write_text(json.dumps(configs["config"]))
        config = config_class.from_json_file(file)
    if described.get("is_eager"):
        config._attn_implementation = "eager"
    module = kind(config)
    if "generation_config" in configs:
        settings = configs["generation_config"]
        module.generation_config = transformers.GenerationConfig.from_dict(settings)
    return module.eval()


def names_a_download(attributes: Any) -> bool:
    """Whether a configuration with these attributes would fetch a kernel from the hub."""
    kernel = attributes.get("_attn_implementation_internal") if isinstance(attributes, dict) else ""
    return "/" in str(kernel)


def _without_text(collate: Callable[..., Any], rows: Sequence[Any]) -> Any:
    if isinstance(rows[0], Mapping):
        rows = [{k: v for k, v in row.items() if not isinstance(v, str)} for row in rows]
    return collate(rows)


def as_collator(collate: Any) -> Any:
    """Transformers' own collators fail on the columns of text that a tokenizer's `map` leaves.

    They have no common base, so the class that defines the call decides.
    """
    kinds = (kind for kind in type(collate).__mro__ if "__call__" in vars(kind))
    home = next(kinds, object).__module__
    is_theirs = home == "transformers.data.data_collator"
    return functools.partial(_without_text, collate) if is_theirs else collate
