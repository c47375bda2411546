"""Times float32 matrix products on a GPU's tensor cores, and gives their error against float64.

"tf32x3" splits each factor into two TF32 numbers, and adds three of their products. It is worth
building into the step only if it is faster than cuBLAS, with no greater error.
"""

import argparse
import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from benchmarks.gpu_workloads import timed
from benchmarks.timing import interleave, ratios, spread

# Rows, depth and columns: of a classifier of MiniLM's size, and of distilgpt2's layers and head.
SHAPES = [(1280, 384, 1536), (4096, 768, 2304), (4096, 3072, 768), (1335, 768, 50257)]
_TILE, _DEPTH = 128, 32


@triton.jit
def _product(  # type: ignore[no-untyped-def]
    left, right, result, rows, depth: tl.constexpr, columns, tile: tl.constexpr, step: tl.constexpr
):
    row = tl.program_id(0) * tile + tl.arange(0, tile)[:, None]
    column = tl.program_id(1) * tile + tl.arange(0, tile)[None, :]
    total = tl.zeros((tile, tile), tl.float32)
    for start in range(0, depth, step):
        inner = start + tl.arange(0, step)
        a = tl.load(left + row * depth + inner[None, :], (row < rows) & (inner[None, :] < depth), 0)
        inside = (column < columns) & (inner[:, None] < depth)
        b = tl.load(right + column * depth + inner[:, None], inside, 0)
        total = tl.dot(a, b, total, input_precision="tf32x3")
    tl.store(result + row * columns + column, total, (row < rows) & (column < columns))


def linear_in_three_products(inputs: Tensor, weight: Tensor) -> Tensor:
    (rows, depth), columns = inputs.shape, len(weight)
    result = inputs.new_empty(rows, columns)
    grid: Any = triton.cdiv(rows, _TILE), triton.cdiv(columns, _TILE)
    _product[grid](inputs, weight, result, rows, depth, columns, _TILE, _DEPTH, num_warps=8)
    return result


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(
        "| Shape | cuBLAS's time / tf32x3's | cuBLAS's error | tf32x3's error |\n|---|---|---|---|"
    )
    ways = {"cuBLAS": torch.nn.functional.linear, "tf32x3": linear_in_three_products}
    for rows, depth, columns in SHAPES:
        inputs, weight = (torch.randn(size, depth, device="cuda") for size in (rows, columns))
        exact, runs, errors = inputs.double() @ weight.double().T, {}, []
        for name, linear in ways.items():
            call = functools.partial(linear, inputs, weight)
            errors.append(f"{((call() - exact).norm() / exact.norm()).item():.1e}")
            runs[name] = functools.partial(
                timed, lambda call=call: [len(call()) for _ in range(50)]
            )
        gain = spread(ratios(*interleave(runs, 5).values()))
        print(f"| {rows} x {depth} x {columns} | {gain} | {' | '.join(errors)} |", flush=True)


if __name__ == "__main__":
    main()
