"""Finds and reads pretrained weights: a file, a folder or a model on the hub."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ipukeras.saving import formats, state_dicts

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin", "model.pt")
_WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")

PathOrHubId = str | os.PathLike[str]


def local_path(source: PathOrHubId) -> Path | None:
    """Returns `source` as a path that exists, or None for a hub id. Anything else raises."""
    path = Path(source).expanduser()
    if os.fspath(source) and path.exists():
        return path
    if (
        not isinstance(source, str)
        or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source)
        or path.suffix.lower() in _WEIGHT_SUFFIXES
    ):
        raise FileNotFoundError(
            f"weights={os.fspath(source)!r} is no file or folder, nor a hub id (owner/name)."
        )
    return None


@contextlib.contextmanager
def hub_errors(source: PathOrHubId) -> Iterator[None]:
    """Turns a failed download of `source` into one message that says how to do without the hub."""
    from huggingface_hub import errors

    remote = local_path(source) is None
    try:
        yield
    except (OSError, errors.HTTPError, errors.HFValidationError, errors.XetDownloadError) as error:
        if not remote:
            raise
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(". ")
        raise OSError(
            f"Could not get {os.fspath(source)!r} from the model hub, and it is no local file or "
            f"folder ({reason}). Check the name. Without access to the hub, run "
            f"`hf download {source} --local-dir FOLDER` elsewhere and give that local folder as "
            "the weights (--weights FOLDER)."
        ) from error


def find_file(source: PathOrHubId, names: Sequence[str]) -> Path | None:
    """Finds the first of `names` that the folder or hub model `source` has."""
    if folder := local_path(source):
        return next((folder / name for name in names if (folder / name).is_file()), None)
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

    with hub_errors(source):
        offline = None
        for name in names:
            try:
                return Path(hf_hub_download(os.fspath(source), name))
            except RemoteEntryNotFoundError:
                continue
            except LocalEntryNotFoundError as error:  # the cache may yet have a later name
                offline = offline or error
        if offline and all(try_to_load_from_cache(os.fspath(source), n) is None for n in names):
            raise offline
    return None


def find_weights(source: PathOrHubId) -> Path:
    """Finds the weights file that `source` names or holds, downloaded if need be."""
    path = local_path(source)
    if path and path.is_file():
        return path
    if found := find_file(source, WEIGHT_FILES):
        return found
    others = [f for f in path.glob("[!.]*") if f.suffix.lower() in _WEIGHT_SUFFIXES] if path else []
    if len(others) == 1:
        return others[0]
    raise FileNotFoundError(
        f"weights={os.fspath(source)!r} holds none of {', '.join(WEIGHT_FILES)}; "
        "give the weights file itself."
    )


class Checkpoint(NamedTuple):
    """Holds a file's tensors. `config` is empty unless an application saved the file."""

    file: Path
    state: dict[str, Tensor]
    config: dict[str, Any]


def read_checkpoint(source: PathOrHubId, application: str) -> Checkpoint:
    """Reads a safetensors or `torch.save` file for `application`. No code in the file is run."""
    file = find_weights(source)
    content = formats.read(file)
    state = state_dicts.unwrapped(content, file)
    saved = content.get("application")
    if not isinstance(saved, Mapping):
        return Checkpoint(file, state, {})
    if (name := saved.get("name")) != application:
        raise ValueError(
            f"{file} holds a {name} model; use `ipukeras {name}`, not `{application}`."
        )
    return Checkpoint(file, state, dict(saved["config"]))


def read_settings(source: PathOrHubId, name: str) -> dict[str, Any]:
    """Reads a JSON file of the folder or hub model. The result is empty if there is none."""
    file = find_file(source, [name])
    try:
        return dict(json.loads(file.read_bytes())) if file else {}
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{file} is not a JSON object: {error}.") from error
