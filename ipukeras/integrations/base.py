"""What ipukeras asks about a module, with the answers for one that is plain PyTorch."""

import copy
import math
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ipukeras.compiler_core import Plan


def is_instance(value: Any, module: str, *kinds: str) -> bool:
    """Does what `isinstance` does, with no import: whoever made such a value has imported it."""
    library = sys.modules.get(module)
    return library is not None and isinstance(value, tuple(getattr(library, k) for k in kinds))


def shell_of(layer: nn.Module, memo: dict[int, Any] | None = None) -> Any:
    """Copies the layers and their configurations, but no tensor. No constructor is run."""
    shell, memo = object.__new__(type(layer)), {} if memo is None else memo
    for name, value in vars(layer).items():
        if name in ("config", "generation_config"):
            value = copy.deepcopy(value, memo)
        vars(shell)[name] = copy.copy(value) if isinstance(value, dict | list | set) else value
    shell._modules = {
        name: None if child is None else shell_of(child, memo)
        for name, child in layer._modules.items()
    }
    return shell


class Adapter:
    """Speaks for one module. Each library has a subclass, which overrides what differs."""

    is_pretrained = False  # a model with a configuration, which may be a part of another
    has_stock_forward = False  # the library's own, which ignores text and bears absent labels
    has_binary_labels = False  # its own loss reads each output as a yes or a no
    was_loaded = False  # the library made it from files, and so left it in eval mode
    draws_from_torch = True  # its dropout uses torch's generators
    wrapped: nn.Module | None = None  # the model inside, if this is only a wrapper round one
    caller: Callable[[Any, Any], Any] | None = None  # of (module, x), in place of the usual call
    extra_term: str | None = None  # the name of a loss term that the library adds
    cache_switch: Any = None  # the object whose `use_cache` now makes a pass fill a cache
    pad_id = 0
    has_classes_last = False  # in logits with a position for each token
    added_positions = 0  # that its logits have before those of the tokens

    def __init__(self, module: Any) -> None:
        self.module = module

    @staticmethod
    def claims(module: nn.Module) -> bool:
        """Returns whether `module` is of this adapter's library."""
        return True

    @property
    def has_vocabulary_head(self) -> bool:
        """Whether it is a language model, whose own loss is a mean over the tokens' labels."""
        return False

    @property
    def may_shift_labels(self) -> bool:
        """Whether its own loss might score each position against the next label."""
        return False

    @property
    def generates(self) -> bool:
        return False

    @property
    def is_encoder_decoder(self) -> bool:
        return False

    @property
    def most_tokens(self) -> float:
        """The positions that it has for a row of input."""
        return math.inf

    @property
    def most_labels(self) -> float:
        """Those of its decoder."""
        return self.most_tokens

    @property
    def last_position(self) -> float:
        """The tokens beyond which it cannot run at all."""
        return self.most_tokens

    @property
    def is_multilingual(self) -> bool:
        """Whether its labels begin with their language, as Whisper's do."""
        return False

    @property
    def decoder_start_id(self) -> int | None:
        return None

    def extra_loss(self, zero: Tensor) -> Tensor:
        """Returns the value of `extra_term` for the newest pass."""
        return zero

    def require_trainable(self, plan: Plan) -> None:
        """Raises if the library cannot follow `plan`."""

    def after_update(self) -> Callable[[], None] | None:
        """Returns what the library does after each update, if anything."""
        return None

    @property
    def class_names(self) -> list[str]:
        return []

    @staticmethod
    def is_cache(value: Any) -> bool:
        return False

    @staticmethod
    def shortened(keywords: dict[str, Any]) -> dict[str, Any]:
        """Returns a call's arguments with fewer tokens, where that is known to work."""
        return keywords

    def for_export(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any] | None:
        """Returns the arguments that an exported file should take, if the example's will not do."""
        return None

    def has_base_in(self, folder: Path) -> bool:
        """Returns whether what its `save_pretrained` writes needs the model in `folder`."""
        return False

    def description(self) -> dict[str, Any]:
        """Returns the entries of an archive from which the library can make the module again."""
        return {}

    def converted(self, stored: Mapping[str, Any]) -> Mapping[str, Any]:
        """Turns weights from the layout of the library's files into that of the module."""
        return stored
