"""`replicaGrouping` gives each group of replicas its own row of a parameter."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from ipukeras.compiler_core import Opaque
from ipukeras.poptorch._errors import require_int, require_type
from ipukeras.poptorch.enums import CommGroupType, VariableRetrievalMode
from ipukeras.poptorch.executor.batching import group_of

_METHODS = ("replicaGrouping", "perReplica")


class LentMethod(Opaque):
    """An executor puts this on the user's module or parameter, whose copies must not have it."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[type, tuple]:
        return tuple, ()


class ReplicaGroups:
    """Gives a module's parameters the method `replicaGrouping`, from wrapping until compilation."""

    def __init__(self, module: nn.Module, replicas: int) -> None:
        self.groups: dict[str, list[int]] = {}  # by parameter, each replica's group
        self.host_rows: dict[str, list[int]] = {}  # those that the host keeps once a replica
        self._replicas = replicas
        self._lent: list[tuple[nn.Parameter, LentMethod]] = []
        self._module = module
        if replicas > 1:  # else it waits until a parameter is reached through the executor
            self.lend()

    def lend(self) -> None:
        if self._lent:
            return
        for name, parameter in self._module.named_parameters():
            method = LentMethod(functools.partial(self._group, name, parameter))
            self._lent.append((parameter, method))
            vars(parameter).update(dict.fromkeys(_METHODS, method))

    def _group(
        self,
        name: str,
        parameter: nn.Parameter,
        comm_group_type: CommGroupType,
        shards: int,
        variable_retrieval_mode: VariableRetrievalMode,
    ) -> None:
        kind = require_type("comm_group_type", comm_group_type, CommGroupType)
        require_type("variable_retrieval_mode", variable_retrieval_mode, VariableRetrievalMode)
        replicas, shards = self._replicas, require_int("shards", shards, minimum=0)
        size = {CommGroupType.All: replicas, CommGroupType.NoGrouping: 1}.get(kind, shards)
        if not size or replicas % size:
            raise ValueError(f"shards={shards} must divide the replication factor, {replicas}.")
        per_replica = variable_retrieval_mode == VariableRetrievalMode.AllReplicas
        rows = replicas if per_replica else replicas // size
        self.groups.pop(name, None)
        self.host_rows.pop(name, None)
        if rows == 1:
            return
        if parameter.shape[:1] != (rows,):
            raise ValueError(
                f"This grouping needs {rows} rows in dimension 0 of {name}, whose shape is "
                f"{tuple(parameter.shape)}."
            )
        self.groups[name] = [group_of(replica, replicas, size, kind) for replica in range(replicas)]
        if per_replica:
            self.host_rows[name] = self.groups[name]

    def take_back(self) -> None:
        for parameter, method in self._lent:
            for name in _METHODS:
                if vars(parameter).get(name) is method:
                    del vars(parameter)[name]
        self._lent = []
