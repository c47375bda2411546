"""Defines what a front end sees of a runner, whether that works in one process or in many."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ipukeras.compiler_core.introspection.reach import Opaque
from ipukeras.compiler_core.jit.policy import JitPolicy
from ipukeras.compiler_core.kernels.selection import Kernels
from ipukeras.compiler_core.loss_scaling import LossScale, loss_scale_for
from ipukeras.compiler_core.objective import Objective, Report
from ipukeras.compiler_core.plan import Plan
from ipukeras.compiler_core.step import Progress


class Reader(Protocol):
    """Reads a replica's share of each batch of one pass. It is pickled and sent to the replicas."""

    @property
    def uses_own_data(self) -> bool:
        """Says whether it reads what each rank's own script has passed, as under torchrun."""

    def shares(self, own_data: Any, replica: int, start: int) -> Iterator[Any]:
        """Yields the shares from position `start` on, with None where the replica has no rows."""


class Reading(NamedTuple):
    """Says which batch the replicas are to read their shares of."""

    own: Any  # rank 0's share, which it has read already
    reader: Reader
    position: int
    describe: Callable[[Any, Any], tuple[Any, Any]]  # gives a micro-batch's outline and notes


class ReadingError(Exception):
    """A replica could not read or count its share. The one argument is the error that it met."""


class HeldPart(NamedTuple):
    """Stands for a micro-batch that stays on the replica which has read it."""

    replica: int
    denominators: dict[str, float]
    outline: Any  # the micro-batch, in which a tensor that has rows may be on the meta device
    notes: Any  # whatever else the front end has asked about it


class ScriptCall(NamedTuple):
    """Says what the ranks of torchrun exchange in a call that all their scripts make."""

    for_others: Callable[[Any], Any]  # makes of rank 0's result what the other ranks return
    tensors: Callable[[], Mapping[str, Tensor]] = dict  # they end the call with rank 0's values
    own_data: Any = None  # what this rank's script has passed
    is_optional: bool = False  # whether rank 0 may be the only one to make the call


class Runner(Opaque):
    """Makes updates and forward passes. It leaves the module's train and eval flags alone."""

    is_mesh = False  # whether it works in several processes
    is_launched = False  # whether those are torchrun's
    is_follower = False  # whether this process is one of torchrun's other than the first
    can_run_ahead = False
    # While this is set, a report may have an `arrival`. The caller must land those in order, and
    # take back what the schedule has done since an update that turns out not to be applied.
    runs_ahead = False

    def __init__(
        self,
        module: nn.Module,
        objective: Objective,
        optimizer: torch.optim.Optimizer | None,
        plan: Plan,
        scale: LossScale | None = None,
    ) -> None:
        self.module, self.objective, self.optimizer, self.plan = module, objective, optimizer, plan
        self.progress = Progress(scale or loss_scale_for(plan))
        self.kernels = Kernels()
        self.jit = JitPolicy(plan.jit_compile)

    @property
    def scale(self) -> LossScale:
        return self.progress.scale

    def starts_eagerly(self, kind: str) -> bool:
        """Returns whether the next pass of `kind` is sure to run eagerly, in this process."""
        return False

    def split_shares(self, reading: Reading, objective: Objective, kind: str) -> list[HeldPart]:
        """Has each replica read and split its share. `train` or `infer` takes the parts."""
        raise NotImplementedError

    def refresh(self) -> None:
        """Call this whenever other code may have changed the module, the optimizer or `plan`.

        The numbers in `param_groups`, the loss scale and the values of tensors need no call.
        """
        raise NotImplementedError

    def review(self, state: object, kind: str | None = None) -> None:
        """Does what `refresh` does, but may keep what it has made for the same `state`.

        That stands for the module. It must be another object after any change but of values.
        `kind` is that of the single step which follows.
        """
        self.refresh()

    def expect(self, kind: str, micro_batches: int | None) -> None:
        """Says how much work of `kind` lies ahead, so that compiling can be weighed against it."""
        self.jit.expect(kind, micro_batches)

    def train(self, parts: Sequence[Any]) -> Report:
        """Makes one update from these micro-batches. One that is not applied changes nothing."""
        raise NotImplementedError

    def most_at_once(self, batch: Any) -> int:
        """Returns how many batches like this one `train_many` would now take."""
        return 1

    def train_many(self, block: Any) -> list[Report]:
        """Makes updates from such batches, joined along their rows, without leaving native code.

        It stops short of the first that would not be applied. It asks `progress.schedule` for the
        rates in advance, so that must be a function of the count alone.
        """
        raise NotImplementedError

    def infer(
        self, parts: Sequence[Any], objective: Objective | None = None, kind: str = "inference"
    ) -> Report:
        """Makes forward passes without gradients. Use one `kind` for each objective."""
        raise NotImplementedError

    def synchronise(self) -> None:
        """Brings the caller's module and optimizer up to date, if the work is done elsewhere."""

    def lead(self, work: Callable[[], Any], call: ScriptCall) -> Any:
        """Does the work of one call of the front end's, such as `fit`.

        Under torchrun only rank 0 does it. The others serve it meanwhile, and then return its
        result or raise its error.
        """
        return work()

    def give_back_threads(self) -> None:
        """Undoes any sharing out of torch's threads among processes."""

    def release_memory(self) -> None:
        """Gives back any large memory that it keeps only to make the next step faster."""

    def close(self) -> None:
        """Synchronises, and gives up any processes."""

    def state_dict(self) -> dict[str, Any]:
        """Returns all that an exact resume needs besides the module and the optimizer."""
        return {
            "batches_trained": self.progress.batches_trained,
            "batches_inferred": self.progress.batches_inferred,
            "loss_scale": self.scale.state_dict(),
            "kernels": dict(self.kernels.choices),
            "jit": self.jit.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any], exact: bool = True) -> None:
        """Without `exact`, tiers and kernels are chosen afresh, to suit another machine."""
        self.progress.batches_trained = state["batches_trained"]
        self.progress.batches_inferred = state["batches_inferred"]
        self.scale.load_state_dict(state["loss_scale"])
        if exact:
            self.kernels.choices = dict(state["kernels"])
            if "jit" in state:
                self.jit.load_state_dict(state["jit"])
        self.refresh()
