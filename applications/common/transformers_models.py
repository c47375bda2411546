"""Loading Transformers' models quietly, and storing their settings safely."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import transformers

from ipukeras.applications.common.weights import Source

# Through these a stored configuration could name code or other files to load.
_UNSAFE_KEY_ENDS = ("auto_map", "_implementation", "_file", "_files", "_path", "_internal")


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Without Transformers' progress bars and its table of the head's new weights."""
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


@contextlib.contextmanager
def damage_named(source: Source) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except SafetensorError as error:
        raise ValueError(
            f"The weights in {source} are damaged ({error}); copy them again."
        ) from None


def safe(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not key.endswith(_UNSAFE_KEY_ENDS)}


def stored_config(config: Any) -> dict[str, Any]:
    return safe(json.loads(config.to_json_string(use_diff=False)))


def named_classes(shape: Any) -> list[str]:
    names = [str(shape.id2label[index]) for index in sorted(shape.id2label)]
    return [] if all(name.startswith("LABEL_") for name in names) else names
