"""What a Keras 3 model on the torch back end needs, to train as Keras trains it."""

import sys
from collections.abc import Callable
from typing import Any

from ipukeras.compiler_core import Plan

PENALTY = "regularization_loss"  # the term of its regularizers and `add_loss`


def is_keras(module: Any) -> bool:
    keras = sys.modules.get("keras")  # the user has imported it, if this is one
    return keras is not None and isinstance(module, keras.layers.Layer)


def require_trainable(module: Any, plan: Plan) -> None:
    if not module.built:
        raise ValueError(
            "The Keras model has no weights yet. Begin it with keras.Input, or call its build."
        )
    if plan.replicas * plan.stages > 1 or plan.precision not in ("float32", None):
        raise ValueError(
            "A Keras model keeps its weights and their types to itself, so replicas, pipeline and "
            "precision cannot reach them. Leave those out, and use Keras's own dtype policy."
        )


def call(module: Any, x: Any) -> Any:
    """Keras takes several inputs as one argument, and never reads torch's train flag."""
    return module(x, training=module.training)


def constraining(module: Any, advance: Callable[[int], None]) -> Callable[[int], None]:
    """`advance`, which follows each update, after the weights' constraints."""

    def constrain_and_advance(updates: int) -> None:
        for variable in module.trainable_variables:
            if variable.constraint is not None:
                variable.assign(variable.constraint(variable))
        advance(updates)

    return constrain_and_advance
