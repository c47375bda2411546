"""What keeps the calls of several threads apart."""

import threading
from collections.abc import Callable
from typing import Any


def in_this_thread(
    function: Callable[..., Any], elsewhere: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """Wraps a hook that belongs to one pass, since another thread's model may share the layer."""
    owner = threading.get_ident()

    def call(*args: Any, **kwargs: Any) -> Any:
        chosen = function if threading.get_ident() == owner else elsewhere
        return chosen(*args, **kwargs) if chosen else None

    return call
