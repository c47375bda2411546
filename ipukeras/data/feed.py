"""A position in a source, which lasts across epochs and can be stored."""

from collections.abc import Iterator
from typing import Any

from ipukeras.compiler_core import warn
from ipukeras.data.batches import Batch
from ipukeras.data.sources import Source


class Feed:
    """Without `steps`, an epoch is a pass. With them, the next goes on where this one ends."""

    def __init__(
        self, source: Source, steps: int | None, pass_number: int = 0, wraps: bool = True
    ) -> None:
        """Without `wraps`, no row is given twice: `steps` is only a limit."""
        self.source, self.limit, self.wraps = source, steps, wraps
        self.pass_number = pass_number
        self.position = 0  # batches of this pass that have been used
        self._batches: Iterator[Batch] | None = None
        self._next: Batch | None = None

    @property
    def steps(self) -> int | None:
        if self.limit and self.source.steps and not self.wraps:
            return min(self.limit, self.source.steps)
        return self.limit or self.source.steps

    def peek(self, used_in_epoch: int) -> Batch | None:
        """The next batch, or None at the end of the epoch. It stays next until `advance`."""
        if self.limit is not None and used_in_epoch >= self.limit:
            return None
        while self._next is None:
            if self._batches is None:
                self._batches = self.source.batches(self.pass_number, self.position)
            self._next = next(self._batches, None)
            if self._next is None:
                self._check_end_of_pass(used_in_epoch)
                if self.limit is None or not self.wraps:
                    return None
                self._begin_pass()
        return self._next

    def _check_end_of_pass(self, used_in_epoch: int) -> None:
        if self.limit is not None and not self.source.is_repeatable and self.position:
            raise ValueError(
                f"The generator ran out after {self.position} batches, {used_in_epoch} into an "
                f"epoch of {self.limit}. Ask for fewer steps or epochs, or make it endless."
            )
        if self.position == 0:
            raise ValueError(
                "The data is empty: it gave no batches. A generator runs out after one pass; "
                "to start it again each time, pass the function that makes it."
            )

    def advance(self) -> None:
        self._next = None
        self.position += 1

    def block(self, used_in_epoch: int, most: int) -> Batch | None:
        """The next few full batches of this epoch as one, if the source can. Follow with `skip`."""
        if self.limit is not None:
            most = min(most, self.limit - used_in_epoch)
        return self.source.block(self.pass_number, self.position, most)

    def skip(self, batches: int) -> None:
        self.close()
        self.position += batches

    def end_epoch(self) -> None:
        if self.limit is None:
            self._begin_pass()

    def _begin_pass(self) -> None:
        self.close()
        self.pass_number += 1
        self.position = 0

    def close(self) -> None:
        """Lets a loader's workers go."""
        self._batches = self._next = None

    def state_dict(self) -> dict[str, Any]:
        return {"pass_number": self.pass_number, "position": self.position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state == self.state_dict():
            return
        self.close()
        self.pass_number, self.position = state["pass_number"], state["position"]
        if not self.source.can_seek:
            warn(
                f"Resuming replays the first {self.position} batches of this pass over a loader or "
                "stream, so it is exact only if those repeat. Arrays and map-style data sets do."
            )
            if self.position:  # no further: the next batch may use generators yet to be restored
                self._batches = self.source.batches(self.pass_number, self.position - 1)
                next(self._batches, None)
