"""Disposable copies of the user's objects, for passes that are no real work.

A copy shares the memory of its weights with the original, so it takes only milliseconds.
"""

import collections
import contextlib
import copy
import functools
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ipukeras.compiler_core.introspection import reach, rng
from ipukeras.compiler_core.introspection.reach import Binding, Reach
from ipukeras.compiler_core.introspection.snapshot import Snapshot
from ipukeras.compiler_core.utils import allocator, torch_private, trees

_MOST_ARRAY_BYTES = 2**20  # a larger NumPy array is taken for data, and is shared


class _WriteGuard(torch_private.TorchDispatchMode):
    """Saves the memory of each of `tensors` before its first write, and at the end restores it."""

    supports_higher_order_operators = True

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()
        storages = (tensor.untyped_storage() for tensor in tensors if _has_own_memory(tensor))
        self._unwritten = {id(storage): storage for storage in storages}
        self._saved: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        names = torch_private.written_arguments(op, undeclared=("running_mean", "running_var"))
        written = [args[at] if at < len(args) else kwargs.get(name) for at, name in names.items()]
        for tensor in filter(_has_own_memory, trees.flatten(written)[0] if written else ()):
            if (storage := self._unwritten.pop(id(tensor.untyped_storage()), None)) is not None:
                with torch_private.with_values():
                    self._saved.append((storage, storage.clone()))
        return op(*args, **kwargs)

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        for storage, before in self._saved:
            if storage.nbytes() != before.nbytes():
                storage.resize_(before.nbytes())
            storage.copy_(before)


def _is_wrapper(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def _has_own_memory(tensor: Tensor) -> bool:
    if _is_wrapper(tensor) or nn.parameter.is_lazy(tensor):
        return False
    return tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested)


def _copy_of_tensor(tensor: Tensor, is_cloned: bool) -> Tensor | None:
    """Returns None for one that only stands for another, as lazy logits that were kept do."""
    if nn.parameter.is_lazy(tensor):
        kind: Any = type(tensor)
        return kind(tensor.requires_grad, tensor.data.device, tensor.data.dtype)
    values = tensor.data.clone() if is_cloned else tensor.data
    if type(values) is not type(tensor) and _is_wrapper(tensor):
        return None
    values = values if type(values) is type(tensor) else values.as_subclass(type(tensor))
    return values.requires_grad_(tensor.requires_grad and tensor.is_leaf)


def _empty_like(container: Any) -> Any:
    if type(container) in (collections.OrderedDict, dict, list, set):
        return type(container)()
    base: Any = next(kind for kind in reach.CONTAINERS if isinstance(container, kind))
    empty = base.__new__(type(container))
    if isinstance(container, collections.deque):
        base.__init__(empty, (), container.maxlen)
    if isinstance(container, collections.defaultdict):
        empty.default_factory = container.default_factory
    return empty


def _can_be_forked(value: Any) -> bool:
    """Whether it is a stream of numbers or a small array, which a pass might change in place."""
    if isinstance(value, np.ndarray):
        return value.nbytes <= _MOST_ARRAY_BYTES
    is_global = value is torch.default_generator  # which `rng.preserved` puts back
    return isinstance(value, reach.Generator | Iterator) and not is_global


