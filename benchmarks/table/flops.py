"""The FLOPs of a plain pass, and the most that this processor does in a second."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.timing import interleave

aten = torch.ops.aten


def ceiling() -> float:
    """The FLOP/s of a large float32 matrix product, by the fastest of BLAS, oneDNN and ours."""
    from ipukeras.compiler_core.kernels import gemm

    matrix = torch.rand(2048, 2048)
    products = {"blas": lambda: matrix @ matrix}
    if torch.backends.mkldnn.is_available():
        blocked = matrix.to_mkldnn()
        products["onednn"] = lambda: torch.nn.functional.linear(blocked, blocked)
    if gemm.is_available():
        products["ours"] = lambda: gemm.multiply(matrix, matrix)
    return 2 * 2048**3 / min(map(min, interleave(products, 3, warm_up=False).values()))


def _attention(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _recurrent(x: Any, input_weight: Any, hidden_weight: Any, *_: Any, **__: Any) -> int:
    return 2 * math.prod(x[:-1]) * (math.prod(input_weight) + math.prod(hidden_weight))


def _convolution_backward(gradient: Any, x: Any, weight: Any, *options: Any, **_: Any) -> int:
    """torch's own formula counts a grouped convolution's weight gradient as a dense one's."""
    *_, is_transposed, _, _, wanted = options
    rows, _, *positions = x if is_transposed else gradient
    return 2 * rows * math.prod(positions) * math.prod(weight) * sum(wanted[:2])


_FORMULAS = {
    aten._scaled_dot_product_flash_attention_for_cpu: _attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda _, *rest, **__: (
        2 * _attention(*rest)
    ),
    aten.mkldnn_rnn_layer: _recurrent,
    aten.mkldnn_rnn_layer_backward: lambda *shapes, **_: 2 * _recurrent(*shapes),
    aten.convolution_backward: _convolution_backward,
}


def count(loss: Callable[[], torch.Tensor]) -> tuple[int, int]:
    """Returns the FLOPs of the forward pass, and those of both passes."""
    with FlopCounterMode(display=False, custom_mapping=_FORMULAS) as counter:
        value = loss()
        forward = counter.get_total_flops()
        value.backward()
    return forward, counter.get_total_flops()
