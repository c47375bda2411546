"""Has a pass fill the holes that its freed tensors leave in glibc's heap, as heap.cpp explains."""

import contextlib
from collections.abc import Iterator

from ipukeras.compiler_core.kernels import native
from ipukeras.compiler_core.utils import allocator


def sources() -> list[str]:
    return ["heap"] if allocator.is_tunable() else []


@contextlib.contextmanager
def refilling() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if sources() and native.library("heap"):
            native.call("heap", "refill_holes", 1)
            stack.callback(native.call, "heap", "refill_holes", -1)
        yield
