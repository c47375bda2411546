"""Gives the site the files that the pages link to outside docs/."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]


def on_files(files: Any, config: Any) -> Any:
    for path in (ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("examples/*.py")):
        name = path.relative_to(ROOT).as_posix()
        files.append(File.generated(config, name, abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, **details: Any) -> str:
    return re.sub(r"\.\./(?=examples/|CHANGELOG)|(?<=\]\()docs/", "", markdown)
