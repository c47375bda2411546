"""These classes describe a session's options and its device."""

import copy
import dataclasses
import enum
import warnings
from typing import Any, Self

import torch

from ipukeras.popart.errors import did_you_mean, popart_exception, positive_count


class ReductionType(enum.IntEnum):
    Sum = 0
    Mean = 1
    NoReduction = 2


class RecomputationType(enum.IntEnum):
    NoRecompute = 0
    Standard = 1
    NormOnly = 2
    Pipeline = 3
    RecomputeAll = 4


class VirtualGraphMode(enum.IntEnum):
    Off = 0
    Manual = 1
    Auto = 2


class SubgraphCopyingStrategy(enum.IntEnum):
    OnEnterAndExit = 0
    JustInTime = 1


class AccumulateOuterFragmentSchedule(enum.IntEnum):
    """PopTorch scripts pass these values to `Options._Popart.set`."""

    Scheduler = 0
    Serial = 1
    OverlapCycleOptimized = 2
    OverlapMemoryOptimized = 3


CHOICES: dict[str, list[enum.IntEnum]] = {
    "accumulationAndReplicationReductionType": [ReductionType.Sum, ReductionType.Mean],
    "autoRecomputation": list(RecomputationType),
    "virtualGraphMode": list(VirtualGraphMode),
}

# These tune how Poplar lays a program out on an IPU, and never change a result.
HARDWARE_OPTIONS: dict[str, Any] = {
    "aliasZeroCopy": False,
    "cachePath": "session_cache",
    "constantWeights": True,
    "convolutionOptions": {},
    "disableGradAccumulationTensorStreams": False,
    "enableEngineCaching": False,
    "enableExplicitMainLoops": False,
    "enableOutlining": True,
    "enablePrefetchDatastreams": True,
    "engineOptions": {},
    "explicitRecomputation": False,
    "matmulOptions": {},
    "outlineThreshold": 1.0,
    "rearrangeAnchorsOnHost": True,
    "reportOptions": {},
    "subgraphCopyingStrategy": SubgraphCopyingStrategy.OnEnterAndExit,
    "useHostCopyOps": False,
}


@dataclasses.dataclass
class SessionOptions:
    """Says how a session executes its graph. A session reads these once, when it is made."""

    enableGradientAccumulation: bool = False
    accumulationFactor: int = 1
    enableReplicatedGraphs: bool = False
    replicatedGraphCount: int = 1
    accumulationAndReplicationReductionType: ReductionType = ReductionType.Sum
    autoRecomputation: RecomputationType = RecomputationType.NoRecompute
    virtualGraphMode: VirtualGraphMode = VirtualGraphMode.Off
    enablePipelining: bool = False
    enableStochasticRounding: bool = False
    jitCompile: bool = False

    def __post_init__(self) -> None:
        vars(self).update(copy.deepcopy(HARDWARE_OPTIONS))

    def __setattr__(self, name: str, value: Any) -> None:
        known = [*self.__dataclass_fields__, *HARDWARE_OPTIONS]
        if name not in known:
            raise AttributeError(
                f"SessionOptions.{name} is not supported. {did_you_mean(name, known)}"
            )
        super().__setattr__(name, value)


def checked_options(options: SessionOptions | None, training: bool) -> SessionOptions:
    """Returns a private copy of the options, or raises for a combination that cannot run."""
    options = SessionOptions() if options is None else copy.deepcopy(options)
    if not isinstance(options, SessionOptions):
        raise popart_exception(f"userOptions={options!r} must be a popart.SessionOptions.")
    if options.enableGradientAccumulation and not training:
        raise popart_exception(
            "Gradient Accumulation only available when training. Set "
            "enableGradientAccumulation to False, and raise the DataFlow's batchesPerStep."
        )
    for switch, count in [
        ("enableGradientAccumulation", "accumulationFactor"),
        ("enableReplicatedGraphs", "replicatedGraphCount"),
    ]:
        if positive_count(count, getattr(options, count)) > 1 and not getattr(options, switch):
            raise popart_exception(f"{switch} is false, but {count} > 1. Set {switch} to True.")
    for name, choices in CHOICES.items():
        if getattr(options, name) not in choices:
            allowed = ", ".join(f"{type(choice).__name__}.{choice.name}" for choice in choices)
            raise popart_exception(f"{name}={getattr(options, name)!r} must be one of {allowed}.")
    changed = [name for name, value in HARDWARE_OPTIONS.items() if getattr(options, name) != value]
    if changed:
        warnings.warn(
            f"These options tune IPU hardware and have no effect here: {', '.join(changed)}.",
            stacklevel=4,
        )
    return options


@dataclasses.dataclass(frozen=True)
class DeviceInfo:
    """Names the torch device that stands in for any number of IPUs."""

    torch_device: str

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()

    def attach(self) -> bool:
        return True

    def detach(self) -> None:
        """Does nothing: a torch device is shared, not held."""


class CommGroupType(enum.IntEnum):
    All = 0
    Consecutive = 1
    Orthogonal = 2
    Ungrouped = 3


class VariableRetrievalMode(enum.IntEnum):
    OnePerGroup = 0
    AllReduceReplicas = 1
    AllReplicas = 2


@dataclasses.dataclass
class CommGroup:
    """Says which replicas share something."""

    type: CommGroupType = CommGroupType.All
    replicaGroupSize: int = 0


@dataclasses.dataclass
class VariableSettings:
    """Says which replicas share a weight."""

    sharedVariableDomain: CommGroup = dataclasses.field(default_factory=CommGroup)
    retrievalMode: VariableRetrievalMode = VariableRetrievalMode.OnePerGroup

    def getSharedVariableDomain(self) -> CommGroup:
        return self.sharedVariableDomain

    def getRetrievalMode(self) -> VariableRetrievalMode:
        return self.retrievalMode

    def getRealGroupSize(self, replicaCount: int) -> int:
        group = self.sharedVariableDomain
        sizes = {CommGroupType.All: replicaCount, CommGroupType.Ungrouped: 1}
        return sizes.get(group.type, group.replicaGroupSize)

    def getGroupCount(self, replicaCount: int) -> int:
        return replicaCount // positive_count(
            "replicaGroupSize", self.getRealGroupSize(replicaCount)
        )

    def numReplicasReturningVariable(self, replicaCount: int) -> int:
        is_each = self.retrievalMode == VariableRetrievalMode.AllReplicas
        return replicaCount if is_each else self.getGroupCount(replicaCount)


class DeviceManager:
    """Hands out devices. Settings that describe IPU hardware are accepted and change nothing."""

    def createCpuDevice(self) -> DeviceInfo:
        return DeviceInfo("cpu")

    def createIpuModelDevice(self, options: dict[str, Any] | None = None) -> DeviceInfo:
        return DeviceInfo("cpu")

    def acquireAvailableDevice(self, numIpus: int = 1, tilesPerIpu: int = 0) -> DeviceInfo:
        """Returns the CUDA device if there is one, and otherwise the CPU."""
        positive_count("numIpus", numIpus)
        return DeviceInfo("cuda" if torch.cuda.is_available() else "cpu")
