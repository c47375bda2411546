"""What Hugging Face's language models need, also under a wrapper: no cache, and shifted labels."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ipukeras.compiler_core import forwards_replaced


class Caches:
    """A recomputed block would add to a decoder's cache twice, and a step has no use for one.

    A wrapper need not pass `use_cache` on, so it is turned off in the configurations.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._are_read = False  # by the module itself, which then keeps them
        self.turned_off: list[Any] = []

    def _set(self, use_cache: bool) -> None:
        for config in self.turned_off:
            config.use_cache = use_cache

    def keep(self, are_read: bool) -> None:
        self._are_read = are_read
        self._set(are_read)

    @contextlib.contextmanager
    def off(self) -> Iterator[None]:
        outer = self.turned_off
        configs = (vars(layer).get("config") for layer in self._module.modules())
        found = [each for each in configs if getattr(each, "use_cache", None) is True]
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
        """Within `off`, for code that may generate text or save the configuration."""
        self._set(True)
        try:
            yield
        finally:
            self._set(self._are_read)


def field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


class Call(NamedTuple):
    forward: Callable[..., Any]
    arguments: inspect.BoundArguments
    logits: Any
    is_nested: bool  # in another model of Hugging Face's
    layer: nn.Module
    has_gradients: bool


def _is_pretrained(layer: nn.Module) -> bool:
    return hasattr(type(layer), "get_output_embeddings")


def as_published(module: nn.Module) -> Any:
    """The Transformers model that `module` is, bare or under PEFT, or else None."""
    if type(module).__module__.startswith("peft.") and hasattr(module, "get_base_model"):
        module = module.get_base_model()  # type: ignore[operator]
    is_theirs = type(module).__module__.startswith("transformers.")
    return module if is_theirs and _is_pretrained(module) else None


def pad_id(module: nn.Module) -> int:
    configs = (layer.config for layer in module.modules() if _is_pretrained(layer))
    return getattr(next(configs, None), "pad_token_id", None) or 0


def class_names(module: nn.Module) -> list[str]:
    """Those of its configuration, unless they are only placeholders."""
    names = getattr(getattr(as_published(module), "config", None), "id2label", None) or {}
    found = [str(names[number]) for number in sorted(names)]
    return [] if found[:1] == ["LABEL_0"] else found


def shortened(x: Any, length: int = 16) -> Any:
    """The first tokens of plain text, which tell as much of a model as all do."""
    if not (isinstance(x, dict) and "input_ids" in x):
        return x
    tables = {key for key, value in x.items() if isinstance(value, Tensor) and value.ndim > 1}
    if not tables <= {"input_ids", "attention_mask", "token_type_ids", "labels"}:
        return x
    return x | {key: x[key][:, :length] for key in tables}


def loaded_backbones(module: nn.Module) -> list[nn.Module]:
    """The trainable parts that are in eval mode because `from_pretrained` leaves them so."""
    return [
        layer
        for layer in module.modules()
        if not layer.training and _is_pretrained(layer) and getattr(layer, "name_or_path", None)
        if any(weight.requires_grad for weight in layer.parameters())
    ]


@contextlib.contextmanager
def recorded_calls(module: nn.Module) -> Iterator[list[Call]]:
    """Of `module` and Hugging Face's models in it. PEFT calls `forward`, which passes by hooks."""
    calls: list[Call] = []
    running: list[nn.Module] = []

    def record(layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_nested = any(map(_is_pretrained, running))
        running.append(layer)
        output = forward(*args, **kwargs)
        running.pop()
        arguments = inspect.signature(forward).bind(*args, **kwargs)
        calls.append(
            Call(
                forward,
                arguments,
                field(output, "logits"),
                is_nested,
                layer,
                torch.is_grad_enabled(),
            )
        )
        return output

    forwards = {
        layer: functools.wraps(layer.forward)(functools.partial(record, layer, layer.forward))
        for layer in module.modules()
        if _is_pretrained(layer) or (layer is module and _takes_labels(layer.forward))
    }
    with forwards_replaced(forwards):
        yield calls


def _takes_labels(forward: Callable[..., Any]) -> bool:
    return "labels" in inspect.signature(forward).parameters


def passes_a_cache(calls: list[Call]) -> bool:
    given = [
        (*call.arguments.args, *call.arguments.kwargs.values())
        for call in calls
        if not call.is_nested
    ]
    return any(hasattr(value, "get_seq_length") for values in given for value in values)


def next_token_classes(calls: list[Call]) -> int | None:
    """The size of the vocabulary, if the model scores each position against the next label.

    Names do not tell, so its own loss is asked: that of a decoder never reads the first label.
    """
    for forward, arguments, logits, *_ in reversed(calls):
        is_per_token = isinstance(logits, Tensor) and logits.ndim == 3 and min(logits.shape[1:]) > 1
        if not (is_per_token and _takes_labels(forward)):
            continue
        losses = []
        for first in (0, 1):
            labels = logits.new_zeros(logits.shape[:2], dtype=torch.int64)
            labels[:, 0] = first
            arguments.arguments["labels"] = labels
            losses.append(field(forward(*arguments.args, **arguments.kwargs), "loss"))
        if all(isinstance(loss, Tensor) for loss in losses):
            return logits.shape[2] if torch.equal(*losses) else None
    return None
