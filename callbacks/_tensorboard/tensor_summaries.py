"""Histograms, pictures and embeddings of a module's tensors, for TensorBoard."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ipukeras.compiler_core import PathLike, disk

_BUCKETS = 30
_MOST_PIXELS = 512  # along a side of a picture

Metadata = PathLike | Mapping[str, PathLike] | None


def _real(tensor: Tensor) -> Tensor:
    dense = tensor.detach().to_dense()
    return (dense.abs() if dense.is_complex() else dense).float().cpu()


def add_histogram(writer: Any, tag: str, tensor: Tensor, step: int) -> None:
    """Of the finite values."""
    values = _real(tensor).flatten()
    values = values[values.isfinite()].double()
    if not len(values):
        return
    low, high = values.min().item(), values.max().item()
    counts, edges = torch.histogram(values, _BUCKETS if low < high else 1)
    limits = edges[1:].tolist() if low < high else [high]
    moments = len(values), values.sum().item(), values.dot(values).item()
    writer.add_histogram_raw(tag, low, high, *moments, limits, counts.tolist(), step)


def add_picture(writer: Any, tag: str, weight: Tensor, step: int) -> None:
    """A convolution's kernels side by side, and anything else as a matrix."""
    values = _real(weight).nan_to_num(0.0, 0.0, 0.0)
    if not values.numel():
        return
    if values.ndim == 4:
        outputs, inputs, height, width = values.shape
        values = values.permute(0, 2, 1, 3).reshape(outputs * height, inputs * width)
    values = values.flatten(1) if values.ndim > 1 else values.reshape(1, -1)
    down, across = (math.ceil(size / _MOST_PIXELS) for size in values.shape)
    values = values[::down, ::across] - values.min()
    writer.add_image(tag, values / values.max().clamp_min(1e-30), step, dataformats="HW")


def _read_labels(file: Path, name: str, rows: int) -> tuple[list[Any], list[str] | None]:
    try:
        lines = file.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise ValueError(f"embeddings_metadata: {file} is not UTF-8 text.") from None
    table = [[cell.strip() for cell in line.split("\t")] for line in lines]
    header = table.pop(0) if len(table[0]) > 1 else None
    while table and not any(table[-1]):
        table.pop()
    if len(table) != rows or any(len(cells) != len(header or [""]) for cells in table):
        raise ValueError(
            f"embeddings_metadata: {file} has {len(table)} labels, and {name!r} has {rows} rows. "
            "It needs a line for each row; with several tab-separated columns, a header too."
        )
    return (table if header else [cells[0] for cells in table]), header


class Embeddings:
    """Every `nn.Embedding`, with labels from one file or from a file for each layer's name."""

    def __init__(self, module: nn.Module, metadata: Metadata) -> None:
        self._layers = {n: m for n, m in module.named_modules() if isinstance(m, nn.Embedding)}
        if not self._layers:
            raise ValueError("embeddings_freq is set, but the module has no nn.Embedding.")
        if not isinstance(metadata, Mapping):
            metadata = {} if metadata is None else dict.fromkeys(self._layers, metadata)
        if unknown := metadata.keys() - self._layers.keys():
            raise ValueError(
                f"embeddings_metadata names {min(unknown)!r}, but the embeddings are "
                f"{', '.join(map(repr, self._layers))}."
            )
        self._labels = {}
        for name, given in metadata.items():
            file = disk.as_path("embeddings_metadata", given)
            self._labels[name] = _read_labels(file, name, self._layers[name].num_embeddings)

    def add(self, writer: Any, step: int) -> None:
        """A writer lists only its own embeddings, so those of earlier ones are put back."""
        listing = Path(writer.get_logdir(), "projector_config.pbtxt")
        earlier = listing.read_text("utf-8") if listing.exists() else ""
        for name, layer in self._layers.items():
            labels, header = self._labels.get(name, (None, None))
            tag, vectors = name or "embedding", _real(layer.weight)
            writer.add_embedding(vectors, labels, global_step=step, tag=tag, metadata_header=header)
        entries = re.findall(r"(?ms)^embeddings \{.*?^\}\n", earlier + listing.read_text("utf-8"))
        disk.write_text(listing, "".join(dict.fromkeys(entries)))
