"""These are the groups inside `Options`: `Training`, `Precision`, `Distributed` and the rest."""

import copy
import os
from collections.abc import Mapping
from typing import Any, Self

import torch

from ipukeras.poptorch._errors import require, require_bool, require_int, require_type
from ipukeras.poptorch._logging import logger
from ipukeras.poptorch.enums import HalfFloatCastingBehavior, MeanReductionStrategy, ReductionType

_COUNTS = {
    *("device_iterations", "replication_factor", "input_group_size", "output_return_period"),
    *("gradient_accumulation", "num_distributed_processes"),
}


class OptionGroup:
    """Holds named values that read back as attributes, and can be frozen."""

    _values: dict[str, Any]
    _frozen = False

    def __init__(self, **defaults: Any) -> None:
        self._values = defaults

    def set(self, **values: Any) -> Self:
        """Changes existing options by their attribute names."""
        self._check_unfrozen()
        for name, value in values.items():
            require(
                self.exists(name), f"Invalid option {name}: the options are {list(self._values)}."
            )
            kind = type(self._values[name])
            require_type(name, value, kind)
            if kind is int and name != "random_seed":
                require_int(name, value, minimum=int(name in _COUNTS))
        return self.createOrSet(**values)

    def createOrSet(self, **values: Any) -> Self:
        self._check_unfrozen()
        self._values.update(values)
        return self

    def exists(self, option: str) -> bool:
        return option in self._values

    def deleteIfExists(self, option: str) -> None:
        self._check_unfrozen()
        self._values.pop(option, None)

    def toDict(self) -> dict[str, Any]:
        return dict(self._values)

    def _check_unfrozen(self) -> None:
        if self._frozen:
            raise AttributeError(
                "Can't modify frozen Options: they were given to a model or DataLoader. "
                "Change a copy, made with clone()."
            )

    def __getattr__(self, name: str) -> Any:
        values = self.__dict__.get("_values", {})
        if name not in values:
            raise AttributeError(f"{type(self).__name__} has no option {name!r}, or it is not set.")
        return values[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or isinstance(value, OptionGroup):
            super().__setattr__(name, value)
        else:  # or `options.deviceIterations = 4` would be accepted, and do nothing
            OptionGroup.set(self, **{name: value})

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__dict__.update(copy.deepcopy(self.__dict__, memo), _frozen=False)
        return twin

    def _describe(self) -> list[str]:
        return [f"{name}={value!r}" for name, value in self._values.items()]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self._describe())})"


class _PopartOptions(OptionGroup):
    """Holds PopART's session options, by key. They are validated at compilation."""

    @property
    def options(self) -> dict[str, Any]:
        return self._values

    def set(self, key: str, value: Any) -> Self:  # type: ignore[override]
        return self.createOrSet(**{require_type("key", key, str): value})

    def _merge(self, key: str, entries: Mapping[str, Any]) -> Self:
        return self.set(key, {**self._values.get(key, {}), **entries})

    def setEngineOptions(self, engine_options: Mapping[str, str]) -> Self:
        return self._merge("engineOptions", require_type("engine_options", engine_options, dict))

    def setPatterns(self, patterns: Mapping[str, bool], level: int = 2) -> Self:
        require(level in range(4), f"level must be 0, 1, 2 or 3, got {level!r}.")
        patterns = dict(require_type("patterns", patterns, dict))
        return self.createOrSet(patterns_level=int(level), patterns=patterns)


class _JitOptions(OptionGroup):
    def traceModel(self, trace_model: bool) -> Self:
        self._check_unfrozen()
        if require_bool("trace_model", trace_model):
            raise ValueError("Jit.traceModel(True) is no longer supported: remove the call.")
        return self


class _PrecisionOptions(OptionGroup):
    def __init__(self, popart_options: _PopartOptions) -> None:
        super().__init__()
        self._popart = popart_options

    def enableStochasticRounding(self, enabled: bool) -> Self:
        self._popart.set("enableStochasticRounding", require_bool("enabled", enabled))
        return self

    def enableFloatingPointExceptions(self, enabled: bool) -> Self:
        self._popart.set("enableFloatingPointChecks", require_bool("enabled", enabled))
        return self

    def setPartialsType(self, dtype: torch.dtype) -> Self:
        if dtype not in (torch.float32, torch.float16):
            raise ValueError(f"The partials type must be torch.float or torch.half, got {dtype!r}.")
        name = "float" if dtype == torch.float32 else "half"
        self._popart.set("partialsTypeMatMuls", name)
        self._popart._merge("convolutionOptions", {"partialsType": name})
        return self

    def halfFloatCasting(self, half_float_casting: HalfFloatCastingBehavior) -> Self:
        require_type("half_float_casting", half_float_casting, HalfFloatCastingBehavior)
        return self._deprecated("halfFloatCasting", "cast tensors in the model")

    def runningStatisticsAlwaysFloat(self, value: bool) -> Self:
        require_bool("value", value)
        return self._deprecated("runningStatisticsAlwaysFloat", "cast the statistics' buffers")

    def _deprecated(self, method: str, remedy: str) -> Self:
        self._check_unfrozen()
        logger.warning("Precision.%s is deprecated and has no effect: %s instead.", method, remedy)
        return self


