"""What a copy's calls show of the language models in it: their caches, and their labels."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ipukeras import integrations
from ipukeras.compiler_core import forwards_replaced, log, quantised
from ipukeras.integrations import Adapter


def field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


class ModelCall(NamedTuple):
    adapter: Adapter
    forward: Callable[..., Any]
    arguments: inspect.BoundArguments
    output: Any
    is_nested: bool  # within the call of another pretrained model


def _takes_labels(layer: nn.Module) -> bool:
    is_python = not isinstance(layer, torch.jit.ScriptModule)
    return is_python and "labels" in inspect.signature(layer.forward).parameters


def _models_in(module: nn.Module) -> list[Adapter]:
    """The pretrained models, and the module itself if it is none and takes labels."""
    parts = list(integrations.pretrained_parts(module).values())
    is_own = not integrations.inner_adapter(module).is_pretrained and _takes_labels(module)
    return [Adapter(module), *parts] if is_own else parts


def _may_shift(adapter: Adapter) -> bool:
    is_known_not_to = adapter.is_pretrained and not adapter.may_shift_labels
    return not is_known_not_to and _takes_labels(adapter.module)


def may_shift_labels(module: nn.Module) -> bool:
    adapter = integrations.inner_adapter(module)
    return any(map(_may_shift, [adapter] if adapter.is_pretrained else _models_in(module)))


def may_read_cache(module: nn.Module) -> bool:
    """Only the user's own code hands a cache from one call to the next."""
    return not integrations.inner_adapter(module).has_stock_forward


@contextlib.contextmanager
def recorded_calls(module: nn.Module) -> Iterator[list[ModelCall]]:
    """Records the calls of the models in `module`. Hooks would miss a direct call of `forward`."""
    calls: list[ModelCall] = []
    running: list[Adapter] = []

    def record(adapter: Adapter, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_nested = any(each.is_pretrained for each in running)
        running.append(adapter)
        output = forward(*args, **kwargs)
        running.pop()
        arguments = inspect.signature(forward).bind(*args, **kwargs)
        calls.append(ModelCall(adapter, forward, arguments, output, is_nested))
        return output

    recording = {
        a.module: functools.partial(record, a, a.module.forward) for a in _models_in(module)
    }
    with forwards_replaced(recording):
        yield calls


def passes_a_cache(calls: list[ModelCall]) -> bool:
    return any(
        call.adapter.is_cache(value)
        for call in calls
        if not call.is_nested
        for value in (*call.arguments.args, *call.arguments.kwargs.values())
    )


def next_token_classes(calls: list[ModelCall]) -> int | None:
    """Returns the size of the vocabulary, if the outermost model with a loss shifts its labels."""
    for call in reversed(calls):
        logits = field(call.output, "logits")
        is_per_token = isinstance(logits, Tensor) and logits.ndim == 3 and min(logits.shape[1:]) > 1
        if is_per_token and _may_shift(call.adapter):
            with log.tolerating("the module's own loss does not take made-up labels"):
                if (is_shifted := _is_shifted(call, logits)) is not None:
                    return logits.shape[2] if is_shifted else None
    return None


def _is_shifted(call: ModelCall, logits: Tensor) -> bool | None:
    """Labels every second position, and sees which logits get a gradient. None: it has no loss."""
    arguments = call.arguments
    labels = logits.new_zeros(logits.shape[:2], dtype=torch.int64)
    arguments.arguments.update(call.adapter.shortened(arguments.arguments | {"labels": labels}))
    arguments.arguments["labels"][:, ::2] = -100
    for weight in call.adapter.module.parameters():  # of the copy, so that frozen ones tell too
        weight.requires_grad_(quantised.holds_floats(weight))
    with torch.enable_grad():
        output = call.forward(*arguments.args, **arguments.kwargs)
        loss, logits = field(output, "loss"), field(output, "logits")
        if not isinstance(loss, Tensor):
            return None
        (gradient,) = torch.autograd.grad(loss.sum(), logits)
    return bool(gradient[:, ::2].any() and not gradient[:, 1::2].any())
