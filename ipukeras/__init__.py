"""Keras's `compile` and `fit` for any PyTorch module, with the IPU's execution model."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ipukeras import applications, callbacks, optimizers, schedules
    from ipukeras.engine.seeding import set_random_seed
    from ipukeras.logged import log
    from ipukeras.model import Model, load_model

__version__ = "0.1.0"
__all__ = [
    "Model",
    "applications",
    "callbacks",
    "load_model",
    "log",
    "optimizers",
    "schedules",
    "set_random_seed",
]

_HOMES = {
    "Model": "ipukeras.model",
    "load_model": "ipukeras.model",
    "log": "ipukeras.logged",
    "set_random_seed": "ipukeras.engine.seeding",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that the command can print its help without importing torch.
    if name in _HOMES:
        return globals().setdefault(name, getattr(importlib.import_module(_HOMES[name]), name))
    if name in __all__:
        return importlib.import_module(f"ipukeras.{name}")
    raise AttributeError(f"module 'ipukeras' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
