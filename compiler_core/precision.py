"""Half precision: where weights are 16-bit, how products are computed, how updates are rounded."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from ipukeras.compiler_core import trees
from ipukeras.compiler_core.plan import HALF_TYPES, Plan
from ipukeras.compiler_core.slots import Slots, filled
from ipukeras.compiler_core.torch_private import TorchDispatchMode

aten = torch.ops.aten
_ATTENTION = "aten::_scaled_dot_product_flash_attention_for_cpu"
_PRODUCTS = {
    *(f"aten::{name}" for name in ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot")),
    "aten::convolution",
    "aten::convolution_backward",
    _ATTENTION,
    f"{_ATTENTION}_backward",
}
_PRODUCT_LAYERS = (
    *(nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


def widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF_TYPES else tensor


def place(module: nn.Module, plan: Plan) -> None:
    """Gives the weights their device and type, keeping the parameter objects and so their ties.

    Buffers hold statistics, so they stay float32. Under "float32" a float64 module is left alone.
    """
    module.to(plan.device)
    if plan.precision is None:
        return
    convertible = HALF_TYPES if plan.precision == "float32" else None
    for tensors, dtype in ((module.parameters(), plan.weight_dtype), (module.buffers(), None)):
        for tensor in tensors:
            if tensor.is_floating_point() and (convertible is None or tensor.dtype in convertible):
                tensor.grad = None
                tensor.data = tensor.data.to(dtype or torch.float32)


def autocast(plan: Plan) -> contextlib.AbstractContextManager[Any]:
    if plan.compute_dtype not in HALF_TYPES:
        return contextlib.nullcontext()
    # A cached cast would be missing from a recomputed block's second run.
    return torch.autocast(plan.device.type, plan.compute_dtype, cache_enabled=False)


def float32_views(slots: Slots) -> contextlib.AbstractContextManager[Any]:
    """Shows 16-bit weights as float32 to all layers but products.

    Norms then meet their float32 statistics, and any layer works as it does under autocast.
    """
    chosen = [
        slot
        for slot in slots.parameter_slots
        if slots.parameters[slot.position].dtype in HALF_TYPES
        and not (isinstance(slot.owner, _PRODUCT_LAYERS) and slot.name == "weight")
    ]
    return filled(chosen, [slots.parameters[slot.position].float() for slot in chosen])


class Float32Products(TorchDispatchMode):
    """Computes products of `dtypes` in float32 and rounds the result, as the IPU does by default.

    This is for processors without 16-bit kernels, where torch's own can be 60 times slower.
    """

    def __init__(self, dtypes: tuple[torch.dtype, ...]) -> None:
        super().__init__()
        self.dtypes = dtypes

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.name() not in _PRODUCTS or (dtype := args[0].dtype) not in self.dtypes:
            return op(*args, **kwargs)
        result = op(*trees.map_tensors(widen, args), **trees.map_tensors(widen, kwargs))
        if op.name() == _ATTENTION:  # its second result is float32 for any input
            return result[0].to(dtype), result[1]
        return trees.map_tensors(lambda tensor: tensor.to(dtype), result)


def round_stochastically(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds float32 to either neighbour in `dtype`, with odds that make the mean exact."""
    limits = torch.finfo(dtype)
    power_of_two = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
    spacing = (power_of_two * limits.eps).clamp_min(max(limits.tiny * limits.eps, 2.0**-126))
    steps = values / spacing
    lower = steps.floor()
    rounded = (lower + (torch.rand_like(values) < steps - lower)) * spacing
    return torch.where(values.isinf(), values, rounded).to(dtype)


def narrow(values: Tensor, dtype: torch.dtype, stochastic: bool) -> Tensor:
    if stochastic and dtype in HALF_TYPES:
        return round_stochastically(values.float(), dtype)
    return values.to(dtype)
