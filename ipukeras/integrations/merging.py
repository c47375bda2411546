"""Takes a PEFT adapter out of a model, or merges it in, and leaves the user's module alone."""

import copy
import sys
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from ipukeras.integrations.base import is_instance, shell_of


def _widened(tensor: Tensor) -> nn.Parameter:
    """Returns a copy in at least float32, since 16 bits would round most of an adapter away."""
    dtype = torch.promote_types(tensor.dtype, torch.float32) if tensor.is_floating_point() else None
    return nn.Parameter(tensor.detach().to("cpu", dtype, copy=True), requires_grad=False)


def _dequantised(layer: Any) -> nn.Module:
    from transformers.integrations.bitsandbytes import dequantize_bnb_weight

    weight = dequantize_bnb_weight(layer.weight, copy.copy(getattr(layer, "state", None)))
    plain = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    plain.weight, plain.bias = nn.Parameter(weight.cpu(), requires_grad=False), layer.bias
    vars(plain)["source_cls"] = getattr(layer, "source_cls", nn.Linear)
    return plain


def _dequantise(model: Any) -> None:
    """PEFT's own layers for quantised weights would round the merged ones again."""
    for name in [name for name, _ in model.named_modules()]:
        layer = model.get_submodule(name)
        method, _, home = type(layer).__module__.rpartition(".")
        if is_instance(layer, "bitsandbytes.nn", "Linear4bit", "Linear8bitLt"):
            model.set_submodule(name, _dequantised(layer))
        elif method.startswith("peft.") and home == "bnb":
            kinds = vars(sys.modules[f"{method}.layer"])
            layer.__class__ = kinds.get("SVDLinear") or kinds.get("Linear") or type(layer)
            vars(layer).update(fan_in_fan_out=False, is_target_conv_1d_layer=False)
    model.hf_quantizer.remove_quantization_config(model)
    model.is_loaded_in_4bit = model.is_loaded_in_8bit = False


def _tuner(module: Any) -> Any:
    """Returns a shell of the part of `module` that can take the adapter's layers out."""
    import peft

    shell = shell_of(module)
    if isinstance(shell, peft.PeftModel):
        return shell.base_model
    # Transformers' `add_adapter` puts in the layers, but keeps no tuner.
    name = shell.active_adapters()[0]
    tuner = object.__new__(peft.PEFT_TYPE_TO_TUNER_MAPPING[shell.peft_config[name].peft_type])
    nn.Module.__init__(tuner)
    tuner.model, tuner.peft_config, tuner.active_adapter = shell, shell.peft_config, name
    shell._hf_peft_config_loaded = False
    return tuner


def without_adapter(module: Any) -> Any:
    """Returns the base model, which shares its weights with `module`."""
    return _tuner(module).unload()


def merged(module: Any) -> Any:
    """Returns a plain model. It shares with `module` the weights that the adapter leaves alone."""
    if not getattr(module, "peft_config", None):
        raise ValueError(
            f"merge=True merges a PEFT adapter, but this {type(module).__name__} has none. Leave "
            "out merge."
        )
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # PEFT unties them itself
            return _merged(_tuner(module))
    except (NotImplementedError, ValueError) as error:
        raise ValueError(
            f"This adapter cannot be merged: {str(error).rstrip('.') or 'PEFT cannot do so'}. "
            "Leave out merge, to save the adapter itself."
        ) from error


def _merged(tuner: Any) -> Any:
    from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer

    if not isinstance(tuner, BaseTuner):
        raise ValueError("it learns a prompt, and changes no weights")
    if getattr(tuner.model, "is_quantized", False):
        if (method := tuner.model.quantization_method) != "bitsandbytes":
            raise ValueError(f"its base is quantised by {method}, and not by bitsandbytes")
        _dequantise(tuner.model)
    adapted = [layer for layer in tuner.modules() if isinstance(layer, BaseTunerLayer)]
    for part in {part for layer in adapted for part in layer.modules()}:
        for tensors in (part._parameters, part._buffers):
            tensors.update({n: _widened(each) for n, each in tensors.items() if each is not None})
    model: Any = tuner.merge_and_unload()
    seen = set()
    is_tied = getattr(getattr(model, "config", None), "tie_word_embeddings", False)
    head = model.get_output_embeddings() if is_tied else None
    for layer in model.modules():
        if getattr(layer, "source_cls", nn.Linear).__name__ == "Conv1D":  # as GPT-2 has
            layer.weight = nn.Parameter(layer.weight.T.contiguous())
        # A reader ties nothing else, so any other weight that is shared is stored at each place.
        for name, weight in list(layer.named_parameters(recurse=False)):
            if weight in seen and weight is not getattr(head, "weight", None):
                setattr(layer, name, nn.Parameter(weight.clone(), requires_grad=False))
            seen.add(weight)
    return model
