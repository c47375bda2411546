"""Sees through PEFT's wrapper, and loads its files."""

import functools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from ipukeras.compiler_core import Forward, Library, forward_by, listed, low_rank
from ipukeras.integrations.base import Adapter, is_instance

_CONFIG, _WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
_IN_THE_CACHE = ("PREFIX_TUNING", "CARTRIDGE")
_LORA = "peft.tuners.lora.layer"
_PREFIX = "base_model.model."
# Any other setting counts as one that changes the outputs, as those of future methods may.
_WITHOUT_EFFECT = re.compile(
    r".*(dropout|name_or_path)|revision|auto_mapping|peft_version|inference_mode|task_type"
    r"|(target|exclude)_modules|modules_to_save|layers_(to_transform|pattern)"  # the names tell
    r"|prompt_tuning_init.*|tokenizer_kwargs|eva_config|total_step|tinit|tfinal|deltaT"
)
# Other ways to begin, such as PiSSA and OLoRA, also rewrite the base, which is not in the file.
_PLAIN_STARTS = (True, False, "gaussian", "orthogonal", "eva", "nora")


class PeftAdapter(Adapter):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.wrapped = module.get_base_model()
        config = module.active_peft_config
        # Prefix tuning puts its virtual tokens into the cache, where they have no logits.
        has_prompt = config.is_prompt_learning and config.peft_type not in _IN_THE_CACHE
        if has_prompt and config.task_type in ("CAUSAL_LM", "TOKEN_CLS"):
            self.added_positions = config.num_virtual_tokens

    @staticmethod
    def claims(module: nn.Module) -> bool:
        return is_instance(module, "peft.peft_model", "PeftModel")

    def has_base_in(self, folder: Path) -> bool:
        names = (config.base_model_name_or_path for config in self.module.peft_config.values())
        is_named = any(name and Path(name).resolve() == folder.resolve() for name in names)
        return is_named and (folder / "config.json").is_file()


class PeftLayers(Library):
    def faster_forward(self, layer: nn.Module) -> Forward | None:
        """LoRA calls four layers, and passes twice more over their result."""
        if (type(layer).__module__, type(layer).__name__) != (_LORA, "Linear"):
            return None
        function = getattr(layer.forward, "__func__", None)
        is_unchanged = getattr(function, "__globals__", {}).get("__name__") == _LORA
        return functools.partial(forward_by, _plain_lora, layer) if is_unchanged else None


def _plain_lora(layer: Any, x: Any) -> Any:
    """Returns None unless one adapter is at work, and is no variant like DoRA."""
    names = layer.active_adapters
    if len(names) != 1 or layer.disable_adapters or layer.merged:
        return None
    if (name := names[0]) not in layer.lora_A or name in layer.lora_variant:
        return None
    parts, dropout = (
        (layer.base_layer, layer.lora_A[name], layer.lora_B[name]),
        layer.lora_dropout[name],
    )
    is_dropout = type(dropout) is nn.Dropout and not dropout.inplace
    is_known = is_dropout or type(dropout) is nn.Identity
    if not (is_known and low_rank.are_unobserved((*parts, dropout))):
        return None
    share = dropout.p if is_dropout and dropout.training else 0.0
    return low_rank.linear(x, *parts, layer.scaling[name], share)


def goes_over_its_base(module: Any, folder: Path) -> bool:
    """Whether Transformers can put the adapter in `folder` over the base that `module` now has."""
    if not (folder / _CONFIG).is_file():
        return False
    config = module.peft_config.get("default") or module.peft_config[_active(module)]
    is_rewritten = any(map(_is_start, _settings(config)))  # and a reader would do that again
    return not (config.is_prompt_learning or is_rewritten)


def _is_start(setting: str) -> bool:
    return setting.startswith("init_") and setting.endswith("weights")


def _file_in(folder: Path) -> Path | None:
    return next((folder / name for name in _WEIGHTS if (folder / name).is_file()), None)


def _active(module: Any) -> str:
    """Transformers' `add_adapter` makes a model whose active adapters are told by a method."""
    active = module.active_adapters
    return (active() if callable(active) else active)[0]


