"""This module stands in for `popdist.poptorch`."""

from typing import Any, NoReturn

from ipukeras.poptorch import options
from ipukeras.poptorch._errors import require_int
from ipukeras.poptorch.options.groups import _DistributedOptions


def _refuse(what: str) -> NoReturn:
    raise RuntimeError(f"Cannot call {what} with popdist.poptorch.Options: poprun decides that.")


class _Fixed(_DistributedOptions):
    def __init__(self) -> None:
        options.OptionGroup.__init__(self)
        super().configureProcessId(0, 1)

    def configureProcessId(self, *_: Any, **__: Any) -> NoReturn:
        _refuse("Distributed.configureProcessId, setEnvVarNames or disable")


class Options(options.Options):
    """These are the options of process 0 of 1."""

    def __init__(self, ipus_per_replica: int | None = None) -> None:
        super().__init__()
        if ipus_per_replica is not None:
            require_int("ipus_per_replica", ipus_per_replica)
        vars(self)["Distributed"] = _Fixed()

    def useIpuId(self, ipu_id: int) -> NoReturn:
        _refuse("useIpuId")

    def replicationFactor(self, replication_factor: int) -> NoReturn:
        _refuse("replicationFactor")
