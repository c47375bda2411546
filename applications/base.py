"""Defines what every application shares: a stored configuration, and defaults for `compile`."""

import copy
from typing import Any, ClassVar, Self

from torch import nn
from torch.optim import Optimizer

from ipukeras import Model

_DEFAULT: Any = object()


class Application(Model):
    """This `Model` starts compiled, and `load_model` rebuilds it from `config` alone."""

    name: ClassVar[str]

    def __init__(self, module: nn.Module, config: dict[str, Any]) -> None:
        """`config` is plain data; it is saved with the model and handed to `from_config`."""
        super().__init__(module)
        self.config = config
        self._state.application = {"name": self.name, "config": config}
        self.compile()

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Builds an untrained model of the stored shape, without the hub or the original files."""
        model = cls.__new__(cls)
        Application.__init__(model, cls._build_module(config), copy.deepcopy(config))
        return model

    @staticmethod
    def _build_module(config: dict[str, Any]) -> nn.Module:
        raise NotImplementedError

    def compile_defaults(self) -> dict[str, Any]:
        """Returns the arguments of `compile` that apply wherever the caller gives none."""
        raise NotImplementedError

    def compile(
        self,
        optimizer: Any = _DEFAULT,
        loss: Any = _DEFAULT,
        metrics: Any = _DEFAULT,
        **options: Any,
    ) -> None:
        """Calls `Model.compile`, with this application's defaults for the arguments left out."""
        defaults = self.compile_defaults()
        if optimizer is not _DEFAULT and not isinstance(optimizer, str):
            # The caller's own optimizer brings its own rate.
            defaults.pop("learning_rate", None)
        made = defaults.get("optimizer")
        is_regrouped = "weight_decay" in options or isinstance(options.get("learning_rate"), dict)
        if isinstance(made, Optimizer) and is_regrouped:  # it is ours, so its groups may change
            defaults["optimizer"] = lambda parameters: made
        named = {"optimizer": optimizer, "loss": loss, "metrics": metrics}
        given = {key: value for key, value in named.items() if value is not _DEFAULT}
        super().compile(**(defaults | given | options))
