"""Optimizers as pure functions, which a trace can capture. The formulas are torch's."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core.plan import HALF_TYPES

Group = dict[str, Any]
State = dict[str, Tensor]
Scalars = dict[str, Any]  # floats when eager, scalar tensors in a trace


class Rule:
    """One optimizer's update of one tensor.

    `options` may steer Python in `apply`, so a change of them means a new capture. `scalars` only
    enter arithmetic, and change freely.
    """

    counts_steps = True  # whether the state has a "step", which the caller keeps
    matches_step = False  # whether the optimizer's own `step()` does the same
    is_elementwise = False  # whether any slice of a weight can be updated alone

    def options(self, group: Group) -> dict[str, Any]:
        return {}

    def state_names(self, group: Group) -> list[str]:
        raise NotImplementedError

    def initial_state(self, weight: Tensor, group: Group) -> State:
        dtype = torch.float32 if weight.dtype in HALF_TYPES else weight.dtype
        return {name: torch.zeros_like(weight, dtype=dtype) for name in self.state_names(group)}

    def scalars(self, group: Group, step: int) -> dict[str, float]:
        """`step` counts this update, from 1. The keys may depend on the options alone."""
        raise NotImplementedError

    def apply(
        self, weight: Tensor, gradient: Tensor, state: State, scalars: Scalars, options: Group
    ) -> tuple[Tensor, State]:
        """The new weight and state. All tensors arrive in at least float32; change none."""
        raise NotImplementedError


def _common_options(group: Group) -> dict[str, Any]:
    return {"maximize": group.get("maximize", False), "decays": bool(group["weight_decay"] != 0)}


def _with_decay(weight: Tensor, gradient: Tensor, scalars: Scalars, options: Group) -> Tensor:
    gradient = -gradient if options["maximize"] else gradient
    return gradient + scalars["decay"] * weight if options["decays"] else gradient


class SGDRule(Rule):
    counts_steps = False
    matches_step = is_elementwise = True

    def options(self, group: Group) -> dict[str, Any]:
        moves = bool(group["momentum"] != 0)
        return {**_common_options(group), "momentum": moves, "nesterov": group["nesterov"]}

    def state_names(self, group: Group) -> list[str]:
        return ["momentum_buffer"] if group["momentum"] else []

    def scalars(self, group: Group, step: int) -> dict[str, float]:
        return {
            "rate": group["lr"],
            "decay": group["weight_decay"],
            "momentum": group["momentum"],
            "intake": 1.0 if step == 1 else 1 - group["dampening"],
        }

    def apply(
        self, weight: Tensor, gradient: Tensor, state: State, scalars: Scalars, options: Group
    ) -> tuple[Tensor, State]:
        gradient = _with_decay(weight, gradient, scalars, options)
        if not options["momentum"]:
            return weight - scalars["rate"] * gradient, {}
        velocity = scalars["momentum"] * state["momentum_buffer"] + scalars["intake"] * gradient
        move = gradient + scalars["momentum"] * velocity if options["nesterov"] else velocity
        return weight - scalars["rate"] * move, {"momentum_buffer": velocity}


def _moment_scalars(group: Group, step: int) -> dict[str, float]:
    beta1, beta2 = map(float, group["betas"])
    corrects = group.get("bias_correction", True)
    return {
        "rate": group["lr"],
        "decay": group["weight_decay"],
        "eps": group["eps"],
        "intake1": 1 - beta1,
        "beta2": beta2,
        "intake2": 1 - beta2,
        "unbias1": 1 / (1 - beta1**step) if corrects else 1.0,
        "unbias2": (1 - beta2**step) ** -0.5 if corrects else 1.0,
    }


def _moments(gradient: Tensor, state: State, scalars: Scalars) -> State:
    mean, square = state["exp_avg"], state["exp_avg_sq"]
    mean = mean + scalars["intake1"] * (gradient - mean)
    return {
        # A dead unit's mean would decay into denormal numbers and stay, and those are slow.
        "exp_avg": torch.where(mean.abs() < 1e-35, 0, mean),
        "exp_avg_sq": scalars["beta2"] * square + scalars["intake2"] * gradient * gradient,
    }


def _direction(mean: Tensor, square: Tensor, scalars: Scalars) -> Tensor:
    return scalars["unbias1"] * mean / (square.sqrt() * scalars["unbias2"] + scalars["eps"])


class AdamRule(Rule):
    """Adam and AdamW, which differ in one flag of the group."""

    matches_step = is_elementwise = True

    def options(self, group: Group) -> dict[str, Any]:
        options = _common_options(group)
        shrinks = options["decays"] and group["decoupled_weight_decay"]
        decays = options["decays"] and not shrinks
        return {**options, "decays": decays, "shrinks": shrinks, "amsgrad": group["amsgrad"]}

    def state_names(self, group: Group) -> list[str]:
        return ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])]

    def scalars(self, group: Group, step: int) -> dict[str, float]:
        return {**_moment_scalars(group, step), "shrink": 1 - group["lr"] * group["weight_decay"]}

    def apply(
        self, weight: Tensor, gradient: Tensor, state: State, scalars: Scalars, options: Group
    ) -> tuple[Tensor, State]:
        new = _moments(_with_decay(weight, gradient, scalars, options), state, scalars)
        square = new["exp_avg_sq"]
        if options["amsgrad"]:
            square = new["max_exp_avg_sq"] = torch.maximum(state["max_exp_avg_sq"], square)
        if options["shrinks"]:
            weight = weight * scalars["shrink"]
        return weight - scalars["rate"] * _direction(new["exp_avg"], square, scalars), new


class RMSpropRule(Rule):
    matches_step = is_elementwise = True

    def options(self, group: Group) -> dict[str, Any]:
        moves = group["momentum"] > 0
        return {**_common_options(group), "momentum": moves, "centered": group["centered"]}

    def state_names(self, group: Group) -> list[str]:
        optional = {"momentum_buffer": group["momentum"] > 0, "grad_avg": group["centered"]}
        return ["square_avg", *(name for name, is_used in optional.items() if is_used)]

    def scalars(self, group: Group, step: int) -> dict[str, float]:
        named = {name: group[name] for name in ("alpha", "eps", "momentum")}
        intake = 1 - group["alpha"]
        return {**named, "rate": group["lr"], "decay": group["weight_decay"], "intake": intake}

    def apply(
        self, weight: Tensor, gradient: Tensor, state: State, scalars: Scalars, options: Group
    ) -> tuple[Tensor, State]:
        gradient = _with_decay(weight, gradient, scalars, options)
        square = scalars["alpha"] * state["square_avg"] + scalars["intake"] * gradient * gradient
        new = {"square_avg": square}
        if options["centered"]:
            mean = state["grad_avg"] + scalars["intake"] * (gradient - state["grad_avg"])
            new["grad_avg"] = mean
            square = square - mean * mean
        move = gradient / (square.sqrt() + scalars["eps"])
        if options["momentum"]:
            move = new["momentum_buffer"] = scalars["momentum"] * state["momentum_buffer"] + move
        return weight - scalars["rate"] * move, new


class LAMBRule(Rule):
    matches_step = True

    def state_names(self, group: Group) -> list[str]:
        return ["exp_avg", "exp_avg_sq"]

    def scalars(self, group: Group, step: int) -> dict[str, float]:
        return _moment_scalars(group, step)

    def apply(
        self, weight: Tensor, gradient: Tensor, state: State, scalars: Scalars, options: Group
    ) -> tuple[Tensor, State]:
        new = _moments(gradient, state, scalars)
        move = _direction(new["exp_avg"], new["exp_avg_sq"], scalars) + scalars["decay"] * weight
        size, length = torch.linalg.vector_norm(weight), torch.linalg.vector_norm(move)
        trust = torch.where((size > 0) & (length > 0), size / length, 1.0)
        return weight - (scalars["rate"] * trust) * move, new


class LAMB(torch.optim.Optimizer):
    """AdamW's direction, scaled for each tensor to that tensor's norm (You et al., 2019).

    Args:
        params: The parameters, or groups of them.
        lr: The learning rate.
        betas: The decay of the two moments.
        eps: Added to the denominator.
        weight_decay: Decoupled, as in AdamW.
        bias_correction: Correct the moments for starting at zero.

    Example:
        model.compile(ik.optimizers.LAMB(model.module.parameters(), lr=2e-3), "crossentropy")
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        bias_correction: bool = True,
    ) -> None:
        numbers = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        for name, value in numbers.items():
            if not value >= 0:
                raise ValueError(f"{name}={value!r} must not be negative.")
        if not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas={betas!r} must both be at least 0 and less than 1.")
        super().__init__(params, {**numbers, "betas": betas, "bias_correction": bias_correction})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        rule = LAMBRule()
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state = self.state[weight]
                if not state:
                    state.update(rule.initial_state(weight, group), step=torch.tensor(0.0))
                state["step"] += 1
                scalars = rule.scalars(group, int(state["step"]))
                new_weight, new_state = rule.apply(
                    weight, weight.grad.to_dense(), state, scalars, {}
                )
                weight.copy_(new_weight)
                state.update(new_state)
        return loss


# By exact type: a subclass may step in its own way.
RULES: dict[type, Rule] = {
    torch.optim.SGD: SGDRule(),
    torch.optim.Adam: AdamRule(),
    torch.optim.AdamW: AdamRule(),
    torch.optim.RMSprop: RMSpropRule(),
    LAMB: LAMBRule(),
}
