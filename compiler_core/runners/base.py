"""What a front end sees of a runner, whether that works in one process or in many."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import nn

from ipukeras.compiler_core.introspection.reach import Opaque
from ipukeras.compiler_core.jit.policy import JitPolicy
from ipukeras.compiler_core.kernels.selection import Kernels
from ipukeras.compiler_core.loss_scaling import LossScale, loss_scale_for
from ipukeras.compiler_core.objective import Objective, Report
from ipukeras.compiler_core.plan import Plan
from ipukeras.compiler_core.step import Progress
from ipukeras.compiler_core.utils import trees


class RemoteReplicas(Protocol):
    """Replicas in other processes, each of which can read its own rows of a data set."""

    plan: Plan

    @property
    def is_running(self) -> bool: ...

    @property
    def share_this_machine(self) -> bool: ...

    def rows_of_replicas(self, rows: int) -> list[tuple[int, int]]:
        """Where each replica's part of a batch starts and stops."""

    def start_reading(self, readers: Sequence[Any], data: Any) -> Any:
        """A `distributed.remote_reading.Reading`."""


class OwnData(Protocol):
    """A pass in which each rank of torchrun reads the loader that its own script has made."""

    @property
    def key(self) -> Hashable:
        """Tells one reading of a pass from another."""

    def batches(self, loader: Any, rank: int) -> Iterator[Any]: ...


class SplitCheck(Protocol):
    """Stands in for the look at a whole batch that no rank then has."""

    def counts(self, objective: Any, part: Any) -> Any: ...

    def holds(self, counts: Sequence[Any]) -> bool:
        """Whether micro-batches with these counts add up as the objective has it."""

    def kept(self, part: Any) -> Any:
        """What rank 0 needs of a micro-batch, for the metrics."""


class Runner(Opaque):
    """Makes updates and forward passes. It leaves the module's train and eval flags alone."""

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

    @property
    def is_follower(self) -> bool:
        """Whether this process is one of torchrun's other than the first."""
        return False

    @property
    def is_launched(self) -> bool:
        """Whether this process and others of torchrun's make one run."""
        return False

    @property
    def remote_replicas(self) -> RemoteReplicas | None:
        return None

    def starts_eagerly(self, kind: str) -> bool:
        """Whether the next pass of `kind` is sure to run eagerly, in this process."""
        return False

    def split(self, batch: Any) -> list[Any]:
        """The micro-batches of `batch`, in order."""
        plan = self.plan
        if plan.micro_batch_size is None and plan.replicas == 1 and plan.pipeline is None:
            return [batch]
        spans = plan.micro_batches(trees.count_rows(batch) or 1)
        return [batch] if len(spans) == 1 else [trees.take_rows(batch, *span) for span in spans]

    def refresh(self) -> None:
        """Call this whenever other code may have changed the module, the optimizer or `plan`.

        The numbers in `param_groups`, the loss scale and the values of tensors need no call.
        """
        raise NotImplementedError

    def expect(self, kind: str, micro_batches: int | None) -> None:
        """Says how much work of `kind` lies ahead, so that compiling can be weighed against it."""
        self.jit.expect(kind, micro_batches)

    def train(self, parts: Sequence[Any]) -> Report:
        """One update from these micro-batches. One that is not applied changes nothing."""
        raise NotImplementedError

    def train_in_lockstep(
        self, own: Any, data: OwnData, position: int, check: SplitCheck
    ) -> tuple[Report, list[Any]] | None:
        """One update from each rank's batch at that position, of which `own` is this one's.

        It gives what `check` has kept of the micro-batches too. None asks for the whole batch.
        """
        return None

    def most_at_once(self, batch: Any) -> int:
        """How many batches like this one `train_many` would now take."""
        return 1

    def train_many(self, block: Any) -> list[Report]:
        """Updates from several such batches joined along their rows, without leaving native code.

        It stops short of the first that would not be applied. It asks `progress.schedule` for the
        rates in advance, so that must be a function of the count alone.
        """
        raise NotImplementedError

    def infer(
        self, parts: Sequence[Any], objective: Objective | None = None, kind: str = "inference"
    ) -> Report:
        """Forward passes without gradients. Use one `kind` for each objective."""
        raise NotImplementedError

    def synchronise(self) -> None:
        """Brings the caller's module and optimizer up to date, if the work is done elsewhere."""

    def lead(self, call: Callable[[], Any], shared: Callable[[Any], Any], data: Any = None) -> Any:
        """Makes one call of the front end's, such as `fit`.

        Under torchrun only rank 0 makes it. The others serve it meanwhile, and return `shared` of
        its result, or raise what it raises. `data` is what this rank's own call was given.
        """
        return call()

    def give_back_threads(self) -> None:
        """Undoes any sharing out of torch's threads among processes."""

    def close(self) -> None:
        """Synchronises, and gives up any processes."""

    def state_dict(self) -> dict[str, Any]:
        """Plain data: all that an exact resume needs besides the module and the optimizer."""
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
