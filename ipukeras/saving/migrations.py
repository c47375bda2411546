"""Brings the contents of an archive from an earlier format version up to the present one."""

from typing import Any

VERSION = 2


def _from_version_1(content: dict[str, Any]) -> None:
    if progress := content.get("progress"):
        # The JIT's state named shapes by hashes of class paths. Without it, the JIT starts afresh.
        runner = progress["runner"]
        for state in (runner, *runner.get("grid", {}).get("choices", {}).values()):
            state.pop("tiers", None)


_STEPS = {1: _from_version_1}


def migrate(content: dict[str, Any]) -> None:
    for version in range(int(content["format_version"]), VERSION):
        _STEPS[version](content)
    content["format_version"] = VERSION
