"""The bounds that we declare are the versions that we test."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]


def lower_bounds(lines):
    return {
        canonicalize_name(requirement.name): Version(bound.version)
        for requirement in map(Requirement, lines)
        for bound in requirement.specifier
        if bound.operator in (">=", "==")
    }


def test_every_dependency_is_pinned_at_its_lower_bound():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    declared = [*project["dependencies"], *extras["onnx"], *extras["examples"]]
    lines = (ROOT / "lowest-versions.txt").read_text().splitlines()
    pins = lower_bounds(line for line in lines if not line.startswith("#"))
    assert lower_bounds(declared) == pins
    assert len(pins) == len(declared)
