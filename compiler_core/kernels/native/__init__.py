"""Our C++ routines. They are built for this processor when first needed, and kept on disk."""

import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

from ipukeras.compiler_core.kernels import autotune

_FLAGS = ("-O3", "-march=native", "-std=c++17", "-fopenmp", "-shared", "-fPIC")


@functools.cache
def library(name: str) -> ctypes.PyDLL | None:
    """`name`.cpp, or None where it cannot be built: each routine is only a faster way."""
    source = Path(__file__).with_name(f"{name}.cpp")
    text = source.read_bytes() + source.with_name("vector.h").read_bytes()
    digest = hashlib.sha256(text + autotune.identity().encode()).hexdigest()[:16]
    path = autotune.cache_folder() / f"{name}-{digest}.so"
    try:
        if path.is_file():
            return ctypes.PyDLL(str(path))
        with tempfile.TemporaryDirectory() as folder:
            built = Path(folder) / path.name
            command = [os.environ.get("CXX", "g++"), *_FLAGS, str(source), "-o", str(built)]
            subprocess.run(command, check=True, capture_output=True)
            autotune.write_to_cache(path, built.read_bytes())
            return ctypes.PyDLL(str(built))
    except (OSError, subprocess.CalledProcessError):
        return None


def call(name: str, function: str, *arguments: int) -> int:
    """Every argument, an address or a count, is passed as 64 bits."""
    if (found := library(name)) is None:
        raise RuntimeError(f"{name}.cpp cannot be built here. Install g++, or set CXX.")
    return int(getattr(found, function)(*map(ctypes.c_int64, arguments)))
