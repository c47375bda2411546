"""Times our kernels against torch's. A ratio above 1 means that ours is faster; * marks the choice.

python -m benchmarks.kernels
"""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch

from benchmarks import timing
from ipukeras.compiler_core import Kernels, keeping_memory
from ipukeras.compiler_core.kernels import (
    convolutions,
    products,
    sweeps,
    unfolded,
)

PRODUCTS = [(32, 784, 128), (128, 32, 784), (32, 128, 10), (16, 256, 256), (2048, 256, 1024)]
# Rows, side, channels in and out, the filters' side, groups, and any stride.
CONVOLUTIONS = [
    *((16, side, width, width, 3, 1) for side, width in ((32, 64), (16, 128), (8, 256), (4, 512))),
    *((128, 13, 32, 64, 3, 1), (64, 32, 32, 32, 3, 1), (2, 7, 512, 512, 3, 1)),
    *(
        (16, 56, 64, 64, 3, 1),
        (16, 14, 256, 256, 3, 1),
        (16, 7, 512, 512, 3, 1),
        (16, 5, 512, 512, 3, 1),
    ),
    *(
        (16, 16, 128, 32, 3, 1),
        (16, 40, 64, 256, 1, 1),
        (16, 5, 2048, 512, 1, 1),
        (32, 80, 16, 64, 1, 1),
        (32, 40, 72, 24, 1, 1),
    ),
    *((16, 16, 96, 96, 7, 96), (16, 7, 576, 576, 5, 576), (16, 56, 32, 32, 3, 32)),
    *((8, 56, 128, 128, 3, 1, 2), (8, 14, 512, 512, 3, 1, 2), (1, 7, 2048, 512, 1, 1)),
]


def compared(contenders: dict[Any, Callable[[], Any]], chosen: Any) -> str:
    """The first contender is torch's."""
    usual, *others = (seconds := timing.interleave(contenders, 15))
    ratios = {
        each: statistics.median(timing.ratios(seconds[usual], seconds[each])) for each in others
    }
    return "  ".join(
        f"{each}: {ratio:.2f}{'*' * (each == chosen)}" for each, ratio in ratios.items()
    )


def time_products() -> None:
    assert products._has_native_kernel()
    kernels = {None: torch.mm, "small": products.multiply_small, "large": products.multiply_large}
    for rows, inner, columns in PRODUCTS:
        left = torch.randn(rows, inner)
        for right in (torch.randn(inner, columns), torch.randn(columns, inner).T):
            chosen = products.choose(Kernels(), left, right)
            name = next((name for name, kernel in kernels.items() if kernel is chosen), None)
            calls = {n: functools.partial(kernel, left, right) for n, kernel in kernels.items()}
            print(f"{rows}x{inner}x{columns}, strides {right.stride()}:", compared(calls, name))


def time_convolutions(dtype: torch.dtype) -> None:
    for rows, side, before, after, size, groups, *strides in CONVOLUTIONS:
        (stride,) = strides or [1]
        images = torch.randn(rows, side, side, before, dtype=dtype)
        filters = torch.randn(after, before // groups, size, size, dtype=dtype)
        geometry = convolutions.Geometry(stride, stride, *[(size - 1) // 2] * 2, 1, 1, groups)
        shapes, is_float = (images.shape, filters.shape), dtype is torch.float32
        tiles = is_float and convolutions.suits_tiles(geometry, filters.shape)
        applies = {
            convolutions._DIRECT: is_float,
            convolutions._UNFOLDED: not is_float and unfolded.applies(*shapes, geometry.pairs),
            sweeps.WINOGRAD: tiles,
        }
        ways = {n: geometry._replace(kernel=n) for n in (0, *filter(applies.get, applies))}
        result = convolutions.forward(images, filters, *geometry)
        for name, call, wanted in (
            ("forward", convolutions.forward, ()),
            ("backward", functools.partial(convolutions.backward, result), (True, True)),
        ):
            calls = {
                n: functools.partial(call, images, filters, *g, *wanted) for n, g in ways.items()
            }
            chosen = convolutions.choose(geometry, *shapes, dtype, bool(wanted))
            if len(calls) > 1:
                print(dtype, list(images.shape), list(filters.shape), name, compared(calls, chosen))


if __name__ == "__main__":
    with torch.no_grad(), keeping_memory():
        time_products()
        time_convolutions(torch.float32)
        time_convolutions(torch.bfloat16)
