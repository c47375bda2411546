"""Carries to the other ranks what a script has set in torch for its whole process or thread."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import backends

Settings = tuple[Any, ...]
Setting = tuple[Callable[[], Any], Callable[[Any], Any]]  # reads it, and writes it

_DEVICES = {"cpu": torch.bfloat16, "cuda": torch.float16}  # with the type that autocast starts with
_cuda, _cudnn, _onednn = backends.cuda, backends.cudnn, backends.mkldnn
# Each inherits from one before it, unless it has been set itself.
_PRECISIONS: list[Any] = [backends, _cudnn, _cuda.matmul, _cudnn.conv, _cudnn.rnn]  # type: ignore[attr-defined]
_PRECISIONS += [_onednn.matmul, _onednn.conv, _onednn.rnn]  # type: ignore[attr-defined]


def _unless_mixed(read: Callable[[], Any]) -> Any:
    with contextlib.suppress(RuntimeError):
        return read()


def _precisions() -> tuple[list[str], list[Any]]:
    """Torch's older interface to TF32 has flags of its own, which raise if the newer disagrees."""
    older = lambda: _cudnn.allow_tf32, lambda: _cuda.matmul.allow_tf32
    flags = map(_unless_mixed, (*older, torch.get_float32_matmul_precision))
    return [each.fp32_precision for each in _PRECISIONS], list(flags)


def _set_precisions(wanted: tuple[list[str], list[Any]]) -> None:
    """Tries each value of the older flags, since those that raise cannot be read."""
    for in_cudnn, in_products in itertools.product((True, False), ("highest", "high", "medium")):
        _cudnn.allow_tf32 = in_cudnn
        torch.set_float32_matmul_precision(in_products)
        for owner, precision in zip(_PRECISIONS, wanted[0], strict=True):
            owner.fp32_precision = "none"
            if owner.fp32_precision != precision:
                owner.fp32_precision = precision
        if _precisions() == wanted:
            return


def _determinism() -> tuple[bool, bool]:
    warns = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled(), warns


def _autocast() -> dict[str, torch.dtype]:
    kinds = filter(torch.is_autocast_enabled, _DEVICES)
    return {kind: torch.get_autocast_dtype(kind) for kind in kinds}


def _set_autocast(types: dict[str, torch.dtype]) -> None:
    torch.set_autocast_cache_enabled(not types)  # no block would end, and empty that cache
    for kind in _DEVICES:
        torch.set_autocast_enabled(kind, kind in types)
        torch.set_autocast_dtype(kind, types.get(kind, _DEVICES[kind]))


def _attributes(owner: Any, *names: str) -> list[Setting]:
    bind = functools.partial
    return [(bind(getattr, owner, name), bind(setattr, owner, name)) for name in names]


_SETTINGS: list[Setting] = [
    (torch.get_num_threads, torch.set_num_threads),
    (torch.get_default_dtype, torch.set_default_dtype),
    (
        lambda: torch.get_default_device().type,
        lambda kind: torch.set_default_device(None if kind == "cpu" else kind),
    ),
    (_determinism, lambda pair: torch.use_deterministic_algorithms(pair[0], warn_only=pair[1])),
    (_precisions, _set_precisions),
    (_autocast, _set_autocast),
    (lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
    (
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda pair: torch.set_anomaly_enabled(*pair),
    ),
    (_cuda.flash_sdp_enabled, _cuda.enable_flash_sdp),
    (_cuda.mem_efficient_sdp_enabled, _cuda.enable_mem_efficient_sdp),
    (_cuda.math_sdp_enabled, _cuda.enable_math_sdp),
    (_cuda.cudnn_sdp_enabled, _cuda.enable_cudnn_sdp),
    (_cuda.fp16_bf16_reduction_math_sdp_allowed, _cuda.allow_fp16_bf16_reduction_math_sdp),
    (backends.mha.get_fastpath_enabled, backends.mha.set_fastpath_enabled),
    *_attributes(_cudnn, "enabled", "benchmark", "deterministic"),
    *_attributes(_onednn, "enabled", "deterministic"),
    *_attributes(
        _cuda.matmul,
        "allow_fp16_reduced_precision_reduction",
        "allow_bf16_reduced_precision_reduction",
        "allow_fp16_accumulation",
    ),
    *_attributes(backends.quantized, "engine"),
]


def current() -> Settings:
    return tuple(read() for read, _ in _SETTINGS)


def apply(settings: Settings) -> None:
    for (read, write), value in zip(_SETTINGS, settings, strict=True):
        if read() != value:  # some are slow to write
            write(value)
