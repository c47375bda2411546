"""Defines what rank 0 asks of a rank, and what comes back."""

import dataclasses
import traceback
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ipukeras.compiler_core.distributed import serialization
from ipukeras.compiler_core.objective import Report
from ipukeras.compiler_core.step import TRAINING
from ipukeras.compiler_core.utils import log

MOST_BYTES = 2**26  # of the tensors in one message, unless a single one is larger
OPTIMIZER, OPTIMIZER_STATE = "optimizer", "optimizer state"  # keys of objects that a rank has


class Blank(NamedTuple):
    """Announces a parameter whose values follow in pieces, so that few are in memory at once."""

    shape: torch.Size
    dtype: torch.dtype
    attributes: dict[str, Any]

    def made_on(self, device: torch.device) -> Tensor:
        weight = torch.nn.Parameter(torch.empty(self.shape, dtype=self.dtype, device=device), False)
        vars(weight).update(self.attributes)
        return weight


class Changes(NamedTuple):
    """Holds new values of a rank's tensors and of their optimizer state, by index."""

    values: dict[int, Tensor]
    states: dict[int, dict[str, Any]]  # the optimizer's


@dataclasses.dataclass
class StepRequest:
    """Tells one rank what to do in a step."""

    kind: str
    count: int  # of the whole step's micro-batches
    denominators: dict[str, float]
    scale: float | None
    batches_done: tuple[int, int]  # trained and inferred
    groups: list[dict[str, Any]]  # the optimizer's, without their weights
    expected: dict[str, int | None]  # for `JitPolicy.expect`
    kernels: dict[str, int]
    numbers: range = range(0)  # of this replica's micro-batches
    parts: list[Any] | None = None  # for its first stage, unless that has read them itself
    # These are micro-batches that count for nothing, and only keep FSDP's ranks in step.
    fillers: list[Any] = dataclasses.field(default_factory=list)
    programs: list[int] = dataclasses.field(default_factory=list)  # of a stage, for each of them

    @property
    def trains(self) -> bool:
        return self.kind == TRAINING


class Failure:
    """Carries an exception that left the ranks in step, so that the mesh can go on."""

    def __init__(self, error: BaseException) -> None:
        self.error: BaseException | None = error
        self.text = "".join(traceback.format_exception(error)).rstrip()

    def __getstate__(self) -> dict[str, Any]:
        return {"pickled": serialization.sendable(self.error), "text": self.text}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.error, self.text = None, state["text"]
        with log.tolerating("another rank's exception cannot be rebuilt, so only its text is kept"):
            self.error = serialization.loads(state["pickled"], lambda key: None)

    def raised_by(self, place: str) -> BaseException:
        error = self.error or RuntimeError(self.text.splitlines()[-1])
        if error.__traceback__ is None:
            error.add_note(f"Raised by {place}, in another process:\n{self.text}")
        return error


class Reply(NamedTuple):
    report: Report  # with this rank's part of the sums, and None for the outputs of other ranks
    choices: dict[str, Any]  # of tiers and kernels, which an exact resume needs
