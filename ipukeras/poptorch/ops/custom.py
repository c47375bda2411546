"""`custom_op` calls Python functions in place of compiled IPU operators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ipukeras.poptorch._errors import Error, require, require_int, require_type

_implementations: dict[tuple[str, str, int | None], Callable[..., Any]] = {}


def registerCustomOp(
    name: str, domain: str, implementation: Callable[..., Any], domain_version: int | None = None
) -> None:
    """Serves `custom_op(inputs, name, domain, ...)` with `implementation(*inputs, **attributes)`.

    Gradients come from autograd; pass a `torch.autograd.Function` to write them yourself. Without
    `domain_version`, the implementation serves every version.
    """
    require(callable(implementation), f"implementation must be callable, got {implementation!r}.")
    version = None if domain_version is None else require_int("domain_version", domain_version, 0)
    key = (require_type("name", name, str), require_type("domain", domain, str), version)
    _implementations[key] = implementation


def _check_attributes(attributes: Any) -> dict[str, Any]:
    if not isinstance(attributes, dict):
        raise ValueError(f"attributes must be a dictionary, got {attributes!r}.")
    for key, value in attributes.items():
        if not isinstance(key, str):
            raise ValueError(f"All attribute keys must be strings, got {key!r}.")
        items = value if isinstance(value, list | tuple) else [value]
        if not any(all(isinstance(item, kind) for item in items) for kind in (int, float, str)):
            raise ValueError(
                f"Attribute {key} must be a float, int or str, or a list or tuple of one of those "
                f"types, got {value!r}."
            )
    return attributes


def custom_op(
    inputs: Sequence[torch.Tensor],
    name: str,
    domain: str,
    domain_version: int,
    example_outputs: Sequence[torch.Tensor],
    attributes: dict[str, Any] | None = None,
) -> list[torch.Tensor]:
    """Runs the implementation given to `registerCustomOp`, and returns its outputs as a list."""
    attributes = _check_attributes({} if attributes is None else attributes)
    keys = [(name, domain, domain_version), (name, domain, None)]
    function = next((_implementations[key] for key in keys if key in _implementations), None)
    if function is None:
        raise Error(
            f"The custom op {domain}::{name} (version {domain_version}) has no implementation, "
            "and compiled IPU operators cannot run here. Write it in PyTorch and call "
            f"poptorch.registerCustomOp({name!r}, {domain!r}, function) first."
        )
    if isinstance(function, type) and issubclass(function, torch.autograd.Function):
        result = function.apply(*inputs, *attributes.values())
    else:
        result = function(*inputs, **attributes)
    outputs = list(result) if isinstance(result, list | tuple) else [result]
    if len(outputs) != len(example_outputs):
        raise Error(
            f"The custom op {domain}::{name} returned {len(outputs)} tensors, but example_outputs "
            f"has {len(example_outputs)}."
        )
    return outputs
