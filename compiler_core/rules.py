"""The optimizers' formulas are written here, as pure functions that a trace can capture.

The plain rules compute what torch's optimizers do. A variant is a subclass that gives the same
formula other options, other scalars or other names for its state.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core.plan import HALF_TYPES
from ipukeras.compiler_core.precision import widen

Group = dict[str, Any]
State = dict[str, Tensor]
Scalars = dict[str, Any]  # floats when eager, scalar tensors in a trace


class Rule:
    """A rule is one optimizer's update of one tensor.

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
        """Returns the numbers of update `step`, from 1. Only the options may decide the keys."""
        raise NotImplementedError

    def apply(
        self, weight: Tensor, gradient: Tensor, state: State, scalars: Scalars, options: Group
    ) -> tuple[Tensor, State]:
        """Returns the new weight and state. It gets float32 or wider, and changes no tensor."""
        raise NotImplementedError

    @torch.no_grad()
    def step(
        self, optimizer: torch.optim.Optimizer, closure: Callable[[], Any] | None, **settings: Any
    ) -> Any:
        """Serves as the optimizer's `step`. The `settings` count as keys of every group."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in optimizer.param_groups:
            options = group | settings
            for weight in group["params"]:
                if weight.grad is not None:
                    self._step_weight(weight, weight.grad, optimizer.state[weight], options)
        return loss

    def _step_weight(self, weight: Tensor, gradient: Tensor, stored: State, group: Group) -> None:
        if not stored:
            stored.update(self.initial_state(weight, group))
        if self.counts_steps:
            stored.setdefault("step", torch.tensor(0.0))
            stored["step"] += 1
        state = {name: widen(stored[name]) for name in self.state_names(group)}
        scalars = self.scalars(group, int(stored.get("step", 0)))
        new_weight, new_state = self.apply(
            widen(weight), widen(gradient.to_dense()), state, scalars, self.options(group)
        )
        weight.copy_(new_weight)
        stored.update(new_state)


def _common_options(group: Group) -> dict[str, Any]:
    return {"maximize": group.get("maximize", False), "decays": bool(group["weight_decay"] != 0)}


def _with_decay(weight: Tensor, gradient: Tensor, scalars: Scalars, options: Group) -> Tensor:
    gradient = -gradient if options["maximize"] else gradient
    return gradient + scalars["decay"] * weight if options["decays"] else gradient


class SGDRule(Rule):
    counts_steps = False
    matches_step = is_elementwise = True
    velocity = "momentum_buffer"

    def options(self, group: Group) -> dict[str, Any]:
        moves = bool(group["momentum"] != 0)
        return {**_common_options(group), "momentum": moves, "nesterov": group["nesterov"]}

    def state_names(self, group: Group) -> list[str]:
        return [self.velocity] if group["momentum"] else []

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
        velocity = scalars["momentum"] * state[self.velocity] + scalars["intake"] * gradient
        lookahead = scalars.get("lookahead", scalars["momentum"])
        move = gradient + lookahead * velocity if options["nesterov"] else velocity
        return weight - scalars["rate"] * move, {self.velocity: velocity}


class ScaledSGDRule(SGDRule):
    """The IPU's SGD stores its velocity multiplied by the group's `velocity_scaling`.

    Unlike torch's, it dampens the first step too, and steps that have no momentum.
    """

    matches_step = False

    def scalars(self, group: Group, step: int) -> dict[str, float]:
        scalars = super().scalars(group, step)
        intake, scale = 1 - group["dampening"], group.get("velocity_scaling", 1.0)
        if not group["momentum"]:
            return scalars | {"rate": group["lr"] * intake}
        if group["nesterov"]:
            return scalars | {"intake": intake * scale, "lookahead": group["momentum"] / scale}
        return scalars | {"intake": intake * scale, "rate": group["lr"] / scale}


class _MomentsRule(Rule):
    """Adam and LAMB both keep running means of the gradient and of its square."""

    matches_step = True
    mean, square = "exp_avg", "exp_avg_sq"

    def state_names(self, group: Group) -> list[str]:
        return [self.mean, self.square]

    def scalars(self, group: Group, step: int) -> dict[str, float]:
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

    def _moments(self, gradient: Tensor, state: State, scalars: Scalars) -> State:
        mean, square = state[self.mean], state[self.square]
        mean = mean + scalars["intake1"] * (gradient - mean)
        return {
            # A dead unit's mean would decay into denormal numbers and stay, and those are slow.
            self.mean: torch.where(mean.abs() < 1e-35, 0, mean),
            self.square: scalars["beta2"] * square + scalars["intake2"] * gradient * gradient,
        }


def _direction(mean: Tensor, square: Tensor, scalars: Scalars) -> Tensor:
    return scalars["unbias1"] * mean / (square.sqrt() * scalars["unbias2"] + scalars["eps"])


class AdamRule(_MomentsRule):
    """Adam and AdamW differ only in the group's `decoupled_weight_decay`."""

    is_elementwise = True

    def options(self, group: Group) -> dict[str, Any]:
        options = _common_options(group)
        shrinks = options["decays"] and group["decoupled_weight_decay"]
        decays = options["decays"] and not shrinks
        return {**options, "decays": decays, "shrinks": shrinks, "amsgrad": group["amsgrad"]}

    def state_names(self, group: Group) -> list[str]:
        return super().state_names(group) + (["max_exp_avg_sq"] if group["amsgrad"] else [])

    def scalars(self, group: Group, step: int) -> dict[str, float]:
        return super().scalars(group, step) | {"shrink": 1 - group["lr"] * group["weight_decay"]}

    def apply(
        self, weight: Tensor, gradient: Tensor, state: State, scalars: Scalars, options: Group
    ) -> tuple[Tensor, State]:
        new = self._moments(_with_decay(weight, gradient, scalars, options), state, scalars)
        square = new[self.square]
        if options["amsgrad"]:
            square = new["max_exp_avg_sq"] = torch.maximum(state["max_exp_avg_sq"], square)
        if options["shrinks"]:
            weight = weight * scalars["shrink"]
        return weight - scalars["rate"] * _direction(new[self.mean], square, scalars), new


