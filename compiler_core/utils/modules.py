"""Tells the user's own Python modules from installed ones."""

import functools
import sys


@functools.cache
def is_framework(name: str | None) -> bool:
    """Python itself, torch, NumPy or ipukeras."""
    package = str(name).partition(".")[0]
    return package in {"torch", "numpy", "ipukeras", *sys.stdlib_module_names} - {"__main__"}


@functools.cache
def is_users(name: str) -> bool:
    file = getattr(sys.modules.get(str(name).partition(".")[0]), "__file__", None) or ""
    is_installed = name != "__main__" and ("site-packages" in file or "dist-packages" in file)
    return not (is_framework(name) or is_installed)
