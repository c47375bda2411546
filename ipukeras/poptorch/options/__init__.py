"""`Options` say how an executor batches, places and rounds. docs/poptorch.md lists them."""

import copy
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch

from ipukeras.poptorch._errors import (
    require,
    require_bool,
    require_int,
    require_proportion,
    require_type,
)
from ipukeras.poptorch.enums import CommGroupType, ConnectionType, OutputMode, SyncPattern
from ipukeras.poptorch.options import files
from ipukeras.poptorch.options.files import ConfigFileError
from ipukeras.poptorch.options.groups import (
    OptionGroup,
    TensorLocationSettings,
    _DistributedOptions,
    _JitOptions,
    _PopartOptions,
    _PrecisionOptions,
    _TensorLocationOptions,
    _TrainingOptions,
)
from ipukeras.poptorch.options.strategies import ExecutionStrategy, PipelinedExecution

__all__ = ["ConfigFileError", "Options", "TensorLocationSettings"]

Path = str | os.PathLike[str]


def _path(name: str, value: Any) -> str:
    require(isinstance(value, str | os.PathLike), f"{name} must be a path, got {value!r}.")
    return os.fspath(value)


def _strings(name: str, values: Any) -> list[str]:
    require(
        isinstance(values, list | tuple) and all(isinstance(value, str) for value in values),
        f"{name} must be a list of strings, got {values!r}.",
    )
    return list(values)


