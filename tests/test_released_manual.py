"""A program that follows the released manual keeps working."""

import subprocess
from pathlib import Path

import pytest

from tests.support.manual import run_examples

RELEASE = "1741afc"
pytestmark = pytest.mark.slow


def git(*words):
    run = {"capture_output": True, "check": True, "encoding": "utf-8"}
    return subprocess.run(["git", *words], cwd=Path(__file__).parents[1], **run).stdout


def pages_with_examples():
    try:
        found = git("grep", "-l", "-F", "```python", RELEASE, "--", "README.md", "docs/*.md")
    except (OSError, subprocess.CalledProcessError):
        reason = f"needs git, and a clone that has the commit {RELEASE}"
        return [pytest.param(None, marks=pytest.mark.skip(reason))]
    return found.splitlines()  # each as COMMIT:PATH


@pytest.mark.parametrize("page", pages_with_examples())
def test_the_released_examples_run(page, tmp_path, monkeypatch, hub_model):
    run_examples(git("show", page), page, tmp_path, monkeypatch, hub_model)
