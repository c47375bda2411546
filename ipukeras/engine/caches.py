"""Turns off the caches of keys and values that decoders fill, while a step runs."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from ipukeras import integrations


class Caches:
    """A recomputed block would add to a decoder's cache twice, and a step has no use for one.

    A wrapper need not pass `use_cache` on, so it is turned off in the configurations.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._are_read = False  # by the module itself, which then keeps them
        self.turned_off: list[Any] = []

    def _set(self, use_cache: bool) -> None:
        for switch in self.turned_off:
            switch.use_cache = use_cache

    def keep_on(self) -> None:
        self._are_read = True
        self._set(True)

    @contextlib.contextmanager
    def off(self) -> Iterator[None]:
        outer, parts = self.turned_off, integrations.pretrained_parts(self._module).values()
        found = [switch for part in parts if (switch := part.cache_switch) is not None]
        self.turned_off = outer + found
        self._set(self._are_read)
        try:
            yield
        finally:
            self.turned_off = found
            self._set(True)
            self.turned_off = outer

    @contextlib.contextmanager
    def on(self) -> Iterator[None]:
        """Within `off`, serves code that may generate text or save the configuration."""
        self._set(True)
        try:
            yield
        finally:
            self._set(self._are_read)
