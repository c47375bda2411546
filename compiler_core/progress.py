"""What moves on with each update, besides the weights and the optimizer's state."""

import dataclasses
from collections.abc import Callable

from ipukeras.compiler_core.loss_scaling import LossScale
from ipukeras.compiler_core.objective import Report


@dataclasses.dataclass
class Progress:
    scale: LossScale
    # Given the count of applied updates, it sets the optimizer's rates for the next one.
    schedule: Callable[[int], None] = lambda updates: None
    updates: int = 0  # applied
    batches_trained: int = 0  # skipped updates included; it keys the random numbers
    batches_inferred: int = 0

    def advance_by(self, updates: int) -> None:
        """After several applied updates under a fixed loss scale."""
        self.batches_trained += updates
        self.updates += updates
        self.schedule(self.updates)

    def advance(self, report: Report) -> None:
        report.loss_scale = self.scale.value
        report.skipped = self.scale.is_dynamic and not report.applied
        self.batches_trained += 1
        self.scale.observe(report)
        if report.applied:
            self.updates += 1
            self.schedule(self.updates)
