"""Finds the weights in a folder that is laid out as on the model hub.

Transformers, diffusers and timm all write such folders.
"""

from pathlib import Path

from ipukeras.compiler_core import listed

_STEMS = ("model", "diffusion_pytorch_model", "pytorch_model")


def _weights_in(folder: Path) -> list[Path]:
    for stem in _STEMS:
        for suffix in ("safetensors", "bin"):
            for name in (f"{stem}.{suffix}", f"{stem}.{suffix}.index.json"):
                if (folder / name).is_file():
                    return [folder / name]
    # Only variants are left, such as "fp16". The shards of one are named by its index.
    patterns = [f"{stem}.{form}" for stem in _STEMS for form in ("*.index.*.json", "*.safetensors")]
    return [file for each in patterns for file in folder.glob(each) if "-of-" not in file.name]


def is_in_folder(path: Path) -> bool:
    """Whether `path` is such a folder, or the weights of one."""
    return path.is_dir() or path in _weights_in(path.parent)


def weights_files(path: Path) -> list[Path]:
    """Returns the files of weights that a folder or an index stands for, or else `path` itself."""
    if path.is_dir():
        if len(found := _weights_in(path)) != 1:
            held = listed(sorted(each.name for each in found or path.iterdir())) or "nothing"
            raise IsADirectoryError(
                f"{path} is a folder, and holds {held}. Give the file of the weights itself."
            )
        path = found[0]
    if path.suffix != ".json" or ".index" not in path.suffixes:
        return [path]
    from transformers.utils.hub import get_checkpoint_shard_files

    try:
        return list(map(Path, get_checkpoint_shard_files(str(path.parent), str(path))[0]))
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not a sound index of shards: {error!r}.") from error
