"""Which kernels suit this machine, from short measurements that are kept on disk."""

import contextlib
import functools
import hashlib
import json
import os
import platform
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ipukeras.compiler_core import torch_private


def cache_folder(chosen: str | None = None) -> Path:
    if chosen := chosen or os.environ.get("IPUKERAS_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ipukeras"


def write_to_cache(path: Path, data: bytes) -> None:
    """All or nothing, and never an error: a cache that cannot be written only costs time."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            (Path(folder) / path.name).write_bytes(data)
            os.replace(Path(folder) / path.name, path)


@functools.cache
def identity() -> str:
    """Tells apart machines that share a home folder."""
    details = [platform.machine(), torch.__version__, torch.backends.cpu.get_cpu_capability()]
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        details += sorted({line for line in lines if line.startswith(("model name", "flags"))})
    return hashlib.sha256("".join(details).encode()).hexdigest()[:16]


def _is_faster(challenger: Callable[[], Any], usual: Callable[[], Any]) -> bool:
    """By a margin, over interleaved runs, so that noise leaves the usual kernel in place."""
    best = [float("inf")] * 2
    deadline = time.perf_counter() + 0.3
    for round_number in range(20):
        for side, function in enumerate((challenger, usual)):
            start = time.perf_counter()
            function()
            best[side] = min(best[side], time.perf_counter() - start)
        if round_number and time.perf_counter() > deadline:
            break
    return best[0] * 1.15 < best[1]


def _has_fast_products(dtype: torch.dtype) -> bool:
    matrix = torch.full((384, 384), 0.5, dtype=dtype)
    return _is_faster(lambda: matrix @ matrix, lambda: (matrix.float() @ matrix.float()).to(dtype))


def _prefers_onednn() -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    rows, weight = torch.full((1024, 512), 0.5), torch.full((512, 512), 0.5)
    linear = torch_private.onednn_linear()
    return _is_faster(lambda: linear(rows, weight, None, "none", [], ""), lambda: rows @ weight.T)


class Kernels:
    """One run's choices. They affect rounding, so a backup stores `choices` and restores them."""

    def __init__(self) -> None:
        self.choices: dict[str, bool] = {}

    def widens(self, dtype: torch.dtype, device: torch.device) -> bool:
        """Whether products of `dtype` are better computed in float32."""
        if device.type != "cpu":
            return False
        return not self._choose(f"native {dtype}", lambda: _has_fast_products(dtype))

    def uses_onednn_products(self) -> bool:
        return self._choose("onednn products", _prefers_onednn)

    def _choose(self, name: str, measure: Callable[[], bool]) -> bool:
        if name not in self.choices:
            is_clock_free = torch.are_deterministic_algorithms_enabled()
            self.choices[name] = False if is_clock_free else _measured(name, measure)
        return self.choices[name]


def _measured(name: str, measure: Callable[[], bool]) -> bool:
    path = cache_folder() / f"machine-{identity()}.json"
    try:
        known = dict(json.loads(path.read_text()))
    except (OSError, ValueError, TypeError):
        known = {}
    if name not in known:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            known[name] = measure()
        write_to_cache(path, json.dumps(known).encode())
    return bool(known[name])
