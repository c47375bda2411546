"""Trains a Keras 3 model on the torch back end as Keras would."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ipukeras.compiler_core import Plan
from ipukeras.integrations.base import Adapter, is_instance


def takes_target_first(function: Any) -> bool:
    """Returns whether it is one of Keras's loss or metric objects."""
    is_loss = is_instance(function, "keras.losses", "Loss")
    return is_loss or is_instance(function, "keras.metrics", "Metric")


def _call(module: Any, x: Any) -> Any:
    """Keras takes several inputs as one argument, and never reads torch's train flag."""
    return module(x, training=module.training)


class KerasAdapter(Adapter):
    extra_term = "regularization_loss"  # of its regularizers and `add_loss`
    draws_from_torch = False
    caller = staticmethod(_call)

    @staticmethod
    def claims(module: nn.Module) -> bool:
        return is_instance(module, "keras.layers", "Layer")

    def extra_loss(self, zero: Tensor) -> Tensor:
        return sum(self.module.losses, zero)

    def require_trainable(self, plan: Plan) -> None:
        if not self.module.built:
            raise ValueError(
                "The Keras model has no weights yet. Begin it with keras.Input, or call its build."
            )
        if plan.replicas * plan.stages > 1 or plan.precision not in ("float32", None):
            raise ValueError(
                "A Keras model keeps its weights and their types to itself, so replicas, pipeline "
                "and precision cannot reach them. Leave those out, and use Keras's own dtype "
                "policy."
            )

    def after_update(self) -> Callable[[], None]:
        return self._constrain

    def _constrain(self) -> None:
        for variable in self.module.trainable_variables:
            if variable.constraint is not None:
                variable.assign(variable.constraint(variable))
