"""Layers in 4 and 8 bits: their scales, and the state that their passes rearrange.

On processors with AVX-512 BF16, a 4-bit layer in eval mode repacks its weight for a faster kernel.
That rounds its scales, passes no gradient ever after, and is undone wrongly by `state_dict`.
"""

import contextlib
import copy
import functools
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ipukeras.compiler_core import (
    NO_CONTEXT,
    Forward,
    Library,
    assigned,
    by_vector,
    checksum,
    quantised,
)
from ipukeras.integrations.base import is_instance

_LAYERS = "bitsandbytes.nn"
_SCALES = re.compile(
    r"(.*\.|)(weight\.((nested_)?(absmax|quant_map)|quant_state\.\w+)|SCB|weight_format)"
)
_PACKED_ROWS = 32
_before_repacking = WeakIdKeyDictionary()  # the attributes of each `QuantState`


def _has_4_bits(weight: Any) -> bool:
    return getattr(weight, "quant_state", None) is not None


def _rounded_scales(state: Any) -> Tensor:
    """Returns a 4-bit weight's scales as repacking rounds them."""
    from bitsandbytes.functional import dequantize_blockwise

    if state.nested:
        return (dequantize_blockwise(state.absmax, state.state2) + state.offset).bfloat16()
    return state.absmax.bfloat16()


def _undo_repacking(layer: Any, *_: Any) -> None:
    """It is exact if it has seen the layer before. Otherwise the scales stay rounded."""
    from bitsandbytes.functional import _convert_weight_packed_for_cpu_inverse as unpacked

    weight, state = layer.weight, layer.weight.quant_state
    if not hasattr(state, "original_qshape"):
        _before_repacking[state] = dict(vars(state))
        return
    if state.packing_format_for_cpu:
        state.original_nested = False  # which would round them again
        weight.data = unpacked(weight.data, state)[0]
    if (before := _before_repacking.get(state)) is None:
        before = {n: v for n, v in vars(state).items() if not n.startswith(("original", "packing"))}
        if not state.nested:
            before |= {"absmax": state.absmax.T.flatten().float(), "state2": None, "offset": None}
    state.__dict__, _before_repacking[state] = dict(before), before


def _before_pass(layer: Any, args: Any, kwargs: Any) -> None:
    x, weight = (*args, *kwargs.values())[0], layer.weight
    if layer.training or x.requires_grad:
        _undo_repacking(layer)
    elif not getattr(weight.quant_state, "packing_format_for_cpu", False):
        # A backward pass may await the old one.
        layer.quant_state = weight.quant_state = copy.copy(weight.quant_state)
        _undo_repacking(layer)


