"""What the kernels of the eager tier know of the pass that this thread is making."""

import threading

from ipukeras.compiler_core.kernels.selection import Kernels
from ipukeras.compiler_core.utils import torch_private


class _Pass(threading.local):
    kernels: Kernels | None = None  # none in torch's own threads, which inherit only the overrides
    is_traced = True


current = _Pass()
are_plain = torch_private.are_ordinary_floats
