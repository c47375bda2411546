"""Rows that are cheap to make again are not kept for the backward pass.

Autograd gets the way to make them in their place. This is only for the rows of packed tensors,
whose memory no code of the user's can reach.
"""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor

from ipukeras.compiler_core.utils import torch_private
from ipukeras.compiler_core.utils.attributes import NO_CONTEXT

_WAY = "ipukeras_way"  # an attribute of a storage, which all its views share
Maker = Callable[[], Tensor]


def note(result: Tensor, function: Callable[..., Tensor], *sources: Tensor) -> Tensor:
    """`result` has new memory, which `function(*sources)` fills in the same way at any time."""
    if torch.is_grad_enabled() and torch_private.may_save_other_tensors():
        makers = list(map(_maker, sources))
        way = torch_private.tensor_version(result), lambda: function(*(m() for m in makers))
        setattr(result.untyped_storage(), _WAY, way)
    return result


def _maker(tensor: Tensor) -> Maker:
    version, way = (
        torch_private.tensor_version(tensor),
        getattr(tensor.untyped_storage(), _WAY, None),
    )
    if way is not None and way[0] == version:
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        return torch.no_grad()(lambda: way[1]().as_strided(*layout))
    kept = tensor.detach()

    def unchanged() -> Tensor:  # autograd leaves this check to the hooks
        if torch_private.tensor_version(kept) != version:
            raise RuntimeError(
                f"A tensor of shape {list(kept.shape)} that the backward pass needs has been "
                "modified by an inplace operation."
            )
        return kept

    return unchanged


def sparing(rows: Tensor, weight: Tensor) -> contextlib.AbstractContextManager[None]:
    """Spans a product, which needs `rows` for the gradient of `weight`."""
    is_usual = weight.requires_grad and torch_private.are_ordinary_floats(rows, weight)
    if (
        is_usual
        and hasattr(rows.untyped_storage(), _WAY)
        and torch_private.may_save_other_tensors()
    ):
        return torch.autograd.graph.saved_tensors_hooks(_maker, lambda make: make())
    return NO_CONTEXT
