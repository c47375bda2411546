"""What Transformers and PEFT read and write: configurations, folders and adapters."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from ipukeras.compiler_core import disk, listed
from ipukeras.engine.state import ModelState

_RECORD = "ipukeras.json"  # in a folder: the files that we wrote, and the score
# These could name a path of this machine, or have Transformers fetch and run code.
_UNSAFE = ("name_or_path", "auto_map", "implementation", "quantization_config", "custom_generate")
_INDEX = "model.safetensors.index.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "model.safetensors", _INDEX)
_SCALING = ("peft_type", "r", "lora_alpha", "use_rslora", "use_dora", "alpha_pattern")


def _safe(config: Any) -> Any:
    if not isinstance(config, Mapping):
        return config
    return {k: _safe(v) for k, v in config.items() if not any(w in str(k) for w in _UNSAFE)}


def describe(module: Any) -> dict[str, str] | None:
    """Of one of Transformers' own classes, whose code a later release can import."""
    if not type(module).__module__.startswith("transformers.models."):
        return None
    configs = {name: getattr(module, name, None) for name in ("config", "generation_config")}
    found = {n: json.loads(c.to_json_string(use_diff=False)) for n, c in configs.items() if c}
    return {"class": type(module).__name__, "configs": json.dumps(_safe(found))}


def rebuild(described: Mapping[str, str], path: Path) -> nn.Module:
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
        module.generation_config = transformers.GenerationConfig.from_dict(
            configs["generation_config"]
        )
    return module.eval()


def _record(folder: Path) -> dict[str, Any]:
    try:
        return json.loads((folder / _RECORD).read_bytes())
    except (OSError, ValueError):
        return {"files": [], "score": None}


def score_in(folder: Path) -> Any:
    return _record(folder)["score"]


def _delete(folder: Path, names: Any) -> None:
    for name in names:
        if (file := folder / name).resolve().is_relative_to(folder.resolve()):
            file.unlink(missing_ok=True)


def remove_folder(folder: Path) -> None:
    _delete(folder, [*_record(folder)["files"], _RECORD])
    if folder.is_dir() and not any(folder.iterdir()):
        folder.rmdir()


def require_savable(module: nn.Module, folder: Path) -> None:
    if not hasattr(module, "save_pretrained"):
        raise TypeError(
            f"A {type(module).__name__} has no save_pretrained, as Transformers' and PEFT's "
            "models do. Use save or save_weights."
        )
    ours = _record(folder)["files"]
    theirs = [
        f.name for pattern in ("*model*.safetensors", "*model*.bin") for f in folder.glob(pattern)
    ]
    if theirs := [name for name in theirs if name not in ours]:
        raise FileExistsError(
            f"{folder} holds {listed(theirs)}, which ipukeras did not write. Choose another folder."
        )


def save_folder(model: ModelState, folder: Path) -> None:
    """Each file is replaced whole. The record comes first, so that a kill leaves none unlisted."""
    require_savable(model.module, folder)
    disk.require_writable_folder(folder)
    model.synchronise()
    earlier = _record(folder)

    def note(files: Any, score: Any) -> None:
        disk.write_text(folder / _RECORD, json.dumps({"files": sorted(files), "score": score}))

    with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as aside, disk.naming(folder):
        with model.modes.caches.on():
            model.module.save_pretrained(aside)  # type: ignore[operator]
        made = {f.relative_to(aside).as_posix(): f for f in Path(aside).rglob("*") if f.is_file()}
        if (folder / "README.md").exists() and "README.md" not in earlier["files"]:
            made.pop("README.md", None)  # the user's own card
        note({*earlier["files"], *made}, earlier["score"])
        for name, file in made.items():
            with disk.replacing(folder / name) as draft:
                file.replace(draft)
    _delete(folder, set(earlier["files"]) - made.keys())
    note(made, model.score)


def weights_file(path: Path) -> Path:
    """In a folder of `save_pretrained`. Any other path stands for itself."""
    return next(
        (path / name for name in _WEIGHTS if path.is_dir() and (path / name).exists()), path
    )


def pieces_of(path: Path) -> list[Path]:
    """Transformers writes a large model as several files and an index."""
    if path.name != _INDEX:
        return [path]
    return [
        path.with_name(n) for n in sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
    ]


def is_adapter(module: nn.Module, stored: Mapping[str, Any]) -> bool:
    """PEFT leaves the adapter's name out of the names in its files."""
    is_peft = type(module).__module__.startswith("peft.")
    has_prefix = all(name.startswith(("base_model.", "prompt_")) for name in stored)
    return is_peft and has_prefix and not stored.keys() <= module.state_dict().keys()


def load_adapter(module: Any, stored: Mapping[str, Any], path: Path) -> None:
    import peft

    adapter = module.active_adapter
    has_embeddings = any(".base_layer." in n or n in module.state_dict() for n in stored)
    own = peft.get_peft_model_state_dict(
        module, adapter_name=adapter, save_embedding_layers=has_embeddings
    )
    shapes = [{(n, tuple(value.shape)) for n, value in each.items()} for each in (own, stored)]
    problems = sorted({".".join(name.split(".")[-3:]) for name, _ in shapes[0] ^ shapes[1]})
    if (file := path.with_name("adapter_config.json")).exists():
        theirs, ours = json.loads(file.read_bytes()), module.peft_config[adapter].to_dict()
        problems += [name for name in _SCALING if name in theirs and theirs[name] != ours.get(name)]
    if problems:
        raise ValueError(f"The adapter in {path} differs from the module's in {listed(problems)}.")
    peft.set_peft_model_state_dict(module, dict(stored), adapter)
