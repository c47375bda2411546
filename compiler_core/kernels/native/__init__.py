"""Our C++ routines. They are built for this processor when first needed, and kept on disk."""

import concurrent.futures
import ctypes
import functools
import os
import shlex
import shutil
import subprocess
import threading
from pathlib import Path

import torch

from ipukeras.compiler_core.kernels import builds, cache
from ipukeras.compiler_core.utils import log

_FLAGS = ("-O3", "-march=native", "-std=c++17", "-fopenmp", "-shared", "-fPIC")
_TORCH = Path(torch.__file__).parent
_OWN_FLAGS = {
    "heap": (
        *("-std=c++20", f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"),
        *(f"-I{_TORCH / 'include'}", f"-L{_TORCH / 'lib'}", "-lc10"),
    )
}
_libraries: dict[str, ctypes.PyDLL | None] = {}
_cut_short: set[str] = set()
_lock = threading.Lock()


def _compiler() -> list[str]:
    """`CXX` is a path, which may have spaces, or a command such as "ccache g++"."""
    given = os.environ.get("CXX", "").strip() or "g++"
    return [given] if shutil.which(given) else shlex.split(given)


def _load(name: str, folder: Path) -> ctypes.PyDLL:
    """What is loaded is a private copy of bytes that have been checked."""
    source = Path(__file__).with_name(f"{name}.cpp")
    text = b"".join(map(Path.read_bytes, [source, *sorted(source.parent.glob("*.h"))]))
    own_flags = _OWN_FLAGS.get(name, ())
    entry = cache.Entry(text + repr((*_FLAGS, *own_flags)).encode())
    built = folder / f"{name}-{entry.name}.so"
    if (binary := entry.read()) is not None:
        built.write_bytes(binary)
        return ctypes.PyDLL(str(built))
    subprocess.run(
        [*_compiler(), *_FLAGS, str(source), *own_flags, "-o", str(built)],
        env=os.environ | {"TMPDIR": str(folder), "LC_ALL": "C"},
        check=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    loaded = ctypes.PyDLL(str(built))
    entry.write(built.read_bytes())
    return loaded


def _note_failure(name: str, error: Exception) -> None:
    if builds.is_accident(error):
        _cut_short.add(name)
    output = getattr(error, "output", b"").decode(errors="replace").strip()
    log.logger.debug(f"{name}.cpp cannot be built\n{output}", exc_info=error)
    if name == "heap":  # which needs a newer compiler than the kernels, and changes no result
        return
    reasons = [line for line in output.splitlines() if "error" in line] or [output or error]
    log.say_once(
        "no kernels",
        f"running without ipukeras's CPU kernels, so more slowly and with other rounding "
        f"({reasons[0]}). They need g++, or a C++ compiler in CXX, and room in TMPDIR",
    )


def library(name: str) -> ctypes.PyDLL | None:
    """`name`.cpp, or None where it cannot be built: each routine is only a faster way."""
    if name not in _libraries:
        prepare(name)
    return _libraries.get(name)


def _build(name: str) -> None:
    try:
        _libraries[name] = builds.in_scratch_folder(functools.partial(_load, name))
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        _libraries[name] = None
        _note_failure(name, error)


def prepare(*names: str) -> None:
    """Builds those that are missing side by side."""
    with _lock:
        missing = [name for name in names if name not in _libraries]
        if len(missing) == 1:
            _build(*missing)
        elif missing:
            with concurrent.futures.ThreadPoolExecutor() as pool:
                list(pool.map(_build, missing))


def forget_accidents() -> None:
    """Lets the builds that were cut short start again, when their routines are next needed."""
    with _lock:
        while _cut_short:
            del _libraries[_cut_short.pop()]


def call(name: str, function: str, *arguments: int) -> int:
    """Every argument, an address or a count, is passed as 64 bits."""
    if (found := library(name)) is None:
        raise RuntimeError(f"{name}.cpp cannot be built here. Install g++, or set CXX.")
    return int(getattr(found, function)(*map(ctypes.c_int64, arguments)))
