"""Tells the Python modules that keep nothing of a run from all others."""

import functools
import sys


@functools.cache
def is_framework(name: str | None) -> bool:
    """Returns whether the module is a part of Python itself, torch, NumPy or ipukeras."""
    package = str(name).partition(".")[0]
    return package in {"torch", "numpy", "ipukeras", *sys.stdlib_module_names} - {"__main__"}
