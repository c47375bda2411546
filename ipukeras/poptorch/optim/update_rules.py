"""PopTorch's optimizers use the core's formulas, with PopART's names and types for the state.

A parameter group holds PyTorch's keys, and optionally those that are read with `get` below.
"""

import torch
from torch import Tensor

from ipukeras.compiler_core import Group, Rule, State, rules


class _DeviceRule(Rule):
    matches_step = False

    def initial_state(self, weight: Tensor, group: Group) -> State:
        state = super().initial_state(weight, group)
        # Float32, the default type, stands for full precision.
        return {
            name: value.half() if self._chosen_type(name, group) is torch.float16 else value
            for name, value in state.items()
        }

    def _chosen_type(self, name: str, group: Group) -> torch.dtype | None:
        order = "second" if name == "Accl2" else "first"
        return group.get(f"{order}_order_momentum_accum_type")


class SGDRule(_DeviceRule, rules.ScaledSGDRule):
    velocity = "Accl1"

    def _chosen_type(self, name: str, group: Group) -> torch.dtype | None:
        return group.get("velocity_accum_type")


class CombinedSGDRule(rules.ScaledSGDRule):
    """With `use_combined_accum`, the velocity has the type of its weight."""

    velocity = "Accl"

    def initial_state(self, weight: Tensor, group: Group) -> State:
        return {name: torch.zeros_like(weight) for name in self.state_names(group)}


class AdamRule(_DeviceRule, rules.AdamRule):
    mean, square = "Accl1", "Accl2"


class LAMBRule(_DeviceRule, rules.LAMBRule):
    mean, square = "Accl1", "Accl2"

    def scalars(self, group: Group, step: int) -> dict[str, float]:
        cap = group.get("max_weight_norm", 65500.0)
        return super().scalars(group, step) | {"max_weight_norm": cap}


class RMSpropRule(_DeviceRule, rules.RMSpropRule):
    counts_steps = False
    square, mean, velocity = "Accl1", "Accl2", "Accl3"

    def options(self, group: Group) -> Group:
        return super().options(group) | {"tf_variant": bool(group.get("use_tf_variant"))}
