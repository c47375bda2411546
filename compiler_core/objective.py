"""What a front end asks the core to compute, and what it gets back."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ipukeras.compiler_core.utils import indices, torch_private, trees
from ipukeras.compiler_core.utils.allocator import uploaded

Number = Tensor | float
Numbers = dict[str, Number]


class Result(NamedTuple):
    """One micro-batch's forward pass.

    `loss` is its share of the update's loss. `sums` are scalars that add up over micro-batches;
    they are read after the backward pass. `outputs` is any tree of tensors to hand back.
    """

    loss: Tensor | None
    sums: Numbers
    outputs: Any = None


class Objective:
    """Runs the module on a micro-batch, and scores the output."""

    takes_shortcuts = False  # an objective that watches the module's tensors needs the plain ones
    defers_logits = False  # whether a large head's logits may be left uncomputed; see `logits/`
    name = ""  # tells apart those that take turns in one kind of step
    may_draw = True  # random numbers, besides those that the module draws
    is_rehearsed = False  # its passes run twice, and must draw the same numbers both times
    is_watching = False  # its next eager pass is to look at the module's outputs
    backward_context: Any = None  # a method that makes a context to span the backward pass

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def denominators(self, batch: Any) -> Numbers:
        """What each loss term is divided by. They add up over micro-batches."""
        return {}

    def for_counting(self, batch: Any, move: Callable[[Tensor], Tensor]) -> Any:
        """The batch, with whatever `denominators` may read moved to the device."""
        return trees.map_tensors(move, batch)

    def count(self, parts: Sequence[Any], device: torch.device) -> dict[str, float]:
        """Returns the sum of the denominators of `parts`, which may yet have to go to `device`."""
        totals: dict[str, float] = {}
        for part in parts:
            moved = self.for_counting(part, lambda tensor: uploaded(tensor, device))
            with indices.checked(device):
                add_numbers(totals, self.denominators(moved))
        return totals

    def __call__(self, batch: Any, denominators: Numbers) -> Result:
        """`denominators` are those of the whole update."""
        raise NotImplementedError

    def users_code(self, batch: Any, denominators: Numbers | None) -> Any:
        """All of a pass whose Python may change under a trace. This is what gets guards."""
        return self(batch, self.denominators(batch) if denominators is None else denominators)

    @contextlib.contextmanager
    def previewing(self, parts: Sequence[Any]) -> Iterator[bool]:
        """Spans the passes of these parts, which it sees before they go to a GPU.

        Yields whether they can do without reading any value from there.
        """
        yield True

    def forward_context(self) -> contextlib.AbstractContextManager[Any]:
        """Entered again around a recomputed block, which runs outside `__call__`."""
        return contextlib.nullcontext()


def safe_divide(total: Tensor, denominator: Number) -> Tensor:
    """`total / denominator`, where an empty term is zero."""
    if isinstance(denominator, Tensor):
        return total / torch.where(denominator == 0, 1, denominator).to(total.dtype)
    return total / (denominator or 1)


def plain(number: Number) -> Any:
    """A float, except in a trace, where a tensor has no value yet."""
    if not isinstance(number, Tensor):
        return float(number)
    return number.item() if torch_private.has_values(number) else number


def add_numbers(totals: dict[str, float], numbers: Numbers) -> None:
    for name, number in numbers.items():
        totals[name] = totals.get(name, 0.0) + plain(number)


class Arrival(Protocol):
    """Stands for the numbers and outputs of a report, while a GPU is still at work on them."""

    nbytes: int  # of the batch, which the GPU holds meanwhile

    def wait(self) -> None: ...

    def land(self) -> None:
        """Fills in the report, with its outputs on the host. Raises for a check that failed."""


@dataclasses.dataclass(slots=True)
class Report:
    """One batch, summed over its micro-batches. The fields from `applied` on describe an update."""

    loss: float
    sums: dict[str, float]
    denominators: dict[str, float]
    outputs: list[Any]  # one for each micro-batch
    applied: bool = False
    gradient_norm: float = 0.0  # unscaled, before clipping
    loss_scale: float = 1.0
    skipped: bool = False  # not applied, under a loss scale that expects such overflows
    arrival: Arrival | None = None  # only a runner that `runs_ahead` leaves one

    @property
    def counts(self) -> bool:
        """Whether the update belongs in the logged means."""
        return self.applied or (self.skipped and math.isfinite(self.loss))
