"""`replicaGrouping` gives each group of replicas its own row of a parameter."""

import functools

from torch import nn

from ipukeras.poptorch._errors import require_int, require_type
from ipukeras.poptorch.enums import CommGroupType, VariableRetrievalMode
from ipukeras.poptorch.executor.batching import group_of

_METHODS = ("replicaGrouping", "perReplica")


class ReplicaGroups:
    """Gives a module's parameters the method `replicaGrouping`, from wrapping until compilation."""

    def __init__(self, module: nn.Module, replicas: int) -> None:
        self.groups: dict[str, list[int]] = {}  # by parameter, each replica's group
        self.host_rows: dict[str, list[int]] = {}  # those that the host keeps once a replica
        self._replicas = replicas
        self._lent: list[tuple[nn.Parameter, _Method]] = []
        self._module = module
        if replicas > 1:  # else it waits until a parameter is reached through the executor
            self.lend()

    def lend(self) -> None:
        if self._lent:
            return
        for name, parameter in self._module.named_parameters():
            method = _Method(self._group, name, parameter)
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


class _Method(functools.partial):
    def __reduce__(self) -> tuple[type, tuple]:
        return tuple, ()  # a saved parameter must not drag the executor along
