"""Pads a tokenizer's rows to the longest of their batch."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ipukeras.compiler_core import Rows

_FILLS = {"attention_mask": 0, "token_type_ids": 0, "decoder_attention_mask": 0, "labels": -100}


def _are_sequences(rows: Any) -> bool:
    return isinstance(rows, Rows) and all(isinstance(r, Tensor) and r.ndim == 1 for r in rows)


def _padded(rows: Any, fill: int) -> Any:
    if not _are_sequences(rows):
        return rows
    kinds = [row.dtype for row in rows if len(row)]  # a row without tokens has no type of its own
    dtype = functools.reduce(torch.promote_types, kinds, kinds[0] if kinds else torch.int64)
    dtype = torch.int64 if fill < 0 and not dtype.is_signed else dtype
    return torch.nn.utils.rnn.pad_sequence([row.to(dtype) for row in rows], True, fill)


class Padding(NamedTuple):
    pad_id: int = 0
    takes_mask: bool = False  # the module is known to, whether or not the rows have one

    def __call__(self, x: dict[str, Any], y: Any) -> tuple[Any, Any]:
        """On the right. Without a mask, the padding could not be told from the text."""
        if not (self.takes_mask or {"input_ids", "attention_mask"} <= x.keys()):
            return x, y
        if "attention_mask" not in x and _are_sequences(x.get("input_ids")):
            x = x | {"attention_mask": Rows(map(torch.ones_like, x["input_ids"]))}
        fills = _FILLS | dict.fromkeys(("input_ids", "decoder_input_ids"), self.pad_id)
        x = {key: _padded(rows, fills[key]) if key in fills else rows for key, rows in x.items()}
        are_labels = _are_sequences(y) and not any(row.is_floating_point() for row in y)
        return x, _padded(y, -100) if are_labels else y