class RMSpropRule(Rule):
    """A subclass may turn on the option `tf_variant`, which is TensorFlow's RMSprop.

    There the mean square starts at 1, epsilon is inside the root, and the rate inside the velocity.
    """

    matches_step = is_elementwise = True
    square, velocity, mean = "square_avg", "momentum_buffer", "grad_avg"

    def options(self, group: Group) -> dict[str, Any]:
        own = {"momentum": group["momentum"] > 0, "centered": group["centered"]}
        return {**_common_options(group), **own, "tf_variant": False}

    def state_names(self, group: Group) -> list[str]:
        options = self.options(group)
        optional = {self.velocity: options["momentum"], self.mean: options["centered"]}
        return [self.square, *(name for name, is_used in optional.items() if is_used)]

    def initial_state(self, weight: Tensor, group: Group) -> State:
        state = super().initial_state(weight, group)
        if self.options(group)["tf_variant"]:
            state[self.square].fill_(1)
        return state

    def scalars(self, group: Group, step: int) -> dict[str, float]:
        named = {name: group[name] for name in ("alpha", "eps", "momentum")}
        intake = 1 - group["alpha"]
        return {**named, "rate": group["lr"], "decay": group["weight_decay"], "intake": intake}

    def apply(
        self, weight: Tensor, gradient: Tensor, state: State, scalars: Scalars, options: Group
    ) -> tuple[Tensor, State]:
        gradient = _with_decay(weight, gradient, scalars, options)
        square = scalars["alpha"] * state[self.square] + scalars["intake"] * gradient * gradient
        new = {self.square: square}
        if options["centered"]:
            mean = state[self.mean] + scalars["intake"] * (gradient - state[self.mean])
            new[self.mean] = mean
            square = square - mean * mean
        if options["tf_variant"]:
            move = scalars["rate"] * gradient / (square + scalars["eps"]).sqrt()
        else:
            move = gradient / (square.sqrt() + scalars["eps"])
        if options["momentum"]:
            move = new[self.velocity] = scalars["momentum"] * state[self.velocity] + move
        return weight - (move if options["tf_variant"] else scalars["rate"] * move), new


class LAMBRule(_MomentsRule):
    """A subclass may add the scalar `max_weight_norm`, which caps the norm of the weight."""

    def apply(
        self, weight: Tensor, gradient: Tensor, state: State, scalars: Scalars, options: Group
    ) -> tuple[Tensor, State]:
        new = self._moments(gradient, state, scalars)
        move = _direction(new[self.mean], new[self.square], scalars) + scalars["decay"] * weight
        size, length = torch.linalg.vector_norm(weight), torch.linalg.vector_norm(move)
        if "max_weight_norm" in scalars:
            size = size.clamp(max=scalars["max_weight_norm"])
        trust = torch.where((size > 0) & (length > 0), size / length, 1.0)
        return weight - (scalars["rate"] * trust) * move, new


class LAMB(torch.optim.Optimizer):
    """Scales AdamW's step for each tensor to that tensor's norm (You et al., 2019).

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

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return LAMBRule().step(self, closure)


# By exact type: a subclass may step in its own way.
RULES: dict[type, Rule] = {
    torch.optim.SGD: SGDRule(),
    torch.optim.Adam: AdamRule(),
    torch.optim.AdamW: AdamRule(),
    torch.optim.RMSprop: RMSpropRule(),
    LAMB: LAMBRule(),
}
