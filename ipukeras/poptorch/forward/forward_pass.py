"""Watches the torch calls of one forward pass on the device.

It finds the marked loss, applies PopTorch's casting rules and serves PopTorch's operations. It
replaces no torch function and no class, and acts only in its own thread.
"""

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function_unary

from ipukeras.compiler_core import assigned, trees
from ipukeras.inspection.trial import graph_behind
from ipukeras.poptorch._errors import Error
from ipukeras.poptorch.forward import casting
from ipukeras.poptorch.forward.casting import tensors_in
from ipukeras.poptorch.forward.placement import Placement

_ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "neg", "pow"}


class _Running(threading.local):
    forward_pass: "ForwardPass | None" = None


_running = _Running()


def current_pass() -> "ForwardPass | None":
    return _running.forward_pass


def isRunningOnIpu() -> bool:
    """Returns True inside a `forward` that an executor is running."""
    return _running.forward_pass is not None


def mark_loss(loss: torch.Tensor) -> torch.Tensor:
    """Returns its argument. A `ForwardPass` takes this call for that of a loss function."""
    if has_torch_function_unary(loss) and isRunningOnIpu():
        return handle_torch_function(mark_loss, (loss,), loss)
    return loss


def on_host() -> contextlib.AbstractContextManager[None]:
    """Suspends the current pass, if there is one."""
    return assigned(_running, forward_pass=None)


