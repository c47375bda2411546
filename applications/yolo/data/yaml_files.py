"""Finds and reads the YAML file that describes a YOLO data set."""

import re
from pathlib import Path
from typing import Any

import yaml

from ipukeras.applications.common import limits
from ipukeras.applications.common.files import decode_file
from ipukeras.applications.common.splits import split_named
from ipukeras.applications.yolo.data.folders import Folders

_USUAL_STEMS = ("data", "dataset")


class _Loader(getattr(yaml, "CBaseLoader", yaml.BaseLoader)):  # type: ignore[misc]
    """Keeps every value as text, since a class may be called "no" or "007"."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[str, Any]:
        mapping = super().construct_mapping(node, deep)
        for key, value in node.value:
            given, kept = self.construct_object(value), mapping[key.value]
            # Lists are not compared, which would unfold their aliases.
            if given is not kept and not (isinstance(given, str) and given == kept):
                line = key.start_mark.line + 1
                raise yaml.YAMLError(f"line {line}: the key {key.value!r:.60} appears twice.")
        return mapping


def read_config(file: Path, encoding: str | None) -> dict[str, Any]:
    # What is pasted from a web page has no-break spaces, and may have its code fence.
    text = decode_file(file, encoding, limits.YAML_BYTES).replace("\xa0", " ")
    text = re.sub(r"(?m)^```\w*", "", text)
    try:
        # The loader recurses in C, so the depth must be known first.
        depth = aliases = 0
        for event in yaml.parse(text, _Loader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            aliases += isinstance(event, yaml.AliasEvent)
            limits.NESTING.check(depth, file)
            limits.YAML_ALIASES.check(aliases, file)
        config = yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError, UnicodeError) as error:
        raise ValueError(f"{file} is not valid YAML: {error}") from None
    if config is None:
        raise ValueError(f"{file} is empty; remove it, or give it `train`, `val` and `names`.")
    return {key.lower(): value for key, value in config.items()} if isinstance(config, dict) else {}


def _top_keys(file: Path, encoding: str | None) -> set[str]:
    """Names the keys of a file, which may be another program's, and in no form that we read."""
    try:
        return set(read_config(file, encoding))
    except ValueError:
        if file.stem.lower() in _USUAL_STEMS:
            raise
    with file.open("rb") as stream:
        start = stream.read(limits.LABEL_FILE_BYTES.most).replace(b"\0", b"").lower()
    return set(re.findall(r"""(?m)^["']?(\w+)["']? *:""", start.decode("ascii", "ignore")))


def find_config(root: Path, folders: Folders) -> Path | None:
    """Finds the file that has `names`. Of several, only those that also have splits count."""
    files = folders.with_suffix(root, ".yaml", ".yml")
    keys = {file: _top_keys(file, folders.encoding) for file in files}
    files = [file for file in files if "names" in keys[file]]
    files = [file for file in files if any(map(split_named, keys[file]))] or files
    if len(files) > 1:
        choices = ", ".join(file.name for file in files)
        raise ValueError(f"{root} describes several data sets ({choices}); give one of the files.")
    return files[0] if files else None
