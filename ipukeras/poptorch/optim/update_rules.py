"""PopTorch's update formulas, as rules of the core.

A parameter group holds PyTorch's keys, and optionally those read with `get` below. State starts at
zero, and is named as PopART prefixes it: `Accl`, `Accl1`, `Accl2`, `Accl3`.
"""

import torch
from torch import Tensor

from ipukeras.compiler_core import Group, Rule, Scalars, State


class _Rule(Rule):
    def options(self, group: Group) -> Group:
        return {"maximize": bool(group.get("maximize")), "decays": group["weight_decay"] != 0}

    def state_type(self, name: str, weight: Tensor, group: Group) -> torch.dtype:
        order = "second" if name == "Accl2" else "first"
        return _at_least(group.get(f"{order}_order_momentum_accum_type"), weight)

    def initial_state(self, weight: Tensor, group: Group) -> State:
        return {
            name: torch.zeros_like(weight, dtype=self.state_type(name, weight, group))
            for name in self.state_names(group)
        }


def _at_least(chosen: torch.dtype | None, weight: Tensor) -> torch.dtype:
    """Float32, the default, stands for full precision."""
    return (
        torch.float16
        if chosen is torch.float16
        else torch.promote_types(weight.dtype, torch.float32)
    )


def _descent(weight: Tensor, gradient: Tensor, scalars: Scalars, options: Group) -> Tensor:
    gradient = -gradient if options["maximize"] else gradient
    return gradient + scalars["decay"] * weight if options["decays"] else gradient


class SGDRule(_Rule):
    """Dampens from the first step, even without momentum. Stores a scaled velocity."""

    counts_steps = False

    def options(self, group: Group) -> Group:
        names = self.state_names(group)
        return super().options(group) | {"state": names, "nesterov": bool(group.get("nesterov"))}

    def state_names(self, group: Group) -> list[str]:
        if not group["momentum"]:
            return []
        return ["Accl" if group.get("use_combined_accum") else "Accl1"]

    def state_type(self, name: str, weight: Tensor, group: Group) -> torch.dtype:
        return (
            weight.dtype if name == "Accl" else _at_least(group.get("velocity_accum_type"), weight)
        )

    def scalars(self, group: Group, step: int) -> dict[str, float]:
        return {
            "rate": group["lr"],
            "decay": group["weight_decay"],
            "momentum": group["momentum"],
            "intake": 1 - group["dampening"],
            "scale": group.get("velocity_scaling", 1.0),
        }

    def apply(
        self, weight: Tensor, gradient: Tensor, state: State, scalars: Scalars, options: Group
    ) -> tuple[Tensor, State]:
        descent = _descent(weight, gradient, scalars, options)
        if not options["state"]:
            return weight - (scalars["rate"] * scalars["intake"]) * descent, {}
        (name,) = options["state"]
        kept = (scalars["momentum"] / scalars["scale"]) * state[name]
        velocity = kept + scalars["intake"] * descent
        move = descent + scalars["momentum"] * velocity if options["nesterov"] else velocity
        return weight - scalars["rate"] * move, {name: scalars["scale"] * velocity}


class AdamRule(_Rule):
    """Adam or, with `decoupled_weight_decay` in the group, AdamW."""

    def options(self, group: Group) -> Group:
        options = super().options(group)
        is_decoupled = bool(group.get("decoupled_weight_decay"))
        return options | {
            "decays": options["decays"] and not is_decoupled,
            "shrinks": options["decays"] and is_decoupled,
        }

    def state_names(self, group: Group) -> list[str]:
        return ["Accl1", "Accl2"]

    def scalars(self, group: Group, step: int) -> dict[str, float]:
        beta1, beta2 = map(float, group["betas"])
        corrects = group.get("bias_correction", True)
        return {
            "rate": group["lr"],
            "decay": group["weight_decay"],
            "eps": group["eps"],
            "beta1": beta1,
            "beta2": beta2,
            "intake1": 1 - beta1,
            "intake2": 1 - beta2,
            "unbias1": 1 / (1 - beta1**step) if corrects else 1.0,
            "unbias2": 1 / (1 - beta2**step) if corrects else 1.0,
        }

    def apply(
        self, weight: Tensor, gradient: Tensor, state: State, scalars: Scalars, options: Group
    ) -> tuple[Tensor, State]:
        descent = _descent(weight, gradient, scalars, options)
        mean = scalars["beta1"] * state["Accl1"] + scalars["intake1"] * descent
        square = scalars["beta2"] * state["Accl2"] + scalars["intake2"] * descent * descent
        move = scalars["unbias1"] * mean / ((scalars["unbias2"] * square).sqrt() + scalars["eps"])
        if options["shrinks"]:
            move = move + scalars["decay"] * weight
        return weight - self._rate(weight, move, scalars) * move, {"Accl1": mean, "Accl2": square}

    def _rate(self, weight: Tensor, move: Tensor, scalars: Scalars) -> Tensor:
        return scalars["rate"]


class LAMBRule(AdamRule):
    def options(self, group: Group) -> Group:
        return super().options(group | {"decoupled_weight_decay": True})

    def scalars(self, group: Group, step: int) -> dict[str, float]:
        return super().scalars(group, step) | {"most": group.get("max_weight_norm", 65500.0)}

    def _rate(self, weight: Tensor, move: Tensor, scalars: Scalars) -> Tensor:
        size = torch.linalg.vector_norm(weight).clamp(max=scalars["most"])
        length = torch.linalg.vector_norm(move)
        return scalars["rate"] * torch.where((size > 0) & (length > 0), size / length, 1.0)


class RMSpropRule(_Rule):
    """`Accl1` is the mean square, `Accl2` the mean if centred, `Accl3` the momentum if any."""

    counts_steps = False

    def options(self, group: Group) -> Group:
        is_tf = bool(group.get("use_tf_variant"))
        return super().options(group) | {"state": self.state_names(group), "tf": is_tf}

    def state_names(self, group: Group) -> list[str]:
        used = {"Accl1": True, "Accl2": group["centered"], "Accl3": group["momentum"]}
        return [name for name, is_used in used.items() if is_used]

    def initial_state(self, weight: Tensor, group: Group) -> State:
        state = super().initial_state(weight, group)
        state["Accl1"] += bool(group.get("use_tf_variant"))
        return state

    def scalars(self, group: Group, step: int) -> dict[str, float]:
        return {name: group[name] for name in ("alpha", "eps", "momentum")} | {
            "rate": group["lr"],
            "decay": group["weight_decay"],
            "intake": 1 - group["alpha"],
        }

    def apply(
        self, weight: Tensor, gradient: Tensor, state: State, scalars: Scalars, options: Group
    ) -> tuple[Tensor, State]:
        descent = _descent(weight, gradient, scalars, options)
        square = scalars["alpha"] * state["Accl1"] + scalars["intake"] * descent * descent
        new = {"Accl1": square}
        if "Accl2" in options["state"]:
            mean = new["Accl2"] = scalars["alpha"] * state["Accl2"] + scalars["intake"] * descent
            square = square - mean * mean
        if options["tf"]:
            move = scalars["rate"] * descent / (square + scalars["eps"]).sqrt()
        else:
            move = descent / (square.sqrt() + scalars["eps"])
        if "Accl3" in options["state"]:
            move = new["Accl3"] = scalars["momentum"] * state["Accl3"] + move
        return weight - (move if options["tf"] else scalars["rate"] * move), new
