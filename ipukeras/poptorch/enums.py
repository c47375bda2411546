"""These are PopTorch's enumerations, with PopTorch's values."""

from enum import IntEnum

__all__ = [
    "AnchorMode",
    "AutoStage",
    "CommGroupType",
    "ConnectionType",
    "DataLoaderMode",
    "HalfFloatCastingBehavior",
    "Liveness",
    "MatMulSerializationMode",
    "MeanReductionStrategy",
    "MultiConvPlanType",
    "OutputMode",
    "OverlapMode",
    "ReductionType",
    "SharingStrategy",
    "SyncPattern",
    "VariableRetrievalMode",
]


class OutputMode(IntEnum):
    """Says which micro-batches' results a call returns."""

    Final = 0
    EveryN = 1
    All = 2
    Sum = 3
    Default = 4


class CommGroupType(IntEnum):
    """Says how replicas form groups: neighbours, strides, all in one, or each alone."""

    All = 0
    Consecutive = 1
    Orthogonal = 2
    NoGrouping = 3


class SharingStrategy(IntEnum):
    """Says how the process of an `AsynchronousDataAccessor` starts and passes tensors."""

    SharedMemory = 0
    FileSystem = 1
    Fork = 2
    ForkServer = 3


AnchorMode = OutputMode
AutoStage = IntEnum("AutoStage", "SameAsIpu AutoIncrement", start=0)
ConnectionType = IntEnum("ConnectionType", "Always OnDemand Never", start=0)
DataLoaderMode = IntEnum("DataLoaderMode", "Sync Async AsyncRebatched", start=0)
HalfFloatCastingBehavior = IntEnum(
    "HalfFloatCastingBehavior", "FloatDowncastToHalf HalfUpcastToFloat", start=0
)
Liveness = IntEnum(
    "Liveness", "AlwaysLive OffChipAfterFwd OffChipAfterFwdNoOverlap OffChipAfterEachPhase", start=0
)
MatMulSerializationMode = IntEnum(
    "MatMulSerializationMode", "InputChannels ReducingDim OutputChannels Disabled", start=0
)
MeanReductionStrategy = IntEnum("MeanReductionStrategy", "Running Post PostAndLoss", start=0)
MultiConvPlanType = IntEnum("MultiConvPlanType", "Parallel Serial", start=0)
OverlapMode = IntEnum(
    "OverlapMode", "NoOverlap OverlapAccumulationLoop OverlapDeviceIterationLoop", start=0
)
ReductionType = IntEnum("ReductionType", "Sum Mean NoReduction", start=0)
SyncPattern = IntEnum("SyncPattern", "Full SinglePipeline ReplicaAndLadder", start=0)
VariableRetrievalMode = IntEnum("VariableRetrievalMode", {"OnePerGroup": 0, "AllReplicas": 2})
