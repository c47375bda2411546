"""Which kernels suit this machine, from short measurements that are kept on disk."""

import contextlib
import functools
import hashlib
import json
import os
import platform
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch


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


Trials = Callable[[], Sequence[Callable[[], Any]]]


def _fastest(kernels: Sequence[Callable[[], Any]]) -> int:
    """Over interleaved runs. The first is the usual one, and stays unless beaten by a margin."""
    best = [float("inf")] * len(kernels)
    deadline = time.perf_counter() + 0.2
    for round_number in range(20):
        for number, kernel in enumerate(kernels):
            start = time.perf_counter()
            kernel()
            best[number] = min(best[number], time.perf_counter() - start)
        if round_number >= 2 and time.perf_counter() > deadline:
            break
    best[0] /= 1.1
    return best.index(min(best))


def _half_products(dtype: torch.dtype) -> list[Callable[[], Any]]:
    matrix = torch.full((384, 384), 0.5, dtype=dtype)
    return [lambda: (matrix.float() @ matrix.float()).to(dtype), lambda: matrix @ matrix]


class Kernels:
    """One run's choices. They affect rounding, so a backup stores `choices` and restores them."""

    def __init__(self) -> None:
        self.choices: dict[str, int] = {}

    def widens(self, dtype: torch.dtype, device: torch.device) -> bool:
        """Whether products of `dtype` are better computed in float32."""
        if device.type != "cpu":
            return False
        return not self.fastest(f"native {dtype}", lambda: _half_products(dtype))

    def fastest(self, name: str, trials: Trials) -> int:
        """Which of the kernels that `trials` sets up to use. With no clock allowed, the first."""
        if name not in self.choices:
            is_clock_free = torch.are_deterministic_algorithms_enabled()
            self.choices[name] = 0 if is_clock_free else _measured(name, trials)
        return self.choices[name]

    def agrees_with(self, choices: Mapping[str, int]) -> bool:
        return all(self.choices.get(name, choice) == choice for name, choice in choices.items())


def _measured(name: str, trials: Trials) -> int:
    path = cache_folder() / f"machine-{identity()}-{torch.get_num_threads()}.json"
    try:
        known = dict(json.loads(path.read_text()))
    except (OSError, ValueError, TypeError):
        known = {}
    if name not in known:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            known[name] = _fastest(trials())
        write_to_cache(path, json.dumps(known).encode())
    return int(known[name])
