"""The graph of a module's layers for TensorBoard, found by watching one forward pass.

Tracing would cost seconds, and refuses keyword inputs and dict outputs.
"""

import collections
import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from ipukeras.compiler_core import trees

_MOST_NODES = 20_000  # TensorBoard cannot lay out more


def _tensors(tree: Any) -> list[Tensor]:
    return trees.flatten(tree)[0]


def _is_layer(module: nn.Module) -> bool:
    return next(module.children(), None) is None


class LayerGraph(TorchFunctionMode):
    """A node for each call of a layer, and for each tensor operation between layers."""

    def __init__(self) -> None:
        from tensorboard.compat.proto.graph_pb2 import GraphDef

        super().__init__()
        self.graph = GraphDef()
        self.graph.versions.producer = 22
        self._makers = WeakTensorKeyDictionary()  # of each tensor: a node's name and its output
        self._counts: collections.Counter[str] = collections.Counter()
        self._scopes: list[str] = []
        self._layers_entered = 0

    @contextlib.contextmanager
    def watching(self, module: nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, part in module.named_modules():
                scope = re.sub(r"[^\w/]", "_", name.replace(".", "/")) or type(part).__name__
                enter = functools.partial(self._enter, scope)
                stack.enter_context(part.register_forward_pre_hook(enter, with_kwargs=True))
                stack.enter_context(part.register_forward_hook(self._leave, with_kwargs=True))
            with self:
                yield

    def _add(self, name: str, kind: str, inputs: list[Tensor], outputs: list[Tensor]) -> Any:
        if len(self.graph.node) >= _MOST_NODES:
            raise ValueError(f"it has more than {_MOST_NODES} nodes")
        self._counts[name] += 1
        name = name if self._counts[name] == 1 else f"{name}({self._counts[name]})"
        sources = dict.fromkeys(self._makers[each] for each in inputs if each in self._makers)
        node = self.graph.node.add(name=name, op=kind, input=sources)
        for number, tensor in enumerate(outputs):
            self._makers[tensor] = f"{name}:{number}" if number else name
            shape = node.attr["_output_shapes"].list.shape.add()
            for size in tensor.shape:
                shape.dim.add(size=size)
        return node

    def _enter(self, scope: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not self._scopes:
            for name, value in [*(("input", each) for each in args), *kwargs.items()]:
                for tensor in _tensors(value):
                    self._add(name, "Input", [], [tensor])
        self._scopes.append(scope)
        self._layers_entered += _is_layer(module)

    def _leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        scope, kind = self._scopes.pop(), type(module).__name__
        if _is_layer(module):
            self._layers_entered -= 1
            # A bare number would say nothing of a layer in a Sequential.
            name = f"{scope}_{kind}" if scope.rpartition("/")[2].isdigit() else scope
            node = self._add(name, kind, _tensors((args, kwargs)), _tensors(output))
            node.attr["settings"].s = module.extra_repr().encode()
        if not self._scopes:
            self._add("output", "Output", _tensors(output), [])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._scopes and not self._layers_entered:
            inputs, kind = _tensors((args, kwargs)), getattr(func, "__name__", "op").strip("_")
            outputs = [args[0]] if kind == "setitem" else _tensors(result)
            if outputs and any(tensor in self._makers for tensor in inputs):
                name = f"{self._scopes[-1]}/{kind}" if len(self._scopes) > 1 else kind
                self._add(name, kind, inputs, outputs)
        return result
