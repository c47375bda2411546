"""How long a `fit` is, in epochs and in updates."""


class _Default(int):
    """Keras's value, which can be told from the same one given."""


ONE_EPOCH: int = _Default(1)


def run_length(
    epochs: int,
    steps_per_epoch: int | None,
    steps_per_pass: int | None,
    max_updates: int | None,
    validate_every: int | None,
) -> tuple[int, int | None, int | None]:
    """Returns the epochs, the steps of each unless that is a pass, and all the updates if known.

    `validate_every` cuts the same run into epochs of that many updates.
    """
    steps = steps_per_epoch or steps_per_pass
    updates = steps and steps * epochs
    if max_updates is None and validate_every is None:
        return int(epochs), steps_per_epoch, updates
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
    limit = validate_every or steps_per_epoch or (None if steps else period)
    return -(-updates // period), limit, updates