@contextlib.contextmanager
def _guarding(layers: list[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for layer in layers:
            _undo_repacking(layer)
            stack.callback(_undo_repacking, layer)
            state = layer.weight.quant_state
            if state.shape[0] % _PACKED_ROWS or state.shape[1] % state.blocksize:  # it would fail
                stack.enter_context(assigned(layer, support_avx512bf16_for_cpu=False))
                continue
            stack.enter_context(layer.register_forward_pre_hook(_before_pass, with_kwargs=True))
            stack.enter_context(layer.register_state_dict_pre_hook(_undo_repacking))
        yield


def _repacking(modules: Iterable[nn.Module]) -> list[Any]:
    layers: Any = {layer for module in modules for layer in module.modules()}
    found = [layer for layer in layers if vars(layer).get("support_avx512bf16_for_cpu")]
    return [layer for layer in found if _has_4_bits(layer.weight) and layer.weight.is_cpu]


def unharmed(modules: Iterable[nn.Module]) -> contextlib.AbstractContextManager[None]:
    """Within, a layer is repacked only for the passes that need no gradient. After, none is."""
    layers = _repacking(modules) if _LAYERS in sys.modules else []
    return _guarding(layers) if layers else NO_CONTEXT


def _forward(layer: Any, x: Tensor) -> Tensor:
    """Outside training, an 8-bit layer looks at all rows to choose the columns that it spares."""
    forward = functools.partial(type(layer).forward, layer)
    is_apart = _has_4_bits(layer.weight) or layer.training or not layer.state.threshold
    return by_vector(forward, x, layer.weight) if is_apart else forward(x)


class BitsAndBytesLayers(Library):
    def is_quantised(self, weight: Tensor) -> bool:
        """It goes by attributes, since a weight that is sent to a replica loses its class."""
        return _has_4_bits(weight) or (weight.dtype is torch.int8 and hasattr(weight, "SCB"))

    def scales(self, layer: Any) -> list[Tensor]:
        if not _has_4_bits(weight := layer.weight):
            return [layer.state.SCB if weight.SCB is None else weight.SCB]
        return [each for each in weight.quant_state.as_dict().values() if isinstance(each, Tensor)]

    def count(self, weight: Any) -> int:
        return weight.quant_state.shape.numel() if _has_4_bits(weight) else weight.numel()

    def settle(self, layer: Any) -> None:
        """An 8-bit layer's first pass takes the scales off its weight, and no move finds them."""
        if _has_4_bits(weight := layer.weight):
            _undo_repacking(layer)
            return
        weight.CB, weight.SCB = weight.data, self.scales(layer)[0].to(weight.device)
        if hasattr(layer, "state"):
            layer.state.CB = layer.state.SCB = None

    def flops(self, operator: str, args: Any) -> int:
        is_product = operator in ("bitsandbytes::gemm_4bit", "bitsandbytes::gemv_4bit")
        return 2 * args[0].numel() * args[2][0] if is_product else 0

    def faster_forward(self, layer: Any) -> Forward | None:
        if not is_instance(layer, _LAYERS, "Linear4bit", "Linear8bitLt"):
            return None
        is_unchanged = getattr(layer.forward, "__module__", None) == f"{_LAYERS}.modules"
        is_ours = is_unchanged and self.is_quantised(layer.weight)
        return functools.partial(_forward, layer) if is_ours else None


def weight_of(name: str) -> str:
    """Returns the weight whose scales an entry of this name would hold, or else ""."""
    return f"{found[1]}weight" if (found := _SCALES.fullmatch(name)) else ""


def scales_in(state: Mapping[str, Any]) -> dict[str, str]:
    """Returns the entries of a module's own state that hold scales, each with its weight's name."""
    owners = ((name, weight_of(name)) for name in state)
    return {name: owner for name, owner in owners if quantised.is_quantised(state.get(owner))}


def quantised_digest(state: Mapping[str, Any], name: str) -> str:
    """Identifies a quantised weight in a module's own state, whether or not it was repacked."""
    weight = state[name]
    if _has_4_bits(weight):
        scales = _rounded_scales(weight.quant_state)
    else:
        scales = state.get(f"{name.removesuffix('weight')}SCB", weight.SCB)
    return f"quantised {checksum(weight.data):08x}{checksum(scales):08x}"


def load_state(module: nn.Module, state: Mapping[str, Any], **options: bool) -> None:
    """Calls `load_state_dict`, which alone would give a weight new codes under its old scales."""
    if not quantised.are_in(module):
        module.load_state_dict(state, **options)
        return
    quantised.settle(module)
    own = module.state_dict(keep_vars=True)
    others: Any = copy.copy(state)
    for name in filter(state.__contains__, set(scales_in(own).values())):
        layer: Any = module.get_submodule(name.rpartition(".")[0])
        weight, prefix = own[name], name.removesuffix("weight")
        keys = [key for key in state if key.startswith(prefix) and weight_of(key) == name]
        scales = {key: others.pop(key).to(weight.device, copy=True) for key in keys}
        if _has_4_bits(weight):
            layer.quant_state = weight.quant_state.from_dict(scales, weight.device)
            weight.quant_state = layer.quant_state
        else:
            weight.SCB = scales[f"{prefix}SCB"]
    module.load_state_dict(others, **options | {"strict": False})
    quantised.settle(module)