def adapter_files(module: Any, path: Path) -> dict[str, Path]:
    """Returns the file for each of the module's adapters that `path` has, if it has any.

    PEFT puts the adapter "default" in the folder itself, and each other one in a subfolder.
    """
    if not (hasattr(module, "peft_config") and hasattr(module, "active_adapters")):
        if _file_in(path) and (path / "config.json").is_file():
            raise ValueError(
                f"{path} holds an adapter and its base, but the module has no adapter. Give it "
                "one, or save the folder with merge=True."
            )
        return {}
    folder = path if path.is_dir() else path.parent
    if path.is_dir():
        folders = {each.name: each for each in sorted(path.iterdir())} | {"default": path}
        files = {name: file for name, each in folders.items() if (file := _file_in(each))}
    else:
        files = {"default": path} if path.name in _WEIGHTS else {}
    if files.keys() == {"default"}:
        is_named = folder.name in module.peft_config
        return {folder.name if is_named else _active(module): files["default"]}
    named = {name: file for name, file in files.items() if name in module.peft_config}
    if files and not named:
        if len(files) > 1:
            raise ValueError(
                f"{path} holds the adapters {listed(files)}, but the module has "
                f"{listed(module.peft_config)}. Give the file of the one to load."
            )
        return {_active(module): files.popitem()[1]}
    return named


def lone_adapter(module: Any, stored: Mapping[str, Any]) -> str | None:
    """Returns the adapter that a file of any name is for, if it is in PEFT's naming."""
    has_prefix = all(name.startswith(("base_model.", "prompt_")) for name in stored)
    if not (has_prefix and PeftAdapter.claims(module)):
        return None
    return None if stored.keys() <= module.state_dict().keys() else _active(module)


def _settings(config: Any) -> dict[str, Any]:
    """As they would come back from a file."""
    items = config.to_dict().items()
    found = {name: sorted(value) if isinstance(value, set) else value for name, value in items}
    return {
        name: json.loads(json.dumps(value, default=str))
        for name, value in found.items()
        if not (_WITHOUT_EFFECT.fullmatch(name) or (_is_start(name) and value in _PLAIN_STARTS))
    }


def _require_bare_prompt(module: Any, name: str, file: Path) -> None:
    """Of a prompt that layers compute, PEFT stores only the result."""
    if not module.peft_config[name].is_prompt_learning:
        return
    if dict(module.prompt_encoder[name].named_children()).keys() - {"embedding"}:
        raise ValueError(
            f"{file} holds a finished prompt, but not the layers that compute the module's. Open "
            "it with PeftModel.from_pretrained. To train on from a file, use model.save."
        )


def require_same_adapter(module: Any, name: str, stored: Mapping[str, Any], file: Path) -> None:
    """Raises unless `stored` would give the module the outputs that it was saved with."""
    import peft

    def shapes(with_embeddings: bool) -> set[tuple[str, Any]]:
        own = peft.get_peft_model_state_dict(
            module, adapter_name=name, save_embedding_layers=with_embeddings
        )
        return {(key.removeprefix(_PREFIX), value.shape) for key, value in own.items()}

    _require_bare_prompt(module, name, file)
    theirs = {(key.removeprefix(_PREFIX), value.shape) for key, value in stored.items()}
    needed = shapes(False)
    misfits = needed - theirs | (set() if theirs <= needed else theirs - shapes(True))
    problems = sorted({".".join(key.split(".")[-3:]) for key, _ in misfits})
    if file.with_name(_CONFIG).is_file():
        then = _settings(peft.PeftConfig.from_pretrained(str(file.parent)))
        now = _settings(module.peft_config[name])
        problems += sorted(key for key in then | now if then.get(key) != now.get(key))
    if problems:
        raise ValueError(
            f"The adapter in {file} differs from the module's in {listed(problems)}. Make the "
            "module with the same settings, as PeftModel.from_pretrained does."
        )


def load_adapter(module: Any, name: str, stored: Mapping[str, Any]) -> None:
    import peft

    if not PeftAdapter.claims(module):
        stored = {key.removeprefix(_PREFIX): value for key, value in stored.items()}
    peft.set_peft_model_state_dict(module, dict(stored), name)
