"""How long a `fit` is, in epochs and in updates."""

import dataclasses
import functools
import math


class _Default(int):
    """Keras's value, which can be told from the same one given."""


ONE_EPOCH: int = _Default(1)


@dataclasses.dataclass(frozen=True)
class RunLength:
    """Follows from `fit`'s arguments, if all the passes ahead are as long as the present one.

    `validate_every` cuts the same run into epochs of that many updates.
    """

    given_epochs: int
    steps_per_epoch: int | None
    max_updates: int | None
    validate_every: int | None
    steps_per_pass: int | None
    before: tuple[int, int] = (0, 0)  # the passes and the updates until it got that length

    @property
    def _steps(self) -> int | None:
        return self.steps_per_epoch or self.steps_per_pass

    @functools.cached_property
    def updates(self) -> int | None:
        """Those of the whole run, from epoch 0 on, if they are known."""
        if self.max_updates and self.given_epochs is ONE_EPOCH:
            return self.max_updates
        if self._steps:
            updates = self.before[1] + self._steps * (self.given_epochs - self.before[0])
            return min(updates, self.max_updates or updates)
        if self.max_updates or self.validate_every:
            raise ValueError(
                "The data has no length, so epochs cannot be counted in updates. Give max_updates "
                "without epochs, or give steps_per_epoch."
            )
        return None

    @functools.cached_property
    def limit(self) -> int | None:
        """The updates of an epoch, unless that is a pass."""
        return self.validate_every or (self.steps_per_epoch if self._steps else self.updates)

    @functools.cached_property
    def _pace(self) -> tuple[int, int, int]:
        """Some epochs, their updates, and the updates of each epoch after them."""
        return (0, 0, self.limit) if self.limit else (*self.before, self._steps or 0)

    @property
    def epochs(self) -> int:
        if not (self.updates and (self.max_updates or self.validate_every)):
            return int(self.given_epochs)
        epochs, updates, period = self._pace
        return epochs - (updates - self.updates) // period

    def done(self, epoch: int, batch: int) -> int:
        epochs, updates, period = self._pace
        return updates + (epoch - epochs) * period + batch

    @functools.cached_property
    def cut(self) -> float:
        """The update at which the run ends in mid-epoch. A loader may outlast its own length."""
        _, before, period = self._pace
        return self.updates if self.updates and (self.updates - before) % period else math.inf

    def with_passes_of(self, steps: int | None, done: int) -> "RunLength":
        """Returns the run in which a pass that begins after `done` updates has `steps`."""
        if self.steps_per_epoch or not (steps and self.steps_per_pass):
            return self
        passes = self.before[0] + (done - self.before[1]) // self.steps_per_pass
        return dataclasses.replace(self, steps_per_pass=steps, before=(passes, done))
