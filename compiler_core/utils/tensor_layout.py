"""How a dense tensor lies in memory, and its bytes."""

import zlib
from typing import NamedTuple

import torch
from torch import Tensor


class TensorLayout(NamedTuple):
    """A dense tensor without its values. `order` lists the axes from the widest stride down."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    order: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorLayout":
        order, strides = list(range(tensor.ndim)), tensor.stride()
        if not tensor.is_contiguous() and 0 not in strides:
            order.sort(key=lambda axis: -strides[axis])
        return cls(tuple(tensor.shape), tensor.dtype, tuple(order))

    def empty(self, device: torch.device | str) -> Tensor:
        return torch.empty_permuted(self.shape, self.order, dtype=self.dtype, device=device)

    def conform(self, tensor: Tensor) -> Tensor:
        """`tensor` itself if it is laid out so, and else a copy that is."""
        is_in_order = self.order == tuple(range(len(self.order)))
        if (tensor if is_in_order else tensor.permute(self.order)).is_contiguous():
            return tensor
        return self.empty(tensor.device).copy_(tensor)

    def flat(self, tensor: Tensor) -> Tensor:
        """The values in the order of memory: a view, if `tensor` conforms."""
        return self.conform(tensor.detach()).as_strided((tensor.numel(),), (1,))

    def unflatten(self, flat: Tensor) -> Tensor:
        stored = flat.view([self.shape[axis] for axis in self.order])
        return stored.permute([self.order.index(axis) for axis in range(len(self.order))])


def unexpanded(tensor: Tensor, like: Tensor | None = None) -> Tensor:
    """Returns a view without the repeats along each axis on which it, or `like`, is expanded."""
    strides = (tensor if like is None else like).stride()
    return tensor[tuple(slice(None if stride else 1) for stride in strides)]


def checksum(tensor: Tensor) -> int:
    """Returns the CRC-32 of its values, which files may keep."""
    return zlib.crc32(as_bytes(tensor.detach().to_dense().contiguous()).cpu().numpy().data)


def as_bytes(tensor: Tensor) -> Tensor:
    return TensorLayout.of(tensor).flat(tensor.resolve_conj().resolve_neg()).view(torch.uint8)
