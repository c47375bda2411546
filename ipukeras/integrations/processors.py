"""Stores a tokenizer or processor of Transformers as plain data, and makes it again."""

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ipukeras.compiler_core import warn
from ipukeras.integrations.base import is_instance

Files = Mapping[str, str | bytes]
# A whole processor comes before its parts.
_KINDS = (
    ("transformers.processing_utils", "ProcessorMixin"),
    ("transformers.tokenization_utils_base", "PreTrainedTokenizerBase"),
    ("transformers.feature_extraction_utils", "FeatureExtractionMixin"),
    ("transformers.image_processing_base", "ImageProcessingMixin"),
)
# Through these a stored configuration could name code or other files to load.
_UNSAFE_KEY_ENDS = ("auto_map", "_implementation", "_file", "_files", "_path", "_internal")
_DATA_FILE = re.compile(r"(\w+/)?\w[\w .-]*\.(json|jinja|txt|model|spm|codes|tokenizer)")


def safe_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not key.endswith(_UNSAFE_KEY_ENDS)}


def _without_paths(settings: Mapping[str, Any]) -> dict[str, Any]:
    items = safe_settings(settings).items()
    return {k: v for k, v in items if not (isinstance(v, str) and "/" in v and os.path.isfile(v))}


def _cleaned(name: str, data: bytes) -> bytes:
    is_settings = name.endswith(("config.json", "special_tokens_map.json"))
    return (
        json.dumps(json.loads(data, object_hook=_without_paths)).encode() if is_settings else data
    )


def processor_in(collate: Any) -> Any:
    """Returns the tokenizer or processor that a collator holds, if any."""
    held = [getattr(collate, "__self__", None), *getattr(collate, "__dict__", {}).values()]
    held += [*getattr(collate, "args", ()), *getattr(collate, "keywords", {}).values()]
    return next((each for kind in _KINDS for each in held if is_instance(each, *kind)), None)


def processor_files(processor: Any) -> Files:
    """Returns what its `save_pretrained` writes, without paths or code."""
    with tempfile.TemporaryDirectory() as folder:
        processor.save_pretrained(folder)
        files = {file.relative_to(folder).as_posix(): file for file in Path(folder).rglob("*")}
        found = {
            n: _cleaned(n, f.read_bytes()) for n, f in files.items() if _DATA_FILE.fullmatch(n)
        }
    return {n: found[n].decode() if n.endswith(".json") else found[n] for n in sorted(found)}


@contextlib.contextmanager
def unpacked(files: Files) -> Iterator[str]:
    """Yields a folder with these files. They are cleaned again, since anyone may have made them."""
    with tempfile.TemporaryDirectory() as folder:
        for name in filter(_DATA_FILE.fullmatch, files):
            data, file = files[name], Path(folder, name)
            file.parent.mkdir(exist_ok=True)
            file.write_bytes(_cleaned(name, data.encode() if isinstance(data, str) else data))
        yield folder


def stored_processor(processor: Any) -> dict[str, Any]:
    return {"class": type(processor).__name__, "files": processor_files(processor)}


def rebuilt_processor(stored: Mapping[str, Any], path: Path) -> Any:
    """Returns None for one of a class that does not come with Transformers."""
    import transformers

    kind: Any = getattr(transformers, stored["class"], None)
    bases = tuple(getattr(transformers, name) for _, name in _KINDS)
    if not (isinstance(kind, type) and issubclass(kind, bases)):
        warn(
            f"The processor in {path} is a {stored['class']}, and files hold no code. To use it, "
            "call load_model(path, ik.Model(module, processor))."
        )
        return None
    with unpacked(stored["files"]) as folder:
        options = {"local_files_only": True, "trust_remote_code": False}
        return kind.from_pretrained(folder, **options)  # type: ignore[attr-defined]
