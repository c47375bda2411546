"""Serves `import poptorch` and `import popart`, submodules included, from ipukeras."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

_PACKAGES = ("poptorch", "popart")
_SHIMS = str(Path(__file__).with_name("shims"))


class _Aliases(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] in _PACKAGES and importlib.util.find_spec(f"ipukeras.{name}"):
            return importlib.machinery.ModuleSpec(name, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        # The very same module under both names: a second copy would have classes of its own.
        sys.modules[module.__name__] = importlib.import_module(f"ipukeras.{module.__name__}")


def install() -> None:
    """Serves the names in this process."""
    if not any(isinstance(finder, _Aliases) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Aliases())


def install_for_children() -> None:
    """Serves the names in every Python process that this one starts."""
    sys.path.append(_SHIMS)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_SHIMS, os.environ.get("PYTHONPATH")]))
