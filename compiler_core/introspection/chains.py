"""What is known of a chain of torch's own dense layers from their types alone."""

import math
from collections.abc import Iterator

from torch import Tensor, nn

from ipukeras.compiler_core.utils import torch_private

Shape = tuple[int, ...]  # of one row

_DROPOUTS = {nn.Dropout, nn.AlphaDropout}
_ELEMENTWISE = {
    *(*_DROPOUTS, nn.Identity, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU),
    *(nn.ELU, nn.SELU, nn.CELU, nn.GELU, nn.SiLU, nn.Mish, nn.Tanh, nn.Sigmoid, nn.LogSigmoid),
    *(nn.Softplus, nn.Softsign, nn.Hardtanh, nn.Hardswish, nn.Hardsigmoid),
}
_KNOWN = _ELEMENTWISE | {nn.Sequential, nn.Linear, nn.Embedding, nn.Flatten}
_KNOWN |= {nn.BatchNorm1d, nn.LayerNorm, nn.RMSNorm, nn.Softmax, nn.LogSoftmax}


def _is_untouched(layer: nn.Module) -> bool:
    kind = type(layer)
    if kind not in _KNOWN or "forward" in vars(layer):
        return False
    # A wrapper takes on the name of what it wraps, but not its globals.
    home = getattr(kind.forward, "__globals__", {}).get("__name__", "")
    is_watched = torch_private.has_hooks(layer) or torch_private.is_compiled(layer)
    return home.startswith("torch.nn.modules.") and not is_watched


def is_chain(module: nn.Module) -> bool:
    """Whether a call of `module` runs only those layers, and none of the user's code."""
    if torch_private.has_global_hooks() or not all(map(_is_untouched, module.modules())):
        return False
    return {*map(type, module.parameters()), *map(type, module.buffers())} <= {nn.Parameter, Tensor}


def dropouts(chain: nn.Module) -> list[nn.Module]:
    """No other layer of a chain draws random numbers, and these do only in train mode."""
    return [layer for layer in chain.modules() if type(layer) in _DROPOUTS]


def _in_order(layer: nn.Module) -> Iterator[nn.Module]:
    if isinstance(layer, nn.Sequential):
        for child in layer:
            yield from _in_order(child)
    else:
        yield layer


def _row_after(layer: nn.Module, row: Shape) -> Shape | None:
    """Returns None if the layer would reach across rows, or draw random numbers."""

    def is_within_row(axis: int | None) -> bool:
        return axis is not None and axis != 0 and abs(axis) <= len(row)

    if layer.training:
        return None
    if isinstance(layer, nn.Linear):
        return (*row[:-1], len(layer.weight)) if row else None
    if isinstance(layer, nn.Embedding):
        return (*row, layer.weight.shape[1]) if layer.max_norm is None else None
    if isinstance(layer, nn.Flatten):
        return (math.prod(row),) if row and (layer.start_dim, layer.end_dim) == (1, -1) else None
    if isinstance(layer, nn.BatchNorm1d):
        return None if layer.running_mean is None else row
    if isinstance(layer, nn.LayerNorm | nn.RMSNorm):
        return row if is_within_row(len(layer.normalized_shape)) else None
    if isinstance(layer, nn.Softmax | nn.LogSoftmax):
        return row if is_within_row(layer.dim) else None
    return row


def widest_row(module: nn.Module, row: Shape) -> int | None:
    """Returns the most numbers that a row has in any layer, if it is sure to meet no other row."""
    if not is_chain(module):
        return None
    widest = math.prod(row)
    for layer in _in_order(module):
        if (after := _row_after(layer, row)) is None:
            return None
        row, widest = after, max(widest, math.prod(after))
    return widest
