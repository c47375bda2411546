"""Stages, phases and execution strategies say where each block of a model is placed.

Placement decides the number of pipeline stages, and with it PopTorch's minimum batch counts and
default recomputation. It never changes the mathematics.
"""

from collections.abc import Iterable
from typing import Any, Self

from ipukeras.poptorch._errors import require, require_bool, require_int, require_type
from ipukeras.poptorch.enums import AutoStage, Liveness


class Stage:
    """A stage is one or more blocks, named by their `user_id`, that run on the same IPU."""

    def __init__(self, *block_ids: str) -> None:
        for block_id in block_ids:
            require_type("A block id", block_id, str)
        self.blocks = block_ids
        self.ipu_id: int | None = None

    def ipu(self, ipu: int) -> Self:
        self.ipu_id = require_int("ipu", ipu, minimum=0)
        return self

    def __repr__(self) -> str:
        placement = "" if self.ipu_id is None else f".ipu({self.ipu_id})"
        return f"Stage({', '.join(map(repr, self.blocks))}){placement}"


def _as_stage(item: Any) -> Stage:
    if isinstance(item, Stage):
        return item
    return Stage(*item) if isinstance(item, list | tuple) else Stage(item)


class Phase:
    """A phase holds stages that run together. Given block ids, it makes one stage of them."""

    def __init__(self, *stages: Any) -> None:
        if len(stages) == 1 and isinstance(stages[0], list | tuple):
            stages = tuple(stages[0])
        if all(isinstance(item, str) for item in stages):
            stages = (Stage(*stages),)
        self.stages = [_as_stage(stage) for stage in stages]

    def stage(self, idx: int) -> Stage:
        return self.stages[idx]

    def ipus(self, *ipus: int) -> Self:
        require(
            len(ipus) == len(self.stages),
            f"The phase has {len(self.stages)} stages but was given {len(ipus)} IPUs.",
        )
        for stage, ipu in zip(self.stages, ipus, strict=True):
            stage.ipu(ipu)
        return self

    def __repr__(self) -> str:
        return f"Phase({', '.join(map(repr, self.stages))})"


class ExecutionStrategy:
    """Every strategy has an ordered list of stages, or a rule that makes them."""

    execution_mode: int

    def __init__(self, stages: Iterable[Stage], auto_stage: AutoStage | None = None) -> None:
        self._stages = list(stages)
        self._auto_stage = auto_stage
        block_ids = [block for stage in self._stages for block in stage.blocks]
        for block_id in block_ids:
            require(block_ids.count(block_id) == 1, f"Block {block_id!r} is in several stages.")

    def stage(self, block_id: str) -> Stage:
        """Returns the stage that holds the block."""
        for stage in self._stages:
            if block_id in stage.blocks:
                return stage
        raise AssertionError(
            f"Unknown block {block_id!r}: add it to one of the strategy's stages, {self._stages}."
        )

    def place(self, block_id: str, ipu_id: int | None, order: int) -> int:
        """Returns a block's IPU. `order` counts the other blocks that the model met before it."""
        if self._auto_stage is None:
            stage = self.stage(block_id)
            choices = (stage.ipu_id, ipu_id, self._stage_number(stage))
            return next(ipu for ipu in choices if ipu is not None)
        require(
            ipu_id is not None or self._auto_stage != AutoStage.SameAsIpu,
            f"poptorch.AutoStage.SameAsIpu was selected but no IPU was specified for block "
            f"{block_id}: give it an ipu_id, or use AutoStage.AutoIncrement.",
        )
        return order + 1 if ipu_id is None else ipu_id

    def _stage_number(self, stage: Stage) -> int:
        return self._stages.index(stage)

    def backendOptions(self) -> dict[str, Any]:
        return {"execution_mode": self.execution_mode}

    def __repr__(self) -> str:
        if self._auto_stage is not None:
            return f"{type(self).__name__}(AutoStage.{self._auto_stage.name})"
        return f"{type(self).__name__}({', '.join(map(repr, self._stages))})"


class _StagedExecution(ExecutionStrategy):
    def __init__(self, *args: Any) -> None:
        if not args:
            super().__init__((), AutoStage.SameAsIpu)
        elif len(args) == 1 and isinstance(args[0], AutoStage):
            super().__init__((), args[0])
        else:
            super().__init__(map(_as_stage, args))


class PipelinedExecution(_StagedExecution):
    """This is the default. It takes stages, block ids or lists of ids, or one `AutoStage`."""

    execution_mode = 0


class ShardedExecution(_StagedExecution):
    """It is like `PipelinedExecution`, but stages do not overlap, so any batch count will do."""

    execution_mode = 1


class _PhasedExecution(ExecutionStrategy):
    execution_mode = 2

    def __init__(self, *phases: Any) -> None:
        is_one_list = len(phases) == 1 and isinstance(phases[0], list | tuple)
        if is_one_list and all(isinstance(item, Phase | list | tuple) for item in phases[0]):
            phases = tuple(phases[0])
        self._phases = [item if isinstance(item, Phase) else Phase(item) for item in phases]
        self._separate_backward_phase = False
        self._liveness = Liveness.AlwaysLive
        super().__init__(stage for phase in self._phases for stage in phase.stages)

    def phase(self, phase: int) -> Phase:
        count = len(self._phases)
        require(0 <= phase < count, f"There is no phase {phase}: the strategy has {count}.")
        return self._phases[phase]

    def useSeparateBackwardPhase(self, use: bool = True) -> Self:
        self._separate_backward_phase = require_bool("use", use)
        return self

    def _stage_number(self, stage: Stage) -> int:
        return next(phase.stages.index(stage) for phase in self._phases if stage in phase.stages)

    def backendOptions(self) -> dict[str, Any]:
        return super().backendOptions() | {
            "separate_backward_phase": self._separate_backward_phase,
            "tensors_liveness": self._liveness,
        }


class SerialPhasedExecution(_PhasedExecution):
    """Phases run one after another on one group of IPUs."""

    def setTensorsLiveness(self, liveness: Liveness) -> Self:
        self._liveness = require_type("liveness", liveness, Liveness)
        return self


class ParallelPhasedExecution(_PhasedExecution):
    """Phases alternate between the even and the odd IPUs."""

    def sendTensorsOffChipAfterFwd(self, off_chip: bool = True) -> Self:
        off_chip = require_bool("off_chip", off_chip)
        self._liveness = Liveness.OffChipAfterFwd if off_chip else Liveness.AlwaysLive
        return self

    def backendOptions(self) -> dict[str, Any]:
        for number, phase in enumerate(self._phases):
            ipus = [stage.ipu_id for stage in phase.stages if stage.ipu_id is not None]
            require(
                len({ipu % 2 for ipu in ipus}) <= 1,
                f"Phase {number} uses IPUs {ipus}: those of a parallel phase must be all even or "
                "all odd.",
            )
        return super().backendOptions()
