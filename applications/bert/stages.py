"""Pipeline stages given as counts of encoder layers, as Graphcore's BERT scripts give them."""

from collections.abc import Sequence
from itertools import accumulate

from torch import nn


def encoder_layers(module: nn.Module, depth: int) -> list[str]:
    for name, child in module.named_modules():
        if isinstance(child, nn.ModuleList) and len(child) == depth:
            return [f"{name}.{index}" for index in range(depth)]
    raise ValueError(
        f"This model has no list of {depth} separate layers to split; name the modules that begin "
        "its stages with pipeline= (--pipeline)."
    )


def stage_starts(layers: Sequence[str], layers_per_ipu: int | Sequence[int]) -> list[str]:
    """The layers that begin stages 2, 3, ...

    The embeddings join the first stage, which may have no layer, and the head joins the last.
    """
    counts = [layers_per_ipu] if isinstance(layers_per_ipu, int) else list(layers_per_ipu)
    shown = f"layers_per_ipu={layers_per_ipu!r}"
    if not counts or not all(isinstance(count, int) and count >= 0 for count in counts):
        raise ValueError(f"{shown}: give a number of layers for each stage, such as [0, 4, 4, 4].")
    if len(counts) == 1:
        if not counts[0] or len(layers) % counts[0]:
            raise ValueError(
                f"{shown} does not divide the model's {len(layers)} layers; list a count for each "
                "stage."
            )
        counts *= len(layers) // counts[0]
    if sum(counts) != len(layers):
        raise ValueError(
            f"{shown} covers {sum(counts)} layers, but the model has {len(layers)}; list counts "
            f"that total {len(layers)}."
        )
    if 0 in counts[1:]:
        raise ValueError(f"{shown}: only the first stage, with the embeddings, may have no layer.")
    return [layers[index] for index in accumulate(counts[:-1])]
