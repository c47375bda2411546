"""A linear layer with a low-rank adapter as one function, for packed tensors and plain ones."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from ipukeras.compiler_core.kernels.passes import are_plain
from ipukeras.compiler_core.padding import remade
from ipukeras.compiler_core.padding.packed import Packed, applied, vectors_of
from ipukeras.compiler_core.utils import torch_private


def _is_wrapped(layer: nn.Module) -> bool:
    home = getattr(type(layer).forward, "__globals__", {}).get("__name__")
    is_replaced = home != type(layer).__module__ or "forward" in vars(layer)
    return is_replaced or torch_private.has_hooks(layer)


def are_unobserved(layers: Sequence[nn.Module]) -> bool:
    """Whether a call of each would only run the `forward` that its class was written with."""
    return not (any(map(_is_wrapped, layers)) or torch_private.has_global_hooks())


def _linear(
    down: Tensor, up: Tensor, scale: float, x: Tensor, *base: Any, dropped: Tensor | None = None
) -> Tensor:
    rows = x.flatten(0, -2)
    with remade.sparing(x if dropped is None else dropped, down):
        low = functional.linear(rows if dropped is None else dropped.flatten(0, -2), down)
    result = functional.linear(rows, *base).addmm_(low, up.T, alpha=scale)
    return result if x.ndim == 2 else torch_private.untracked_view(result, (*x.shape[:-1], len(up)))


def linear(
    x: Tensor, base: nn.Module, down: nn.Module, up: nn.Module, scale: float, dropout: float = 0.0
) -> Tensor | None:
    """Returns `base(x) + up(down(dropout(x))) * scale`, or None unless all is plain float32."""
    if not type(base) is type(down) is type(up) is nn.Linear:
        return None
    own, factors = (base.weight, base.bias), (down.weight, up.weight)
    tensors = [each for each in (*own, *factors) if each is not None]
    is_plain = are_plain(*tensors) and torch_private.may_save_other_tensors()
    is_plain = is_plain and set(map(type, tensors)) == {nn.Parameter}
    if not (is_plain and down.bias is None and up.bias is None and isinstance(scale, int | float)):
        return None
    function = functools.partial(_linear, *factors, scale)
    is_packed = type(x) is Packed and x.dtype is own[0].dtype
    if not (is_packed or (type(x) is Tensor and are_plain(x) and x.ndim > 1)):
        return None
    if dropout:
        dropped = functional.dropout(x, dropout)
        if not (both := vectors_of(x, dropped)):
            return base(x) + up(down(dropped)) * scale
        function = functools.partial(function, dropped=both[1])
    return applied("linear", function, (x, *own), {}) if is_packed else function(x, *own)
