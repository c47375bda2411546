"""Our C++ routines. They are built for this processor when first needed, and kept on disk."""

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

from ipukeras.compiler_core.kernels import cache

_FLAGS = ("-O3", "-march=native", "-std=c++17", "-fopenmp", "-shared", "-fPIC")


@functools.cache
def library(name: str) -> ctypes.PyDLL | None:
    """`name`.cpp, or None where it cannot be built: each routine is only a faster way."""
    source = Path(__file__).with_name(f"{name}.cpp")
    text = source.read_bytes() + source.with_name("vector.h").read_bytes()
    entry = cache.Entry(text + repr(_FLAGS).encode())
    try:
        # What is loaded is a private copy of bytes that have been checked.
        with tempfile.TemporaryDirectory() as folder:
            built = Path(folder) / f"{name}-{entry.name}.so"
            if (binary := entry.read()) is not None:
                built.write_bytes(binary)
            else:
                command = [os.environ.get("CXX", "g++"), *_FLAGS, str(source), "-o", str(built)]
                subprocess.run(command, check=True, capture_output=True)
                entry.write(built.read_bytes())
            return ctypes.PyDLL(str(built))
    except (OSError, subprocess.CalledProcessError):
        return None


def call(name: str, function: str, *arguments: int) -> int:
    """Every argument, an address or a count, is passed as 64 bits."""
    if (found := library(name)) is None:
        raise RuntimeError(f"{name}.cpp cannot be built here. Install g++, or set CXX.")
    return int(getattr(found, function)(*map(ctypes.c_int64, arguments)))
