"""What the models, layers, collators and folders of Transformers need."""

import functools
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from ipukeras.compiler_core import Forward, Library
from ipukeras.integrations.base import Adapter, is_instance

_KEY = "transformers"  # of a model's description in an archive
# These could name a path of this machine, or have Transformers fetch and run code.
_UNSAFE = ("name_or_path", "auto_map", "implementation", "quantization_config", "custom_generate")
_INDEX = "model.safetensors.index.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "model.safetensors", _INDEX)
_TANH_GELUS = ("NewGELUActivation", "AccurateGELUActivation", "FastGELUActivation")
_TOKEN_TABLES = {"input_ids", "attention_mask", "token_type_ids", "labels"}
_FEW_TOKENS = 16


def _is_stock(kind: type) -> bool:
    """Whether Transformers itself exports this class, as it does not a subclass of the user's."""
    return getattr(sys.modules["transformers"], kind.__name__, None) is kind


def _safe(config: Any) -> Any:
    if not isinstance(config, Mapping):
        return config
    return {k: _safe(v) for k, v in config.items() if not any(w in str(k) for w in _UNSAFE)}


class TransformersAdapter(Adapter):
    is_pretrained = True

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        config, kinds = module.config, type(module).__mro__
        self.has_stock_forward = _is_stock(next(each for each in kinds if "forward" in vars(each)))
        self.has_binary_labels = getattr(config, "problem_type", "") == "multi_label_classification"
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
        if getattr(self.module.config, "is_encoder_decoder", False):
            return False
        return not self.has_stock_forward or self.has_vocabulary_head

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

    def description(self) -> dict[str, Any]:
        if not _is_stock(type(self.module)):  # a later release could not import its code
            return {}
        configs = {n: getattr(self.module, n, None) for n in ("config", "generation_config")}
        found = {n: json.loads(c.to_json_string(use_diff=False)) for n, c in configs.items() if c}
        return {_KEY: {"class": type(self.module).__name__, "configs": json.dumps(_safe(found))}}


class TransformersLayers(Library):
    def faster_forward(self, layer: nn.Module) -> Forward | None:
        """These activations are spelled out in operators, each of which keeps a tensor."""
        if not is_instance(layer, "transformers.activations", *_TANH_GELUS):
            return None
        is_unchanged = getattr(layer.forward, "__module__", None) == "transformers.activations"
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


def rebuilt_module(content: Mapping[str, Any], path: Path) -> nn.Module | None:
    """Makes the model that an archive describes, if it describes one."""
    if not (described := content.get(_KEY)):
        return None
    import transformers

    kind = getattr(transformers, described["class"], None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise ValueError(
            f"{path} holds a {described['class']}, which this Transformers does not have. Build "
            "the module, and call load_model(path, module)."
        )
    configs = _safe(json.loads(described["configs"]))
    module: Any = kind(kind.config_class.from_dict(configs["config"]))  # type: ignore[attr-defined]
    if "generation_config" in configs:
        settings = configs["generation_config"]
        module.generation_config = transformers.GenerationConfig.from_dict(settings)
    return module.eval()


def names_a_download(attributes: Any) -> bool:
    """Whether a configuration with these attributes would fetch a kernel from the hub."""
    kernel = attributes.get("_attn_implementation_internal") if isinstance(attributes, dict) else ""
    return "/" in str(kernel)


def weights_files(path: Path) -> list[Path]:
    """Returns the files of weights in a folder of `save_pretrained`, or else `path` itself."""
    if path.is_dir():
        path = next((path / name for name in _WEIGHTS if (path / name).exists()), path)
    if path.name != _INDEX:
        return [path]
    shards = set(json.loads(path.read_bytes())["weight_map"].values())
    return [path.with_name(name) for name in sorted(shards)]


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
