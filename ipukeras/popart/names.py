"""This module holds PopART's logger, and the prefixes that PopART reserves for its tensors."""

import logging
import re

from ipukeras.popart.dataflow import GRADIENT, STATE_PREFIXES
from ipukeras.popart.errors import did_you_mean, popart_exception

_LEVELS = {"TRACE": 5, "DEBUG": 10, "INFO": 20, "WARN": 30, "ERROR": 40, "CRITICAL": 50, "OFF": 60}
_SCALARS = (
    *("WeightDecayScaleFactor0", "ScaledLearningRate0", "ScaledWeightDecay1"),
    *("ScaledLearningRate1", "DampeningScaleFactor1", "ScaledMomentum1", "LearningRate"),
    *("WeightDecay", "LossScaling", "MaxWeightNorm", "AdamBeta1", "AdamBeta2", "AdamEps"),
)
_TENSORS = (GRADIENT, *STATE_PREFIXES, "Accl3___", "UpdatedVar___")
_OTHERS = {prefix.rstrip("_"): prefix for prefix in _TENSORS} | {"LossScaling": "lossScaling_"}


class Logger(logging.LoggerAdapter):
    def setLevel(self, level: int | str) -> None:
        if level not in _LEVELS:
            raise popart_exception(f"{level!r} is no log level. {did_you_mean(level, _LEVELS)}")
        self.logger.setLevel(_LEVELS[str(level)])


def getLogger(name: str = "all") -> Logger:
    return Logger(logging.getLogger("popart" if name == "all" else f"popart.{name}"))


def reserved_prefix(function: str) -> str | None:
    """Returns the prefix that a function such as `reservedGradientPrefix` gives, if it is one."""
    found = re.fullmatch(r"reserved(Default|Specific)?(\w+)Prefix", function)
    if not found:
        return None
    scope, name = found.groups()
    if not scope:
        return _OTHERS.get(name)
    return f"{name[0].lower()}{name[1:]}___{scope.lower()}___" if name in _SCALARS else None
