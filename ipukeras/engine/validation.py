"""The data that `fit` validates on, and when."""

import dataclasses
from collections.abc import Container

from torch import nn

from ipukeras.compiler_core import require_count
from ipukeras.data import Feed, Source
from ipukeras.data.sources import ArraySource
from ipukeras.engine.training_setup import TrainingSetup


@dataclasses.dataclass
class Validation:
    sources: dict[str, Source]  # a single one has no name
    steps: int | None
    epochs: Container[int]  # counted from 1

    def __post_init__(self) -> None:
        self._streams = {name: Feed(source, self.steps) for name, source in self.sources.items()}

    def feed(self, name: str) -> Feed:
        """The same batches each time, unless the source cannot start again."""
        source = self.sources[name]
        return (
            Feed(source, self.steps, wraps=False) if source.is_repeatable else self._streams[name]
        )


def prefix(name: str) -> str:
    return f"val_{name}_" if name else "val_"


def validated_epochs(frequency: int | Container[int], epochs: int) -> Container[int]:
    if isinstance(frequency, (list, tuple, set, range)):
        if 0 in frequency:
            raise ValueError(f"validation_freq={frequency!r} holds 0, but counts epochs from 1.")
        return frequency
    require_count("validation_freq", frequency)
    return range(frequency, epochs + 1, frequency)  # type: ignore[arg-type]


def require_scorable(setup: TrainingSetup, source: Source) -> None:
    """What can be found now should not cost an epoch."""
    module = setup.module
    if setup.owner.own("test_step"):
        return
    if type(module).forward is nn.Module.forward and "forward" not in vars(module):
        raise ValueError("The module has no forward to validate with. Override test_step.")
    if isinstance(source, ArraySource):
        setup.evaluation.denominators(next(source.batches(0)))  # which needs the targets
