"""The execution options of a step."""

import dataclasses
import math
import numbers
from typing import Any, Literal

import torch
from torch import nn

from ipukeras.compiler_core.utils import trees
from ipukeras.compiler_core.utils.errors import require_count, require_one_of

# name: (dtype of the arithmetic, dtype of the weights)
PRECISIONS: dict[str, tuple[torch.dtype, torch.dtype]] = {
    "float32": (torch.float32, torch.float32),
    "mixed_float16": (torch.float16, torch.float32),
    "mixed_bfloat16": (torch.bfloat16, torch.float32),
    "float16": (torch.float16, torch.float16),
    "bfloat16": (torch.bfloat16, torch.bfloat16),
}
HALF_TYPES = (torch.float16, torch.bfloat16)


def _is_positive(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and float(value) > 0


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, (list, tuple)) else (value,)


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a step runs. The first group of fields are the arguments of `Model.compile`."""

    precision: str | None = "float32"  # None: whatever types the module and the batch have
    loss_scaling: float | Literal["auto"] | None = "auto"
    stochastic_rounding: bool | None = None
    clip_norm: float | None = None
    micro_batch_size: int | None = None
    recompute: tuple[str | type[nn.Module], ...] | Literal[True] | None = None
    replicas: int = 1
    pipeline: tuple[str, ...] | int | None = None
    pipeline_schedule: str = "1f1b"
    shard: str | None = None
    jit_compile: bool | Literal["auto"] = "auto"
    device: torch.device = dataclasses.field(default_factory=lambda: torch.device("cpu"))
    seed: int | None = None  # None: draw from torch's generator as it stands

    reduction: str = "sum"  # of the micro-batches' gradients
    # "shared": one set, updated in order. "broadcast": replica 0's stand. "separate": one each.
    replica_buffers: str = "shared"
    check_finite: bool = True  # False lets NaN through to the weights
    avoids_single_rows: bool = False  # for batch norm, where the planner chose the size
    cache_dir: str | None = None
    # Where the ranks work, if `device` is only where the caller keeps weights that they divide.
    sharded_on: torch.device | None = None

    def __post_init__(self) -> None:
        if self.precision is not None:
            require_one_of("precision", self.precision, PRECISIONS)
        require_one_of("pipeline_schedule", self.pipeline_schedule, ("1f1b", "gpipe"))
        require_one_of("reduction", self.reduction, ("sum", "mean"))
        require_one_of("replica_buffers", self.replica_buffers, ("shared", "broadcast", "separate"))
        require_count("replicas", self.replicas)
        if self.micro_batch_size is not None:
            require_count("micro_batch_size", self.micro_batch_size)
        if self.seed is not None:
            require_count("seed", self.seed, least=0)
        if self.clip_norm is not None and not _is_positive(self.clip_norm):
            raise ValueError(f"clip_norm={self.clip_norm!r} must be a positive number or None.")
        scaling = self.loss_scaling
        if scaling not in ("auto", None) and not (_is_positive(scaling) and scaling != math.inf):
            raise ValueError(f"loss_scaling={scaling!r} must be 'auto', a positive number or None.")
        if not isinstance(self.jit_compile, bool) and self.jit_compile != "auto":
            raise ValueError(f"jit_compile={self.jit_compile!r} must be True, False or 'auto'.")
        self._check_rounding()
        self._normalise_recompute()
        self._normalise_pipeline()
        self._check_shard()

    def _check_shard(self) -> None:
        if self.shard is not None:
            require_one_of("shard", self.shard, ("optimizer", "weights"))
        obstacles = {
            "a pipeline": self.pipeline is not None,
            "jit_compile=True": self.jit_compile is True,
            f"precision={self.precision!r}": self.weight_dtype in HALF_TYPES,
        }
        if self.shard == "weights" and (found := next(filter(obstacles.get, obstacles), None)):
            raise ValueError(
                f"shard='weights' does not go with {found}. Use shard='optimizer', which does."
            )

    def _check_rounding(self) -> None:
        rounding = self.stochastic_rounding
        if rounding is not None and not isinstance(rounding, bool):
            raise ValueError(f"stochastic_rounding={rounding!r} must be True, False or None.")
        if rounding and self.weight_dtype is torch.float32:
            raise ValueError(
                f"stochastic_rounding=True rounds 16-bit weights, but precision={self.precision!r} "
                "keeps them in float32. Use precision='float16' or 'bfloat16', or leave it out."
            )

    def _normalise_recompute(self) -> None:
        if self.recompute is True:
            return
        entries = _as_tuple(self.recompute) if self.recompute else ()
        for entry in entries:
            is_class = isinstance(entry, type) and issubclass(entry, nn.Module)
            if not (is_class or isinstance(entry, str)):
                raise ValueError(
                    f"recompute holds {entry!r}. Give module-name globs, module classes, or True."
                )
        object.__setattr__(self, "recompute", entries or None)

    def _normalise_pipeline(self) -> None:
        if self.pipeline is None:
            return
        if isinstance(self.pipeline, int):
            require_count("pipeline", self.pipeline)
            object.__setattr__(self, "pipeline", self.pipeline if self.pipeline > 1 else None)
            return
        names = _as_tuple(self.pipeline)
        if not all(isinstance(name, str) for name in names):
            raise ValueError(
                f"pipeline={self.pipeline!r} must be a count of stages, or the names of the "
                "modules that begin stages 2, 3 and so on."
            )
        object.__setattr__(self, "pipeline", names or None)

    @property
    def compute_dtype(self) -> torch.dtype | None:
        return PRECISIONS[self.precision][0] if self.precision else None

    @property
    def weight_dtype(self) -> torch.dtype | None:
        return PRECISIONS[self.precision][1] if self.precision else None

    @property
    def stages(self) -> int:
        if isinstance(self.pipeline, tuple):
            return len(self.pipeline) + 1
        return self.pipeline or 1

    @property
    def is_divided(self) -> bool:
        """Whether no process needs all the weights and optimizer state in its memory."""
        return self.shard is not None or self.stages > 1

    def split(self, batch: Any) -> list[Any]:
        """Returns the micro-batches of `batch`, in order."""
        if self.micro_batch_size is None and self.replicas == 1 and self.pipeline is None:
            return [batch]
        spans = self.micro_batches(trees.count_rows(batch) or 1)
        return [batch] if len(spans) == 1 else [trees.take_rows(batch, *span) for span in spans]

    def micro_batches(self, rows: int) -> list[tuple[int, int]]:
        """Where each micro-batch of a batch starts and stops. Only the last ones may be short."""
        if (size := self.micro_batch_size) is not None:  # whatever the mesh, so all learn the same
            starts = list(range(0, rows, size))
            if self.avoids_single_rows and rows > size and rows % size == 1:
                starts[-1:] = [rows - 2] if size > 2 else []
            return list(zip(starts, [*starts[1:], rows], strict=True))
        # Four micro-batches a stage keep the idle share of a pipeline under a fifth.
        count = self.replicas * (4 * self.stages if self.stages > 1 else 1)
        size = max(-(-rows // count), 2)  # batch norm cannot train on a single row
        starts = list(range(0, max(rows - 1, 1), size))
        return list(zip(starts, [*starts[1:], rows], strict=True))
