"""What a subclass of `Model` adds: methods of its own, and attributes beside the module."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from torch import nn

Method = TypeVar("Method", bound=Callable[..., Any])
_METHODS = ("train_step", "test_step", "predict_step", "compute_loss")
_OURS = {"module", "stop_training", "_state", "_scorings"}


def built_in(method: Method) -> Method:
    vars(method)["is_built_in"] = True
    return method


def _modules_in(value: Any) -> Iterator[tuple[str, nn.Module]]:
    """Stops at the first member that is no module, since a container may hold a whole data set."""
    if isinstance(value, nn.Module):
        yield "", value
    elif isinstance(value, list | tuple | dict):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            if not isinstance(member, nn.Module):
                return
            yield f"[{key!r}]", member


def modules_among(attributes: Mapping[str, Any]) -> dict[str, nn.Module]:
    """Such as a teacher, or a list or dict of teachers."""
    return {name + key: each for name, v in attributes.items() for key, each in _modules_in(v)}


class Owner:
    def __init__(self, model: Any) -> None:
        self._model = weakref.ref(model)  # which holds this, and should not hold itself

    @property
    def model(self) -> Any:
        return self._model()

    def own(self, name: str) -> Callable[..., Any] | None:
        """That method, unless it is the built-in one."""
        method = getattr(self._model(), name, None)
        return None if hasattr(method, "is_built_in") else method

    @property
    def overridden(self) -> list[str]:
        model, names = self._model(), []
        for name in _METHODS:
            method = getattr(model, name, None)
            if method and not hasattr(method, "is_built_in"):
                names.append(name)
        return names

    def attributes(self) -> dict[str, Any]:
        """Only where a step could use them."""
        found = vars(self.model) if self.overridden else {}
        return {name: value for name, value in found.items() if name not in _OURS}

    def modules(self) -> dict[str, nn.Module]:
        """Those among its attributes that are not a part of its module."""
        if getattr(self._model(), "__dict__", {}).keys() <= _OURS:
            return {}
        found = modules_among(self.attributes())
        inner = set(self.model.module.modules()) if found else set()
        return {name: value for name, value in found.items() if value not in inner}
