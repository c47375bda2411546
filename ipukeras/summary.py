"""Keras's table of layers and their parameters."""

import re
from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor, nn

from ipukeras.compiler_core import quantised


def _count(weights: Iterable[Tensor]) -> int:
    return sum(quantised.count(weight) for weight in weights if not nn.parameter.is_lazy(weight))


def _layers(
    module: nn.Module, expand: bool, depth: int = 0
) -> Iterator[tuple[int, str, nn.Module]]:
    for name, child in module.named_children():
        yield depth, name, child
        if expand:
            yield from _layers(child, expand, depth + 1)


def _in_range(names: list[str], layer_range: Sequence[str]) -> slice:
    if len(layer_range) != 2:
        raise ValueError(f"layer_range={layer_range!r} must name a first and a last layer.")
    hits = [[at for at, name in enumerate(names) if re.match(end, name)] for end in layer_range]
    if not all(hits):
        raise ValueError(f"layer_range={layer_range!r} matches no layer among {names}.")
    return slice(hits[0][0], hits[1][-1] + 1)


def summarise(
    module: nn.Module,
    line_length: int | None,
    positions: Sequence[float] | None,
    expand_nested: bool,
    show_trainable: bool,
    layer_range: Sequence[str] | None,
) -> str:
    layers = list(_layers(module, expand_nested)) or [(0, "module", module)]
    if layer_range is not None:
        layers = layers[_in_range([name for _, name, _ in layers], layer_range)]
    table = [["Layer", "Type", "Param #", "Trainable"]]
    for depth, name, layer in layers:
        flags = {weight.requires_grad for weight in layer.parameters()}
        trainable = "partly" if len(flags) == 2 else "-" if not flags else "YN"[False in flags]
        size = f"{_count(layer.parameters()):,}"
        table.append(["  " * depth + name, type(layer).__name__, size, trainable])
    table = [row if show_trainable else row[:3] for row in table]
    widths = [max(map(len, column)) + 2 for column in zip(*table, strict=True)]
    length = line_length or max(sum(widths), 65 if positions else 0)
    ends = positions or [sum(widths[: at + 1]) / sum(widths) for at in range(len(widths))]
    if len(ends) != len(widths):
        raise ValueError(f"positions={positions!r} must give the ends of {len(widths)} columns.")
    stops = [round(end * length) if end <= 1 else int(end) for end in ends]
    widths = [stop - start for start, stop in zip([0, *stops], stops, strict=False)]
    rows = [
        "".join(cell[: width - 1].ljust(width) for cell, width in zip(row, widths, strict=True))
        for row in table
    ]
    total = _count(module.parameters())
    trainable_total = _count(weight for weight in module.parameters() if weight.requires_grad)
    lines = [
        *(f'Model: "{type(module).__name__}"', rows[0], "-" * length, *rows[1:], "-" * length),
        f"Total params: {total:,}",
        f"Trainable params: {trainable_total:,}",
        f"Non-trainable params: {total - trainable_total:,}",
    ]
    return "\n".join(line.rstrip() for line in lines)
