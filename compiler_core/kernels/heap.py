"""Has a pass fill the holes that its freed tensors leave in glibc's heap, as heap.cpp explains."""

import contextlib
from collections.abc import Iterator

from ipukeras.compiler_core.kernels import native
from ipukeras.compiler_core.utils import allocator


@contextlib.contextmanager
def refilling() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if allocator.is_tunable() and native.library("heap"):
            native.call("heap", "refill_holes", 1)
            stack.callback(native.call, "heap", "refill_holes", -1)
        yield
