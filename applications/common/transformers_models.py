"""Loads Transformers' models quietly, and stores their settings safely."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from ipukeras import integrations
from ipukeras.applications.common.weights import PathOrHubId, hub_errors, local_path


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hides Transformers' progress bars and its table of the head's new weights."""
    logging = transformers.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def from_pretrained(kind: Any, source: PathOrHubId, **options: Any) -> tuple[Any, list[str]]:
    """Loads a model in float32. Also returns the names of the weights that it was not given."""
    location = None if "state_dict" in options else folder_or_id(source)
    options |= {"dtype": torch.float32, "output_loading_info": True, "trust_remote_code": False}
    try:
        with hub_errors(source), quiet():
            model, report = kind.from_pretrained(location, **options)
    except SafetensorError as error:
        raise ValueError(
            f"The weights in {source} are damaged ({error}); copy them again."
        ) from None
    misshapen = [entry[0] for entry in report["mismatched_keys"]]
    return model, sorted({*report["missing_keys"], *misshapen})


def folder_or_id(source: PathOrHubId) -> str:
    path = local_path(source)
    if path and path.is_file():
        path = path.parent
    return os.fspath(path or source)


def stored_config(config: Any) -> dict[str, Any]:
    return integrations.safe_settings(json.loads(config.to_json_string(use_diff=False)))
