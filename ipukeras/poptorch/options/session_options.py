"""The keys of `Options._Popart` are listed here, and validated at compilation."""

import enum
import numbers
from collections.abc import Mapping
from typing import Any

from ipukeras.poptorch._errors import Error
from ipukeras.poptorch._logging import logger

_LIST = (list, tuple, set, frozenset)
_INT = (numbers.Integral, enum.Enum)
_KINDS: dict[str, Any] = {
    "bool": (numbers.Integral,),
    "int": _INT,
    "number": (numbers.Real,),
    "string": (str,),
    "list": _LIST,
    "dict": (dict,),
}


def _keys(**names_by_kind: str) -> dict[str, str]:
    return {name: kind for kind, names in names_by_kind.items() for name in names.split()}


EFFECTIVE = _keys(
    bool="""enableEngineCaching enableStochasticRounding enableFloatingPointChecks
        groupNormStridedChannelGrouping automaticLossScalingSettings.enabled""",
    int="""autoRecomputation syntheticDataMode automaticLossScalingSettings.updatePeriod
        automaticLossScalingSettings.gradientTensorTrackingMethod""",
    number="""automaticLossScalingSettings.binEdgeLocation
        automaticLossScalingSettings.thresholdUpperCountProportion""",
    string="cachePath",
    list="updatableNamedBuffers automaticLossScalingSettings.toTrackTensors",
)

# Refused unless False or empty.
REFUSED = {
    "customCodelets": "IPU codelets cannot run here; see poptorch.registerCustomOp",
    "instrumentWithHardwareCycleCounter": "counting cycles needs an IPU; use getLatency()",
}

HINTS = _keys(
    bool="""aliasZeroCopy compileEngine constantWeights createImplicitPipeliningFwdOnlyProgram
        decomposeGradSum delayVarUpdates disableGradAccumulationTensorStreams dotOpNames
        disableOptimizerStateTensorStreams enableConstantFoldingOfMultipleConsumers
        enableEfficientOverlapIOTopoCons enableExplicitIR enableExplicitMainLoops
        enableFullyConnectedPass enableInplaceAmbiguityChecking enableLoadAndOffloadRNGState
        enableNonStableSoftmax enableOutlining enableOutliningCopyCostPruning
        enablePrefetchDatastreams enableSerializedMatmuls enableStableNorm
        enableSupportedDataTypeCasting enableVariablesCaching ensureFp32LossScaleTensor
        explicitRecomputation exportPoplarComputationGraph exportPoplarVertexGraph
        opxAliasChecking opxModifyChecking rearrangeAnchorsOnHost rearrangeStreamsOnHost
        scheduleNonWeightUpdateGradientConsumersEarly separateCallOpPdfs
        stashAllTensorsInferencePipeline strictOpVersions useHostCopyOps useLoopCandidateCreator
        batchSerializationSettings.concatOnExecutionPhaseChange
        batchSerializationSettings.concatOnPipelineStageChange
        batchSerializationSettings.concatOnVirtualGraphChange
        replicatedCollectivesSettings.mergeAllGatherCollectives
        replicatedCollectivesSettings.mergeAllReduceCollectives
        replicatedCollectivesSettings.mergeReduceScatterCollectives
        replicatedCollectivesSettings.prepareScheduleForMergingCollectives""",
    int="""defaultBufferingDepth defaultPrefetchBufferingDepth finalDotOp firstDotOp
        looseThresholdAtPeak mergeVarUpdate mergeVarUpdateMemThreshold numIOTiles patterns_level
        subgraphCopyingStrategy swapLimitScheduler transitiveClosureOptimizationThreshold
        virtualGraphMode accumulateOuterFragmentSettings.schedule
        batchSerializationSettings.batchSchedule batchSerializationSettings.factor
        batchSerializationSettings.method batchSerializationSettings.transformContext
        executionPhaseSettings.accumulatorIOSchedule executionPhaseSettings.activationIOSchedule
        executionPhaseSettings.optimizerStateIOSchedule executionPhaseSettings.phases
        executionPhaseSettings.schedule executionPhaseSettings.stages
        executionPhaseSettings.weightIOSchedule""",
    number="outlineSequenceBreakCost outlineThreshold timeLimitScheduler",
    string="""kahnTieBreaker logDir partialsTypeMatMuls saveInitializersToFile
        serializedPoprithmsShiftGraphsDir""",
    list="""dotChecks hardwareInstrumentations
        accumulateOuterFragmentSettings.excludedVirtualGraphs""",
    dict="""bufferingDepthMap convolutionOptions engineOptions gclOptions lstmOptions matmulOptions
        patterns prefetchBufferingDepthMap reportOptions""",
)

# What `toDict` holds beside the session options. Their setters have checked them.
_OWN = _keys(
    bool="broadcast_buffers auto_round_num_ipus use_model separate_backward_phase",
    int="""device_iterations replication_factor input_group_size input_cgt output_mode
        output_return_period connection_type max_repeat_logs sync_pattern random_seed ipu_version
        ipu_id execution_mode tensors_liveness gradient_accumulation distributed_process_id
        accumulation_and_replication_reduction_type num_distributed_processes
        meanAccumulationAndReplicationReductionStrategy""",
    string="log_dir model_name",
    dict="""anchored_tensors available_memory_proportion location_activation location_weight
        location_optimizer location_accumulator""",
)

_RANGES = {
    "autoRecomputation": (0, 4),
    "syntheticDataMode": (0, 3),
    "automaticLossScalingSettings.binEdgeLocation": (0, 1),
    "automaticLossScalingSettings.thresholdUpperCountProportion": (0, 1),
    "automaticLossScalingSettings.gradientTensorTrackingMethod": (0, 2),
    "automaticLossScalingSettings.updatePeriod": (1, 2**31),
}


def _check(key: str, value: Any) -> None:
    found = type(value).__name__
    if not any(isinstance(value, kinds) for kinds in _KINDS.values()):
        raise Error(f"Unknown value type {found} for option {key}")
    if key in REFUSED:
        if value:
            raise Error(f"Option {key}={value!r} is not supported: {REFUSED[key]}.")
        return
    kind = EFFECTIVE.get(key) or HINTS.get(key) or _OWN.get(key)
    if kind is None:
        raise Error(f"Unknown {found} option {key}")
    if not isinstance(value, _KINDS[kind]):
        raise Error(f"Unknown {found} option {key}: it takes a value of type {kind}, not {value!r}")
    if key in _RANGES:
        low, high = _RANGES[key]
        if not low <= getattr(value, "value", value) <= high:
            raise Error(f"Option {key} must be from {low} to {high}, got {value!r}.")


def _text(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(getattr(value, "value", value))


def validate(values: Mapping[str, Any]) -> None:
    """Checks the result of `Options.toDict()`, and logs each value at the debug level."""
    for key, value in values.items():
        _check(key, value)
        if isinstance(value, dict):
            for name, item in value.items():
                logger.debug("poptorch.Options set %s[%s] to %s", key, name, _text(item))
        elif isinstance(value, _LIST):
            for item in value:
                logger.debug("poptorch.Options added %s to %s", _text(item), key)
        else:
            logger.debug("poptorch.Options set %s to value %s", key, _text(value))
    if "use_model" in values:
        state = "Enabled" if values["use_model"] else "Disabled"
        logger.info("From the user configuration: Ipu model: %s (a hint only)", state)