class Options(OptionGroup):
    """Setters chain, and values read back as attributes. Using the options freezes them."""

    def __init__(self) -> None:
        super().__init__(
            device_iterations=1,
            replication_factor=1,
            input_group_size=1,
            input_cgt=CommGroupType.Consecutive,
            broadcast_buffers=True,
            output_mode=OutputMode.Default,
            output_return_period=1,
            anchored_tensors={},
            connection_type=ConnectionType.Always,
            log_dir=".",
            max_repeat_logs=4,
            auto_round_num_ipus=False,
            available_memory_proportion={},
            sync_pattern=SyncPattern.Full,
        )
        self._Popart = _PopartOptions()
        self.Jit = _JitOptions()
        self.Precision = _PrecisionOptions(self._Popart)
        self.Training = _TrainingOptions(self._Popart)
        self.Distributed = _DistributedOptions()
        self.TensorLocations = _TensorLocationOptions()
        self._execution_strategy: ExecutionStrategy = PipelinedExecution()
        self._show_compilation_progress_bar = True
        self._relax_optimizer_checks = False
        self._module_namescope_enabled = True
        self._source_location_excludes: list[str] = []
        if cache := os.environ.get("POPTORCH_CACHE_DIR"):
            self.enableExecutableCaching(cache)
        if defaults := os.environ.get("POPTORCH_DEFAULT_OPTIONS"):
            files.apply_json(self, defaults, "POPTORCH_DEFAULT_OPTIONS")

    @property
    def Popart(self) -> _PopartOptions:
        return self._Popart

    def deviceIterations(self, device_iterations: int) -> Self:
        """Sets the number of updates, or inference steps, that one call makes."""
        return self.set(device_iterations=require_int("device_iterations", device_iterations))

    def replicationFactor(self, replication_factor: int) -> Self:
        return self.set(replication_factor=require_int("replication_factor", replication_factor))

    def inputReplicaGrouping(self, input_group_size: int, input_group_type: CommGroupType) -> Self:
        """Gives the same inputs to each group of `input_group_size` replicas."""
        size = require_int("input_group_size", input_group_size)
        if require_type("input_group_type", input_group_type, CommGroupType) == CommGroupType.All:
            raise ValueError("input_group_type cannot be All: use Consecutive or Orthogonal.")
        if input_group_type == CommGroupType.NoGrouping and size != 1:
            raise ValueError(f"NoGrouping needs an input_group_size of 1, got {size}.")
        if self.replication_factor % size:
            raise ValueError(
                f"input_group_size={size} must divide the replication factor, "
                f"{self.replication_factor}: call replicationFactor first."
            )
        return self.set(input_group_size=size, input_cgt=input_group_type)

    def broadcastBuffers(self, broadcast_buffers: bool = True) -> Self:
        return self.set(broadcast_buffers=require_bool("broadcast_buffers", broadcast_buffers))

    def outputMode(self, output_mode: OutputMode, output_return_period: int | None = None) -> Self:
        require_type("output_mode", output_mode, OutputMode)
        period = 1
        if output_mode == OutputMode.EveryN:
            period = require_int("EveryN's output_return_period", output_return_period)
        return self.set(output_mode=output_mode, output_return_period=period)

    def anchorMode(self, anchor_mode: OutputMode, anchor_return_period: int | None = None) -> Self:
        return self.outputMode(anchor_mode, anchor_return_period)

    def defaultOutputMode(self) -> bool:
        return self.output_mode == OutputMode.Default

    defaultAnchorMode = defaultOutputMode

    def anchorTensor(
        self,
        short_name: str,
        long_name: str,
        output_mode: OutputMode | None = None,
        output_return_period: int = 1,
    ) -> Self:
        """Keeps one of `getTensorNames()` for `getAnchoredTensor(short_name)`."""
        mode = OutputMode.Default if output_mode is None else output_mode
        anchor = (
            require_type("long_name", long_name, str),
            require_type("output_mode", mode, OutputMode),
            require_int("output_return_period", output_return_period),
        )
        require_type("short_name", short_name, str)
        return self.set(anchored_tensors=self.anchored_tensors | {short_name: anchor})

    def setExecutionStrategy(self, strategy: ExecutionStrategy) -> Self:
        return self._store(
            _execution_strategy=require_type("strategy", strategy, ExecutionStrategy)
        )

    def randomSeed(self, random_seed: int) -> Self:
        """Seeds the device's generator and, at once, torch's."""
        seed = require_int("random_seed", random_seed, minimum=-(2**63))
        require(seed < 2**64, f"random_seed must fit in 64 bits, got {seed}.")
        self.createOrSet(random_seed=seed)
        torch.manual_seed(self.random_seed)
        return self

    def enableSyntheticData(self, enabled: bool) -> Self:
        return self._session("syntheticDataMode", 2 if require_bool("enabled", enabled) else 0)

    def enableExecutableCaching(self, path: Path | None) -> Self:
        if path is not None:
            self._session("cachePath", _path("path", path))
        return self._session("enableEngineCaching", path is not None)

    def enableProfiling(self, profile_dir: Path | None = None) -> Self:
        """Writes a PyTorch profile of the first call to `<profile_dir>/<model name>/`."""
        folder = "." if profile_dir is None else _path("profile_dir", profile_dir)
        self._Popart.setEngineOptions({"autoReport.all": "true", "autoReport.directory": folder})
        return self

    def modelName(self, name: str) -> Self:
        return self.createOrSet(model_name=require_type("name", name, str))

    def updatableNamedBuffers(self, buffers: Sequence[str]) -> Self:
        return self._session("updatableNamedBuffers", _strings("buffers", buffers))

    def connectionType(self, connection_type: ConnectionType) -> Self:
        return self.set(connection_type=connection_type)

    def useOfflineIpuTarget(self, ipu_version: int = 2) -> Self:
        self.createOrSet(ipu_version=require_int("ipu_version", ipu_version, minimum=0))
        return self.connectionType(ConnectionType.Never)

    def showCompilationProgressBar(self, show: bool = True) -> Self:
        return self._store(_show_compilation_progress_bar=require_bool("show", show))

    def relaxOptimizerAttributesChecks(self, relax: bool = True) -> Self:
        return self._store(_relax_optimizer_checks=require_bool("relax", relax))

    def logDir(self, log_dir: Path) -> Self:
        return self.set(log_dir=_path("log_dir", log_dir))

    def maxRepeatLogs(self, max_lines: int | None) -> Self:
        count = 2**64 - 1 if max_lines is None else require_int("max_lines", max_lines, minimum=0)
        return self.createOrSet(max_repeat_logs=count)

    def useIpuModel(self, use_model: bool) -> Self:
        return self.createOrSet(use_model=require_bool("use_model", use_model))

    def useIpuId(self, ipu_id: int) -> Self:
        return self.createOrSet(ipu_id=require_int("ipu_id", ipu_id, minimum=0))

    def autoRoundNumIPUs(self, auto_round_num_ipus: bool = True) -> Self:
        return self.set(
            auto_round_num_ipus=require_bool("auto_round_num_ipus", auto_round_num_ipus)
        )

    def setAvailableMemoryProportion(
        self, available_memory_proportion: Mapping[str, float]
    ) -> Self:
        given = require_type("available_memory_proportion", available_memory_proportion, dict)
        proportions = {}
        for key, value in given.items():
            require(re.fullmatch(r"IPU\d+", str(key)), f'Keys must be like "IPU0", got {key!r}.')
            proportions[int(key[3:])] = require_proportion(key, value)
        return self.set(available_memory_proportion=proportions)

    def syncPattern(self, sync_pattern: SyncPattern) -> Self:
        return self.set(sync_pattern=sync_pattern)

    def enableStableNorm(self, enabled: bool) -> Self:
        return self._session("enableStableNorm", require_bool("enabled", enabled))

    def disableModuleNamescope(self) -> Self:
        return self._store(_module_namescope_enabled=False)

    def sourceLocationExcludes(self, excludes: Sequence[str]) -> Self:
        return self._store(_source_location_excludes=_strings("excludes", excludes))

    def appendToLocationExcludes(self, *excludes: str) -> Self:
        return self.sourceLocationExcludes([*self._source_location_excludes, *excludes])

    def logCycleCount(self, log_cycle_count: bool) -> Self:
        enabled = require_bool("log_cycle_count", log_cycle_count)
        return self._session("instrumentWithHardwareCycleCounter", enabled)

    def loadFromFile(self, filepath: Path) -> Self:
        """Applies a file of calls, one a line, such as `deviceIterations(4)`. Nothing is run."""
        self._check_unfrozen()
        files.apply_file(self, _path("filepath", filepath))
        return self

    def from_json(self, string: str) -> Self:
        """Applies a JSON object of calls, such as `{"Training.gradientAccumulation": 4}`."""
        self._check_unfrozen()
        files.apply_json(self, string, "the JSON options")
        return self

    def clone(self) -> Self:
        """Returns an independent copy that is not frozen."""
        return copy.deepcopy(self)

    def toDict(self) -> dict[str, Any]:
        """Returns every group's values in one dictionary."""
        require(
            not self.defaultOutputMode(), "An output mode must be picked: call outputMode() first."
        )
        values = self._execution_strategy.backendOptions() | self._values
        for group in self._groups():
            values |= group.toDict()
        return values

    def _groups(self) -> list[OptionGroup]:
        return [value for value in vars(self).values() if isinstance(value, OptionGroup)]

    def _freeze(self) -> None:
        for group in (self, *self._groups()):
            group._frozen = True

    def _store(self, **attributes: Any) -> Self:
        self._check_unfrozen()
        vars(self).update(attributes)
        return self

    def _session(self, key: str, value: Any) -> Self:
        self._Popart.set(key, value)
        return self

    def __repr__(self) -> str:
        items = [item for group in (self, *self._groups()) for item in group._describe()]
        return f"Options({', '.join(items)}, execution_strategy={self._execution_strategy})"
