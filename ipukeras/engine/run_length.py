"""How long a `fit` is, in epochs and in updates."""

from typing import NamedTuple


class _Default(int):
    """Keras's value, which can be told from the same one given."""


ONE_EPOCH: int = _Default(1)


class RunLength(NamedTuple):
    epochs: int
    steps_per_epoch: int | None  # None: one pass over the data
    updates: int | None  # from epoch 0 on; None where the data has no length


def run_length(
    epochs: int,
    steps_per_epoch: int | None,
    steps_per_pass: int | None,
    max_updates: int | None,
    validate_every: int | None,
) -> RunLength:
    """`validate_every` cuts the same run into epochs of that many updates."""
    steps = steps_per_epoch or steps_per_pass
    updates = steps and steps * epochs
    if max_updates is None and validate_every is None:
        return RunLength(int(epochs), steps_per_epoch, updates)
    if max_updates is not None and epochs is ONE_EPOCH:
        updates = max_updates
    elif updates is not None:
        updates = min(updates, max_updates or updates)
    else:
        raise ValueError(
            "The data has no length, so epochs cannot be counted in updates. Give max_updates "
            "without epochs, or give steps_per_epoch."
        )
    period = validate_every or steps or updates
    return RunLength(
        -(-updates // period),
        validate_every or steps_per_epoch or (None if steps else period),
        updates,
    )
