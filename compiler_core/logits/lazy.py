"""A tensor that stands for a head's logits, and computes them only if it has to.

It knows views, casts and slices, and gives a cross-entropy, the log-probabilities of given labels
or the best classes in pieces. Any other use makes the real logits, so every result is torch's.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ipukeras.compiler_core.introspection.forwards import forwards_replaced
from ipukeras.compiler_core.logits import pieces, rules
from ipukeras.compiler_core.logits.head_call import HeadCall, Logits
from ipukeras.compiler_core.padding import packed
from ipukeras.compiler_core.utils import threads, torch_private, trees

_LEAST_CLASSES = 1024
_MOST_EXPANSION = 4  # of a layer within a block, which is no head
_METADATA = {*packed.METADATA, "grad_fn", "__hash__"}
_ABOUT_GRADIENTS = ("grad", "backward", "register_hook", "retain_grad")


class GradientNeeded(BaseException):
    """The pass asks for the gradient of logits that its loss has already passed by."""


@dataclasses.dataclass(eq=False)
class _Node:
    """Some logits, and how torch would have made them."""

    logits: Logits
    compute: Callable[..., Tensor]  # of the parent's values, if there is one
    parent: "_Node | None"
    family: list["weakref.ref[LazyLogits]"]  # all that come from the same call of the head
    real: Tensor | None = None

    def values(self) -> Tensor:
        if self.real is None:
            self.real = self.compute(self.parent.values()) if self.parent else self.compute()
        return self.real

    def with_own_graph(self) -> Tensor:
        """Computes the values again, since another backward pass may free the graph of `real`."""
        if self.real is not None and torch_private.tensor_version(self.real):  # changed in place
            return self.real
        return self.compute(self.parent.with_own_graph()) if self.parent else self.compute()

    def make_real(self) -> Tensor:
        """The whole family is made at once, before any of it can be changed in place."""
        if self.real is None:
            self.logits.call.was_computed = True
            with torch_private.plain_autograd():
                for relative in [each() for each in self.family]:
                    if relative is not None:
                        relative.node.values()
        return self.values()


class LazyLogits(Tensor):
    node: _Node
    is_stand_in: bool  # in a trace

    @staticmethod
    def of(node: _Node) -> Tensor:
        call = node.logits.call
        has_link = node.logits.requires_grad and call.is_dense
        with torch.set_grad_enabled(has_link):
            lazy = _Link.apply(node, *call.head) if has_link else LazyLogits.unlinked(node)
        node.family.append(weakref.ref(lazy))
        return lazy

    @staticmethod
    def unlinked(node: _Node) -> "LazyLogits":
        logits = node.logits
        needs_gradient = logits.requires_grad and not logits.call.is_dense
        lazy = torch_private.without_memory(
            LazyLogits, logits.shape, logits.rows, dtype=logits.dtype, requires_grad=needs_gradient
        )
        lazy.node, lazy.is_stand_in = node, not torch_private.has_values(logits.rows)
        return lazy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        kwargs, first = kwargs or {}, args[0] if args else None
        if name in _METADATA and not (isinstance(first, cls) and first.node.real is not None):
            return torch_private.without_overrides(func, *args, **kwargs)
        if name in _ABOUT_GRADIENTS:
            given = trees.flatten((args, kwargs))[0]
            if any(isinstance(each, cls) and each.node.logits.call.is_bypassed for each in given):
                raise GradientNeeded
        is_only_one = sum(isinstance(each, cls) for each in (*args, *kwargs.values())) == 1
        if isinstance(first, cls) and is_only_one and first.node.real is None:
            result = first._in_pieces(name, func, args[1:], kwargs)
            if result is not None:
                return result
        return func(*_made_real(args), **_made_real(kwargs))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return func(*_made_real(args), **_made_real(kwargs or {}))

    def _in_pieces(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        node, has_gradients = self.node, torch.is_grad_enabled()
        if torch_private.is_autograd_customised():
            return None
        result = rules.apply(name, func, node.logits, args, kwargs)
        if not isinstance(result, Logits):
            return result

        def compute(parent: Tensor) -> Tensor:
            with torch.set_grad_enabled(has_gradients):
                return func(parent, *args, **kwargs)

        return LazyLogits.of(_Node(result, compute, node, node.family))


def _made_real(tree: Any) -> Any:
    def real(tensor: Tensor) -> Tensor:
        return tensor.node.make_real() if isinstance(tensor, LazyLogits) else tensor

    return trees.map_tensors(real, tree)


class _Link(torch.autograd.Function):
    """Leads the gradient on from code that takes the tensor as it is, as a custom function does."""

    @staticmethod
    def forward(context: Any, node: _Node, *head: Any) -> Tensor:
        context.node = node
        return LazyLogits.unlinked(node)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        node = context.node
        return None, *pieces.gradients_of(node.with_own_graph(), node.logits.call.head, gradient)


def find_heads(module: nn.Module) -> list[nn.Linear]:
    """Returns the widest linear layers, if they look like a head over a vocabulary.

    A wrong choice costs only time. A layer under a hook is left out, since FSDP's hooks take its
    weight away again.
    """
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
    widest = max([_LEAST_CLASSES, *(layer.out_features for layer in layers)])
    heads = [
        layer
        for layer in layers
        if type(layer).forward is nn.Linear.forward
        and layer.out_features == widest > _MOST_EXPANSION * layer.in_features
    ]
    hooked = [part for part in module.modules() if heads and torch_private.has_hooks(part)]
    under_hooks = {layer for part in hooked if part is not module for layer in part.modules()}
    return [head for head in heads if head not in under_hooks]


@contextlib.contextmanager
def lazily(heads: Sequence[nn.Linear], on_computed: Callable[[], None]) -> Iterator[None]:
    """Within, large results of `heads` are lazy. `on_computed` hears if one was needed whole."""
    calls: list[tuple[HeadCall, list[weakref.ref[LazyLogits]]]] = []
    trains = torch.is_grad_enabled()

    def forward(head: nn.Linear, input: Tensor) -> Tensor:
        weight, bias = head.weight, head.bias  # once, since a parametrization computes them
        is_large = input.numel() // head.in_features * head.out_features > pieces.MOST_LOGITS // 2
        if not (is_large and HeadCall.suits(input, weight)):
            return functional.linear(input, weight, bias)
        if trains and not (
            torch.is_grad_enabled() and (input.requires_grad or weight.requires_grad)
        ):
            # Autograd holds neither, so the pass may go on to change them, as a teacher's average.
            weight, bias = trees.map_tensors(Tensor.clone, (weight, bias))
        call = HeadCall(input, weight, bias)
        calls.append((call, []))
        return LazyLogits.of(_Node(Logits.of(call), call.compute, None, calls[-1][1]))

    own = [head for head in heads if "forward" not in vars(head)]
    lazy_here = threads.in_this_thread(forward, elsewhere=nn.Linear.forward)
    with forwards_replaced({head: functools.partial(lazy_here, head) for head in own}):
        yield
    for call, family in calls:
        _made_real([each() for each in family])  # what outlives the pass would see later weights
        if call.was_computed and torch_private.has_values(call.hidden):
            on_computed()
