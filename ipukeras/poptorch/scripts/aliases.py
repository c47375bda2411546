"""Serves `import poptorch`, `popart`, `popdist` and `horovod`, with submodules, from ipukeras."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

HOMES = {name: f"ipukeras.{name}" for name in ("poptorch", "popart")}
HOMES |= {name: f"{__package__}.{name}" for name in ("popdist", "horovod")}
_SHIMS = str(Path(__file__).with_name("shims"))


def _home(name: str) -> str:
    package, dot, rest = name.partition(".")
    return HOMES[package] + dot + rest


class _Aliases(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] in HOMES and importlib.util.find_spec(_home(name)):
            return importlib.machinery.ModuleSpec(name, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        serve(module.__name__)


def serve(name: str) -> None:
    """Puts our module under that name too. A second copy of it would have classes of its own."""
    install()
    sys.modules[name] = importlib.import_module(_home(name))


def install() -> None:
    """Serves the names in this process."""
    if not any(isinstance(finder, _Aliases) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Aliases())


def install_for_children() -> None:
    """Serves the names in every Python process that this one starts."""
    sys.path.append(_SHIMS)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_SHIMS, os.environ.get("PYTHONPATH")]))
