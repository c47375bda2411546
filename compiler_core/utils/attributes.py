"""Attributes that have another value for a while."""

import contextlib
from collections.abc import Iterator
from typing import Any


class _NoContext:
    """`contextlib.nullcontext` with built-in methods. A small step enters a dozen of them."""

    __enter__: Any = type(None)
    __exit__: Any = "".format  # which takes any arguments, and returns something false


NO_CONTEXT: Any = _NoContext()


@contextlib.contextmanager
def assigned(owner: Any, **values: Any) -> Iterator[None]:
    """Gives attributes these values within the block, and their earlier ones after it."""
    earlier = {name: getattr(owner, name) for name in values}
    try:
        for name, value in values.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in earlier.items():
            setattr(owner, name, value)