class _TrainingOptions(OptionGroup):
    def __init__(self, popart_options: _PopartOptions) -> None:
        super().__init__(
            gradient_accumulation=1,
            accumulation_and_replication_reduction_type=ReductionType.Mean,
            meanAccumulationAndReplicationReductionStrategy=MeanReductionStrategy.Post,
        )
        self._popart = popart_options

    def gradientAccumulation(self, gradient_accumulation: int) -> Self:
        """Sets the number of micro-batches that each replica contributes to one update."""
        self._check_unfrozen()
        count = require_int("gradient_accumulation", gradient_accumulation)
        return self.set(gradient_accumulation=count)

    def accumulationAndReplicationReductionType(self, reduction_type: ReductionType) -> Self:
        if reduction_type is not ReductionType.Mean and reduction_type is not ReductionType.Sum:
            raise ValueError(
                "reduction_type must be set to poptorch.ReductionType.Mean or "
                f"poptorch.ReductionType.Sum, got {reduction_type!r}."
            )
        return self.set(accumulation_and_replication_reduction_type=reduction_type)

    accumulationReductionType = accumulationAndReplicationReductionType

    def setMeanAccumulationAndReplicationReductionStrategy(
        self, mean_reduction_strategy: MeanReductionStrategy
    ) -> Self:
        return self.set(meanAccumulationAndReplicationReductionStrategy=mean_reduction_strategy)

    def setAutomaticLossScaling(self, enabled: bool) -> Self:
        self._popart.set("automaticLossScalingSettings.enabled", require_bool("enabled", enabled))
        return self

    def setConvolutionDithering(self, enabled: bool) -> Self:
        flag = str(require_bool("enabled", enabled)).lower()
        self._popart._merge("convolutionOptions", {"enableConvDithering": flag})
        return self


class TensorLocationSettings(OptionGroup):
    """Says where an IPU would keep one kind of tensor."""

    def minElementsForOffChip(self, min_elements: int) -> Self:
        return self.createOrSet(minElementsForOffChip=require_int("min_elements", min_elements, 0))

    def minElementsForReplicatedTensorSharding(self, min_elements: int) -> Self:
        count = require_int("min_elements", min_elements, 0)
        return self.createOrSet(minElementsForReplicatedTensorSharding=count)

    def useOnChipStorage(self, use: bool = True) -> Self:
        return self._flag("onChip", use)

    def useReplicatedTensorSharding(self, use: bool = True) -> Self:
        return self._flag("useReplicatedTensorSharding", use)

    def useIOTilesToLoad(self, use: bool = True) -> Self:
        return self._flag("useIOTilesToLoad", use)

    def useIOTilesToStore(self, use: bool = True) -> Self:
        return self._flag("useIOTilesToStore", use)

    def _flag(self, name: str, use: bool) -> Self:
        return self.createOrSet(**{name: int(require_bool("use", use))})


class _TensorLocationOptions(OptionGroup):
    def numIOTiles(self, num_tiles: int) -> Self:
        require(
            isinstance(num_tiles, int) and num_tiles in range(32, 193, 2),
            f"numIOTiles must be an even number between 32 and 192. Got {num_tiles!r}.",
        )
        return self.createOrSet(numIOTiles=num_tiles)

    def setActivationLocation(self, location: TensorLocationSettings) -> Self:
        return self._locate("activation", location)

    def setWeightLocation(self, location: TensorLocationSettings) -> Self:
        return self._locate("weight", location)

    def setOptimizerLocation(self, location: TensorLocationSettings) -> Self:
        return self._locate("optimizer", location)

    def setAccumulatorLocation(self, location: TensorLocationSettings) -> Self:
        return self._locate("accumulator", location)

    def _locate(self, kind: str, location: TensorLocationSettings) -> Self:
        require_type("location", location, TensorLocationSettings)
        return self.createOrSet(**{f"location_{kind}": location.toDict()})


class _DistributedOptions(OptionGroup):
    """Holds this process's place among several that train one model."""

    def __init__(self) -> None:
        super().__init__()
        self.setEnvVarNames("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK")

    def configureProcessId(self, process_id: int, num_processes: int) -> Self:
        process_id = require_int("process_id", process_id, minimum=0)
        num_processes = require_int("num_processes", num_processes)
        require(
            process_id < num_processes,
            f"process_id={process_id} must be less than num_processes={num_processes}.",
        )
        return self.createOrSet(
            distributed_process_id=process_id, num_distributed_processes=num_processes
        )

    def setEnvVarNames(self, var_num_processes: str, var_process_id: str) -> Self:
        """Reads the number of processes and this one's id from two environment variables."""

        def read(name: str, default: str) -> int:
            text = os.environ.get(name, default)
            require(text.strip().isdecimal(), f"{name} must be a whole number, got {text!r}.")
            return int(text)

        return self.configureProcessId(read(var_process_id, "0"), read(var_num_processes, "1"))

    def disable(self) -> Self:
        return self.configureProcessId(0, 1)

    @property
    def processId(self) -> int:
        return self.distributed_process_id

    @property
    def numProcesses(self) -> int:
        return self.num_distributed_processes
