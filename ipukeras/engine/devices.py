"""Which device a model runs on, and the type that its floating-point data is given."""

from typing import Any

import torch
from torch import nn

from ipukeras.compiler_core import Launch, say


def _likeliest_device(module: nn.Module) -> torch.device | str:
    """A module that the user has put on a GPU stays on that one."""
    placed = [w.device for w in module.parameters() if w.device.type in ("cuda", "mps")]
    if placed and not Launch.find():
        return placed[0]
    if not torch.cuda.is_available() and torch.cuda.device_count():
        say("running on the CPU: there is a GPU, but its driver is too old for this torch")
    return "cuda" if torch.cuda.is_available() else "cpu"


def resolve_device(given: Any, module: nn.Module | None = None) -> torch.device:
    try:
        device = torch.device(
            _likeliest_device(module or nn.Module()) if given == "auto" else given
        )
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda", "mps"):
        raise ValueError(
            f"device={given!r} must be 'auto', 'cpu', 'mps' or a CUDA device. ipukeras runs on "
            "stock PyTorch, and does not drive IPU hardware."
        )
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type == "mps":
        if not torch.backends.mps.is_available():
            raise ValueError(f"device={given!r}, but torch finds no Apple GPU here.")
        return torch.device("mps", 0)
    if device.index is None and (launch := Launch.find()):
        device = torch.device("cuda", launch.local_rank)
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device={given!r}, but {torch.cuda.device_count()} GPUs were found.")
    return torch.device(
        "cuda", torch.cuda.current_device() if device.index is None else device.index
    )


def float_type(module: nn.Module) -> torch.dtype:
    """The type that floating-point data is given. Autocast takes it on to 16 bits."""
    is_double = any(weight.dtype is torch.float64 for weight in module.parameters())
    return torch.float64 if is_double else torch.float32
