"""This module compares nested results."""

from collections.abc import Mapping
from typing import Any

import torch

__all__ = ["allclose"]


def allclose(t1: Any, t2: Any) -> bool:
    """Says whether two tensors, or two equally nested structures of tensors, are close."""
    if isinstance(t1, torch.Tensor) and isinstance(t2, torch.Tensor):
        dtype = torch.promote_types(t1.dtype, t2.dtype)
        return t1.shape == t2.shape and torch.allclose(t1.to(dtype), t2.to(dtype), atol=1e-6)
    if isinstance(t1, Mapping) and isinstance(t2, Mapping):
        return t1.keys() == t2.keys() and all(allclose(t1[key], t2[key]) for key in t1)
    if isinstance(t1, tuple | list) and isinstance(t2, tuple | list):
        return len(t1) == len(t2) and all(map(allclose, t1, t2))
    return type(t1) is type(t2) and t1 == t2
