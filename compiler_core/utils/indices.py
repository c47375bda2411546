"""Keeps a bad index or label from the kernels that would not survive it.

On a GPU it ends the use of the device, so that no weight can be saved. In Inductor's parallel loops
it ends the process. So the kernel gets a harmless value, and the fault is reported beside it.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ipukeras.compiler_core.utils import torch_private, waits
from ipukeras.compiler_core.utils.attributes import assigned
from ipukeras.compiler_core.utils.tensor_layout import unexpanded

# Their arguments begin (tensor, axis, index).
_ALONG_AXIS = (
    *("gather", "index_select", "index_add", "index_copy", "index_fill", "index_reduce"),
    *("scatter", "scatter_add", "scatter_reduce"),
)
_LOOK_UPS = ("embedding", "embedding_renorm", "_embedding_bag", "_embedding_bag_forward_only")
_INDEXING = ("index", "index_put", "_index_put_impl")
# name: positions of (scores, target, ignored label)
_CLASS_LOSSES = {
    "nll_loss_forward": (0, 1, 4),
    "nll_loss2d_forward": (0, 1, 4),
    "nll_loss_backward": (1, 2, 5),
    "nll_loss2d_backward": (1, 2, 5),
}
_MARGIN_LOSSES = {"multi_margin_loss": 0, "multilabel_margin_loss_forward": -1}  # the least label
# An eager backward pass is given what its forward pass got, which is in range already.
_CHECKED_EAGERLY = (
    *(*_ALONG_AXIS, *_LOOK_UPS, *_INDEXING, *_MARGIN_LOSSES),
    *("take", "put", "nll_loss_forward", "nll_loss2d_forward", "binary_cross_entropy"),
)


class Range(NamedTuple):
    """The values that an argument may have, both ends included."""

    low: int
    high: int
    ignored: int | None = None

    def clamp(self, values: Tensor) -> Tensor:
        if values.dtype is torch.bool or values.is_complex():  # which torch refuses itself
            return values
        if values.is_floating_point():
            return torch.where(values.isnan(), self.low, values.clamp(self.low, self.high))
        limits = torch.iinfo(values.dtype)
        clamped = values.clamp(max(self.low, limits.min), min(self.high, limits.max))
        if self.ignored is None or not limits.min <= self.ignored <= limits.max:
            return clamped
        return torch.where(values == self.ignored, values, clamped)


def bad_index() -> IndexError:
    """Returns the error for a fault whose value is no longer known."""
    return IndexError("An index or a label is out of range.")


def _name(op: Any) -> str:
    return op.name().removeprefix("aten::").partition(".")[0].rstrip("_")


def _made_safe(name: str, given: Sequence[Any], safe: Callable[[Tensor, Range], Tensor]) -> Any:
    """Returns an operator's arguments, with `safe` applied to each that has a range."""
    args = list(given)
    if name in _LOOK_UPS:
        args[1] = safe(args[1], Range(0, args[0].shape[0] - 1))
    elif name == "embedding_dense_backward":
        args[1] = args[1].clamp(0, args[2] - 1)
    elif name in _ALONG_AXIS and args[0].ndim:
        size = args[0].shape[args[1]]
        args[2] = safe(args[2], Range(-size if name == "index_fill" else 0, size - 1))
    elif name in ("take", "put"):
        args[1] = safe(args[1], Range(-args[0].numel(), args[0].numel() - 1))
    elif name in _INDEXING:
        args[1], sizes = list(args[1]), iter(args[0].shape)
        for at, index in enumerate(args[1]):
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            spanned = [next(sizes, 0) for _ in range(index.ndim if is_mask else 1)]
            if index is not None and not is_mask:
                args[1][at] = safe(index, Range(-spanned[0], spanned[0] - 1))
    elif name in _CLASS_LOSSES:
        scores, target, ignored = _CLASS_LOSSES[name]
        classes = args[scores].shape[min(1, args[scores].ndim - 1)]
        args[target] = safe(args[target], Range(0, classes - 1, args[ignored]))
    elif name in _MARGIN_LOSSES and args[0].ndim:
        args[1] = safe(args[1], Range(_MARGIN_LOSSES[name], args[0].shape[-1] - 1))
    elif name == "binary_cross_entropy":
        args[:2] = [safe(each, Range(0, 1)) for each in args[:2]]
    return args


class ClampedIndices(torch_private.TorchDispatchMode):
    """Serves a trace, which reports whether it had to clamp. An eager run then gives the error."""

    def __init__(self) -> None:
        super().__init__()
        self.checks: list[Tensor] = []

    def all_in_range(self) -> Tensor | None:
        return torch.stack(self.checks).all() if self.checks else None

    def _clamped(self, values: Tensor, allowed: Range) -> Tensor:
        clamped = allowed.clamp(values)
        self.checks.append((clamped == values).all())
        return clamped

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(*_made_safe(_name(op), args, self._clamped), **(kwargs or {}))


class _Active(threading.local):
    stream: torch.cuda.Stream | None = None


_active = _Active()


def note_checked(values: Tensor, allowed: Range) -> None:
    """Spares these a second check. The caller must not change them afterwards."""
    vars(values)["checked_range"] = allowed


def _checked(name: str, values: Tensor, allowed: Range) -> Tensor:
    if vars(values).get("checked_range") == allowed or not torch_private.is_plain(values):
        return values
    shape = values.shape
    if name in (*_ALONG_AXIS, *_INDEXING) and 0 in values.stride():  # a copy might be huge
        values = unexpanded(values)
    clamped = allowed.clamp(values.detach())
    is_right = clamped == values

    def error() -> Exception:
        kind, what = (
            (ValueError, "A value") if values.is_floating_point() else (IndexError, "An index")
        )
        return kind(
            f"{what} or a label is out of range: {name.strip('_')} got "
            f"{values[~is_right][0].item()}, but takes {allowed.low} to {allowed.high} here."
        )

    waits.require(is_right.all(), error)
    if values.requires_grad:  # the gradient of `clamp` may be cut at the ends of the range
        return torch.where(is_right, values, clamped)
    return clamped if clamped.shape == shape else clamped.expand(shape)


def _checking_kernel(op: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    check = functools.partial(_checked, name)
    if args[0].is_cuda and torch.cuda.current_stream(args[0].device) == _active.stream:
        args = _made_safe(name, args, check)
    elif args[0].is_cuda and not torch.cuda.is_current_stream_capturing():
        # The user's own `torch.compile` has a stream too, on which no tensor may be left behind.
        with waits.deferring(None):
            args = _made_safe(name, args, check)
    return op(*args, **kwargs)


@functools.cache
def _checking_kernels() -> Callable[[], Any]:
    packets = [
        getattr(torch.ops.aten, n + end, None) for n in _CHECKED_EAGERLY for end in ("", "_")
    ]
    ops = [getattr(each, name) for each in packets if each for name in each.overloads()]
    kernels: dict[str, Any] = {
        op.name(): functools.partial(_checking_kernel, op, _name(op))
        for op in ops
        if torch_private.has_own_kernel(op)
    }
    return torch_private.override_operators(kernels, "indices")[0]


@contextlib.contextmanager
def checked(device: torch.device) -> Iterator[None]:
    """Within, an eager operator on a GPU gives its checks to `waits.require`."""
    if device.type != "cuda":
        yield
        return
    # Autograd's own thread would not find this one's list of checks.
    with (
        assigned(_active, stream=torch.cuda.current_stream(device)),
        _checking_kernels()(),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield
