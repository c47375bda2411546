"""Loss scaling policies. They live on the host, so a new scale never causes a new capture."""

from typing import Any

import torch

from ipukeras.compiler_core.objective import Report
from ipukeras.compiler_core.plan import Plan


class LossScale:
    """A fixed scale. Subclasses change `value` in `observe`."""

    is_dynamic = False

    def __init__(self, value: float = 1.0) -> None:
        self.value = float(value)

    @property
    def is_used(self) -> bool:
        return self.is_dynamic or self.value != 1

    def observe(self, report: Report) -> None:
        """Sees every update, applied or not."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes the state of any policy, and keeps what applies."""


class DynamicLossScale(LossScale):
    """Halves after an overflow, and doubles after a long run of applied updates."""

    is_dynamic = True
    BOUNDS = (1.0, 2.0**24)
    GROWTH_INTERVAL = 2000
    # Enough to fall from the top bound to the bottom one, and to try a few batches there.
    MOST_SKIPS_IN_A_ROW = 32

    def __init__(self, value: float = 2.0**16) -> None:
        super().__init__(value)
        self.skipped = 0
        self.skipped_in_a_row = 0
        self.applied_in_a_row = 0
        self.value_before_skips = self.value

    def observe(self, report: Report) -> None:
        if self.is_exhausted:  # the caller has raised, and the user has started again
            self.skipped_in_a_row = 0
        if self.skipped_in_a_row == 0:
            self.value_before_skips = self.value
        if report.applied:
            self.skipped_in_a_row = 0
            self.applied_in_a_row += 1
            if self.applied_in_a_row % self.GROWTH_INTERVAL == 0:
                self.value = min(self.value * 2, self.BOUNDS[1])
        else:
            self.skipped += 1
            self.skipped_in_a_row += 1
            self.applied_in_a_row = 0
            self.value = max(self.value / 2, self.BOUNDS[0])
            if self.is_exhausted:  # no scale helped, so the scale was not at fault
                self.value = self.value_before_skips

    @property
    def is_exhausted(self) -> bool:
        return self.skipped_in_a_row >= self.MOST_SKIPS_IN_A_ROW

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in vars(self) if name in state})


def loss_scale_for(plan: Plan) -> LossScale:
    if plan.loss_scaling == "auto":
        return DynamicLossScale() if plan.compute_dtype is torch.float16 else LossScale()
    return LossScale(plan.loss_scaling or 1.0)
