"""The device has its own copy of a module's tensors, which returns to the host when needed.

An executor runs the user's module itself, with the device's attributes put in for the length of a
call. After training, the host's tensors are watched, so that the first use of one downloads them
all. The download ends the watch, and leaves the module exactly as it was built.
"""

import collections
import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ipukeras.compiler_core import torch_private, trees
from ipukeras.poptorch._errors import Error
from ipukeras.poptorch.executor.batching import is_expanded, stored_type
from ipukeras.poptorch.forward.casting import check_recurrent_input, tensors_in

Table = dict[str, torch.Tensor | None]
Finder = Callable[[], torch.Tensor]

# Reading these says nothing about a tensor's values, so `zero_grad` and the like download nothing.
_METADATA = ("grad", "shape", "dtype", "device", "requires_grad", "is_leaf")
_METADATA_GETTERS = [getattr(torch.Tensor, name).__get__ for name in _METADATA]

_device_copies: "weakref.WeakSet[DeviceCopy]" = weakref.WeakSet()


class _WatchedTable(collections.UserDict):
    """Stands in for a module's table of parameters or buffers while they are out of date."""

    def __init__(self, table: Table, refresh: Callable[[], None]) -> None:
        self.data = table
        self._refresh = refresh

    def _fresh(self) -> Table:
        self._refresh()
        return self.data

    def __getitem__(self, name: str) -> torch.Tensor | None:
        return self._fresh()[name]

    def __setitem__(self, name: str, tensor: torch.Tensor | None) -> None:
        self._fresh()[name] = tensor

    def __delitem__(self, name: str) -> None:
        del self._fresh()[name]

    def copy(self) -> Any:
        return self._fresh().copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.copy(),)


def _watched_type(kind: type, up_to_date: Callable[[Any], Any]) -> type:
    """Makes a subclass for tensors that are out of date, which the user may hold elsewhere."""

    class Watched(kind):
        @classmethod
        def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func not in _METADATA_GETTERS:
                args, kwargs = up_to_date((args, kwargs))
            watched = [item for item in tensors_in((args, kwargs)) if type(item) is cls]
            for tensor in watched:
                tensor.__class__ = kind
            try:
                return func(*args, **(kwargs or {}))
            finally:
                for tensor in watched:
                    tensor.__class__ = cls

        def __deepcopy__(self, memo: dict[int, Any]) -> Any:
            return copy.deepcopy(up_to_date(self), memo)

        def __reduce_ex__(self, protocol: Any) -> Any:
            return up_to_date(self).__reduce_ex__(protocol)

    return Watched


def _current(owner: nn.Module, table: str, name: str) -> torch.Tensor:
    return vars(owner)[table][name]


def _constant(value: Any, device: torch.device) -> Any:
    """Returns an attribute as it stands at compilation, safe from later changes on the host."""
    if isinstance(value, torch.Tensor):
        return value.detach().to(device, stored_type(value), copy=True)
    holds_submodules = type(value) is dict and any(isinstance(v, nn.Module) for v in value.values())
    return dict(value) if holds_submodules else value


