"""What the kernels of the eager tier know of the pass that this thread is making."""

import threading

import torch
from torch import Tensor

from ipukeras.compiler_core.kernels.selection import Kernels
from ipukeras.compiler_core.utils import torch_private


class _Pass(threading.local):
    kernels: Kernels | None = None  # none in torch's own threads, which inherit only the overrides
    is_traced = True


current = _Pass()


def are_plain(*tensors: Tensor) -> bool:
    are_floats = all(t.dtype is torch.float32 and torch_private.is_ordinary(t) for t in tensors)
    return are_floats and not torch_private.has_dispatch_mode()