class Copies:
    """A copy of each object that `found` holds. What cannot be copied is shared."""

    def __init__(self, found: Reach, clones_buffers: bool) -> None:
        self._copies: dict[int, Any] = {}
        self._originals: dict[int, Any] = {}
        layers = [each for each in found.instances if isinstance(each, nn.Module)]
        # A library's own kernel may write a buffer, which no guard would see.
        buffers = {id(buffer) for layer in layers for buffer in layer.buffers(recurse=False)}
        for tensor in found.tensors:
            copied = _copy_of_tensor(tensor, clones_buffers and id(tensor) in buffers)
            if copied is not None:
                self._note(tensor, copied)
        for container in found.containers:
            self._note(container, _empty_like(container))
        for instance in found.instances:
            with contextlib.suppress(TypeError):  # a part of its state is kept by C code
                is_namespace = isinstance(instance, types.SimpleNamespace)
                base: Any = types.SimpleNamespace if is_namespace else object
                self._note(instance, base.__new__(type(instance)))
        for other in filter(_can_be_forked, found.others):
            with contextlib.suppress(TypeError, NotImplementedError):  # such as an open file
                fork = copy.copy if isinstance(other, Iterator) else copy.deepcopy
                self._note(other, fork(other))
        owners = [each for each in (*found.instances, *found.tensors) if id(each) in self._copies]
        owners += [each for each in found.containers if type(each) not in reach.CONTAINERS]
        self._fill(found.containers, owners)

    def _note(self, original: Any, copied: Any) -> None:
        self._copies[id(original)], self._originals[id(copied)] = copied, original

    def _fill(self, containers: list[Any], owners: list[Any]) -> None:
        for owner in owners:
            if hasattr(owner, "__dict__"):
                self._note(vars(owner), vars(self.of(owner)))
            for name in reach.slots_of(owner):
                Binding(self.of(owner), name).set(self.of(Binding(owner, name).get()))
        # Sets and keys come last, since an object may need its attributes to be hashed.
        attributes = {id(getattr(owner, "__dict__", None)) for owner in owners}
        for container in sorted(containers, key=lambda each: id(each) not in attributes):
            if not reach.is_empty(container):
                members, of = reach.members_of(container), self.of
                is_dict = isinstance(container, dict)
                copied = [(of(k), of(v)) for k, v in members] if is_dict else map(of, members)
                reach.set_members(of(container), copied)

    def of(self, value: Any) -> Any:
        """Returns what stands for `value` among the copies."""
        if id(value) in self._copies:
            return self._copies[id(value)]
        kind: Any = type(value)
        if kind in reach.SCALARS:
            return value
        if kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
            members = list(map(self.of, value))
            is_shared = all(new is old for new, old in zip(members, value, strict=True))
            return value if is_shared else tuple.__new__(kind, members)
        if kind is types.MethodType and id(value.__self__) in self._copies:
            return kind(value.__func__, self.of(value.__self__))
        if kind is types.BuiltinMethodType and id(value.__self__) in self._copies:
            return getattr(self.of(value.__self__), value.__name__)
        if kind is weakref.ref and id(value()) in self._copies:
            return kind(self.of(value()))
        if kind is functools.partial:
            keywords = {name: self.of(each) for name, each in value.keywords.items()}
            partial = kind(self.of(value.func), *self.of(value.args), **keywords)
            vars(partial).update(vars(value))
            return partial
        return value

    def original_of(self, value: Any) -> Any:
        """Returns what `value` is a copy of, or else `value` itself."""
        return self._originals.get(id(value), value)


@contextlib.contextmanager
def disposable(*roots: Any, has_values: bool = True) -> Iterator[Copies]:
    """Yields copies of all that `roots` can reach. Nothing that is done to them lasts.

    Functions and classes are not copied. Their globals, attributes and closures name the copies
    for the time being, and are then bound as before. Without `has_values`, the caller runs the
    copies only on tensors that have none. A `Reach` that is up to date may stand for the roots.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(allocator.collecting_rarely())
        found = roots[0] if roots and isinstance(roots[0], Reach) else Reach(*roots)
        copies = Copies(found, clones_buffers=has_values)
        uncopied = [each for each in found.others if isinstance(each, nn.Module)]  # TorchScript
        shared = [*found.tensors, *(weight for each in uncopied for weight in each.parameters())]
        stack.enter_context(rng.preserved({tensor.device for tensor in shared}))
        for layer in uncopied:
            stack.callback(Snapshot(Reach(layer), layer).restore)
        for binding in found.bindings:
            stack.callback(binding.set, value := binding.get())
            if (copied := copies.of(value)) is not value:
                binding.set(copied)
        # A `forward` may write its weight, as `Embedding(max_norm=)` does. Even among tensors
        # without values, torch carries out a write whose arguments are all real.
        stack.enter_context(_WriteGuard(shared))
        if has_values:
            stack.enter_context(torch_private.without_compiling())
        for cached in found.others:
            if type(cached) is reach.CachedFunction and not has_values:
                # It must not keep a tensor that has no values.
                stack.callback(reach.forget_if_grown, cached, cached.cache_info().misses)
        yield copies