class DeviceCopy:
    """`download` is the executor's `copyWeightsToHost`, looked up when it is needed.

    `modes` overrides the `training` flags of the submodules that it names. `rows` names parameters
    that the host keeps with a row for each replica and the device with one for each group, and
    gives each replica's group.
    """

    def __init__(
        self,
        module: nn.Module,
        device: torch.device,
        modes: Mapping[str, bool],
        download: Callable[[], None],
        rows: dict[str, list[int]],
    ) -> None:
        self.is_ahead = False  # the host has not read this copy's training
        self.is_behind = False  # this copy has not read another executor's training
        self.tensors: dict[str, torch.Tensor] = {}  # a tied tensor has its first name
        self.names: dict[torch.Tensor, str] = {}  # by the host's tensor
        # Each gives what the module now holds there: the host's tensor, the device's or a trace's.
        self.finders: dict[str, Finder] = {}
        self.modes: dict[str, bool] = {}
        self.attributes: list[tuple[nn.Module, dict[str, Any]]] = []
        self.device, self._download, self._rows = device, download, rows
        self._is_installed = False
        self._tables: list[tuple[nn.Module, str, Table, str]] = []
        self._watched_types: dict[type, type] = {}
        self._watched: list[tuple[torch.Tensor, type]] = []
        for path, owner in module.named_modules():
            if isinstance(owner, torch.jit.ScriptModule):
                raise Error(f"{path or 'The model'} is TorchScript: wrap the original module.")
            attributes = {key: _constant(value, device) for key, value in vars(owner).items()}
            for table in torch_private.TENSOR_TABLES:
                attributes[table] = self._copy_table(f"{path}." if path else "", owner, table)
            attributes["training"] = self.modes[path] = modes.get(path, owner.training)
            if isinstance(owner, nn.RNNBase):
                attributes["check_input"] = functools.partial(check_recurrent_input, owner)
            self.attributes.append((owner, attributes))
        self.buffers = {n: t for n, t in self.tensors.items() if not isinstance(t, nn.Parameter)}
        _device_copies.add(self)

    def _copy_table(self, prefix: str, owner: nn.Module, table: str) -> Table:
        copies: Table = {}
        for name, host in vars(owner)[table].items():
            if host is not None and host not in self.names:
                if nn.parameter.is_lazy(host):
                    raise Error(f"{prefix}{name} has no shape yet: run the model once on the host.")
                tensor = self._as_on_device(prefix + name, host.detach())
                tensor = tensor.to(self.device, stored_type(tensor), copy=True)
                if isinstance(host, nn.Parameter):
                    tensor = nn.Parameter(tensor, host.requires_grad)
                    torch_private.copy_gradient_hooks(host, tensor)
                self.tensors[prefix + name] = tensor
                self.finders[prefix + name] = functools.partial(_current, owner, table, name)
                self.names[host] = prefix + name
            copies[name] = None if host is None else self.tensors[self.names[host]]
        if copies:
            self._tables.append((owner, table, copies, prefix))
        return copies

    def _as_on_device(self, name: str, host: torch.Tensor) -> torch.Tensor:
        if groups := self._rows.get(name):
            return host[[groups.index(group) for group in range(max(groups) + 1)]]
        return host

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Gives every submodule the attributes that it was compiled with."""
        hosts = [(owner, vars(owner)) for owner, _ in self.attributes]
        self._is_installed = True
        try:
            for owner, attributes in self.attributes:
                object.__setattr__(owner, "__dict__", attributes)
            yield
        finally:
            self._is_installed = False
            for owner, attributes in hosts:
                object.__setattr__(owner, "__dict__", attributes)

    def entries(self) -> Table:
        """Returns every name in the device's tables, those of tied tensors included."""
        return {
            prefix + name: tensor
            for _, _, copies, prefix in self._tables
            for name, tensor in copies.items()
        }

    def _copies_of_same_weights(self) -> list["DeviceCopy"]:
        others = [other for other in _device_copies if other is not self]
        return [other for other in others if not self.names.keys().isdisjoint(other.names)]

    def catch_up(self) -> bool:
        """Takes in whatever another executor has taught these weights, and says if it did."""
        if len(_device_copies) > 1:
            for other in self._copies_of_same_weights():
                other.refresh_host()
        if was_behind := self.is_behind:
            self.upload()
        return was_behind

    def refresh_host(self) -> None:
        if self.is_ahead:
            self._download()
            self._end_watch()

    def _up_to_date(self, tree: Any) -> Any:
        """Serves a use of the host's tensors. During a call, the device's take their place."""
        if not self._is_installed:
            self.refresh_host()
            return tree
        return trees.map_tensors(lambda t: self.tensors.get(self.names.get(t, ""), t), tree)

    @torch.no_grad()
    def upload(self, names: list[str] | None = None) -> None:
        """Overwrites the device's tensors, all of them by default, with the host's."""
        if names is None:
            self._end_watch()
            self.is_behind = False
        else:  # the other tensors' training must not be lost
            self.refresh_host()
        for name in self.tensors if names is None else names:
            host, tensor = self.finders[name](), self.tensors[name]
            self.names.setdefault(host, name)
            host = self._as_on_device(name, host)
            if host.shape != tensor.shape:
                raise Error(
                    f"Shape mismatch for {name}: expected {tensor.shape} but got {host.shape}. "
                    "Call destroy(), so that the next call compiles again."
                )
            tensor.copy_(host)

    @torch.no_grad()
    def download(self) -> None:
        was_ahead = self.is_ahead
        self._end_watch()
        for name, tensor in self.tensors.items():
            host = self.finders[name]()
            if host.layout is torch.strided and is_expanded(host):
                host.data = host.clone(memory_format=torch.contiguous_format)
            host.copy_(tensor[self._rows[name]] if name in self._rows else tensor)
        if was_ahead:
            for other in self._copies_of_same_weights():
                other.is_behind = True

    def note_training(self) -> None:
        """Notes that the host's tensors are now out of date, and begins to watch them."""
        if self.is_ahead:
            return
        for owner, table, _, _ in self._tables:
            for tensor in vars(owner)[table].values():
                if tensor is not None and type(tensor) not in self._watched_types.values():
                    kind = type(tensor)
                    if kind not in self._watched_types:
                        self._watched_types[kind] = _watched_type(kind, self._up_to_date)
                    self._watched.append((tensor, kind))
                    tensor.__class__ = self._watched_types[kind]
            vars(owner)[table] = _WatchedTable(vars(owner)[table], self.refresh_host)
        self.is_ahead = True

    def _end_watch(self) -> None:
        if not self.is_ahead:
            return
        self.is_ahead = False
        for owner, table, _, _ in self._tables:
            vars(owner)[table] = vars(owner)[table].data
        for tensor, kind in self._watched:
            tensor.__class__ = kind
        self._watched = []

    def close(self) -> None:
        _device_copies.discard(self)