class Observer:
    """Sees the torch calls of a pass. Its own calls go unseen."""

    def before(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        pass

    def after(self, func: Any, inputs: list[torch.Tensor], result: Any) -> None:
        pass


class LossOrigin(NamedTuple):
    """Records how a tensor derives from marked losses. It holds the tensor, so its id stays."""

    tensor: torch.Tensor
    losses: frozenset[int]
    is_altered: bool
    has_other_term: bool = False  # another trainable term has joined it


class ForwardPass(TorchFunctionMode):
    """Watches the pass of one micro-batch.

    `stand_ins` gives, by `id`, a function that returns the tensor to use in place of another.
    `placement` is given only in the pass that a compilation makes. `observers` see each call.
    """

    def __init__(
        self,
        device: torch.device,
        stand_ins: Mapping[int, Callable[[], torch.Tensor]],
        finds_loss: bool,
        placement: Placement | None = None,
        observers: Sequence[Observer] = (),
        strides_groups: bool = False,
    ) -> None:
        super().__init__()
        self._strides_groups = strides_groups
        self.placement = placement
        self.is_compiling = placement is not None
        self.is_finished = False  # from then on, it only sees recomputation
        self.convolution_count = 0
        self.is_in_multi_conv = False
        self.eager_reason: str | None = None
        self._device, self._stand_ins = device, stand_ins
        self._finds_loss = finds_loss
        self._observers = observers
        self._losses: list[tuple[torch.Tensor, Any]] = []  # each with the node of the model's copy
        self._intermediates: set[int] = set()
        self._origins: dict[int, LossOrigin] = {}
        self._outer: list[ForwardPass | None] = []

    def __enter__(self) -> Self:
        self._outer.append(_running.forward_pass)
        _running.forward_pass = self
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        _running.forward_pass = self._outer.pop()
        super().__exit__(*exception)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        func, args, kwargs = casting.without_ipu(func, args, kwargs or {}, self._device)
        inputs = tensors_in((args, kwargs))
        if any(map(self._stand_ins.__contains__, map(id, inputs))):
            args, kwargs = trees.map_tensors(self.stand_in, (args, kwargs))
            inputs = tensors_in((args, kwargs))
        if func in casting.MASKING and args:
            args = casting.with_bool_masks(args)
        elif func in casting.TRACKING and not self._finds_loss:
            args, kwargs = casting.without_statistics(args, kwargs)
        elif func is torch.nn.functional.group_norm and self._strides_groups:
            func = casting.strided_group_norm
        observers = () if self.is_finished else self._observers
        for observer in observers:
            observer.before(func, args, kwargs)
        if func is mark_loss:
            result = args[0]
        elif func in casting.CASTING:
            self.convolution_count += func in casting.CONVOLUTIONS
            result = casting.call_with_casts(func, args, kwargs)
        else:
            result = casting.call_in_half_or_float(func, args, kwargs)
        is_on_device = _running.forward_pass is self
        if self.placement and self.placement.is_between_blocks and inputs and is_on_device:
            self._refuse_outside_blocks(func, result)
        if self._finds_loss and not self.is_finished:
            if is_on_device and (func is mark_loss or func in casting.LOSSES):
                result = self._mark(result, inputs)
            elif self._origins:
                self._follow(func, inputs, result)
        for observer in observers:
            observer.after(func, inputs, result)
        return result

    def stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        while (find := self._stand_ins.get(id(tensor))) is not None:
            tensor = find()
        return tensor

    @staticmethod
    def _refuse_outside_blocks(func: Any, result: Any) -> None:
        if tensors_in(result) and func.__name__ != "__get__":
            raise Error(
                f"No active Block for {func.__name__}: once a model uses `with poptorch.Block`, "
                "every later operation must be inside one."
            )

    def _origins_of(self, tensors: Sequence[torch.Tensor]) -> list[LossOrigin]:
        return [self._origins[id(tensor)] for tensor in tensors if id(tensor) in self._origins]

    def _mark(self, loss: torch.Tensor, inputs: list[torch.Tensor]) -> torch.Tensor:
        for origin in self._origins_of(inputs):
            self._intermediates |= origin.losses
        # The model gets a copy, so that `loss += penalty` cannot alter what was marked.
        marked = loss.clone()
        result = marked.clone()
        self._origins[id(result)] = LossOrigin(result, frozenset([len(self._losses)]), False)
        self._losses.append((marked, result.grad_fn))
        return result

    def _follow(self, func: Any, inputs: list[torch.Tensor], result: Any) -> None:
        if not (origins := self._origins_of(inputs)):
            return
        name = getattr(func, "__name__", "")
        operation = name.strip("_")
        losses = frozenset().union(*(origin.losses for origin in origins))
        is_altered = any(origin.is_altered for origin in origins) or (
            operation in _ARITHMETIC or operation[1:] in _ARITHMETIC  # as in __radd__ and __iadd__
        )
        others = [t for t in inputs if t.requires_grad and id(t) not in self._origins]
        has_other_term = any(origin.has_other_term for origin in origins)
        has_other_term |= is_altered and bool(others)
        for tensor in inputs[:1] if name == "__setitem__" else tensors_in(result):
            self._origins[id(tensor)] = LossOrigin(tensor, losses, is_altered, has_other_term)

    def altered_losses(self, outputs: Sequence[torch.Tensor]) -> list[LossOrigin]:
        """Returns the origins of the outputs that come from arithmetic on the final loss."""
        final = set(self._final_losses())
        return [
            each for each in self._origins_of(outputs) if each.is_altered and each.losses & final
        ]

    def _final_losses(self) -> list[int]:
        """Returns the positions of the marked losses that feed no other."""
        final = [index for index in range(len(self._losses)) if index not in self._intermediates]
        if len(final) > 1:
            # A loss written into a view reaches the next mark unseen, but autograd knows the way.
            behind = graph_behind(self._losses[index][0] for index in final)
            final = [index for index in final if self._losses[index][1] not in behind]
        return final

    def loss(self) -> torch.Tensor:
        """Returns the one marked value that feeds no other, summed."""
        losses = [self._losses[index][0] for index in self._final_losses()]
        if not losses:
            raise Error(
                "Couldn't find a loss in graph: forward must call one of torch's loss functions, "
                "or pass its own loss to poptorch.identity_loss."
            )
        if len(losses) > 1:
            raise Error(
                "Multiple independent losses found in graph. Graph must have one final loss. "
                "Wrap final graph loss in poptorch.identity_loss, after combining them."
            )
        return losses[0].sum() if losses[0].dim() else losses[0]

    def finish(self) -> None:
        self.is_finished = True
        self._losses, self._origins = [], {}
