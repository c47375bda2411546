"""What keeps the calls of several threads apart."""

import os
import threading
from collections.abc import Callable
from typing import Any


class _Lender:
    """Its `lock` lends what belongs to the whole process: the random generators and the tracers."""

    def __init__(self) -> None:
        self.renew()

    def renew(self) -> None:
        """Call it in a forked process, where the thread that held the lock does not exist."""
        self.lock = threading.RLock()


lender = _Lender()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lender.renew)


def in_this_thread(
    function: Callable[..., Any], elsewhere: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """Wraps a hook that belongs to one pass, since another thread's model may share the layer."""
    owner = threading.get_ident()

    def call(*args: Any, **kwargs: Any) -> Any:
        chosen = function if threading.get_ident() == owner else elsewhere
        return chosen(*args, **kwargs) if chosen else None

    return call
