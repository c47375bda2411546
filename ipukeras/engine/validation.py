"""The data that `fit` validates on, and when."""

import contextlib
import dataclasses
import sys
from collections.abc import Container, Iterator
from typing import Any

from torch import nn

from ipukeras.compiler_core import require_count, rng
from ipukeras.data import Feed, Source
from ipukeras.data.sources import ArraySource, Collator, epoch_takers, wrapped_in
from ipukeras.engine.generation import Examination
from ipukeras.engine.training_setup import TrainingSetup


@dataclasses.dataclass
class Validation:
    sources: dict[str, Source]  # a single one has no name
    steps: int | None
    epochs: Container[int]  # counted from 1

    def __post_init__(self) -> None:
        self._streams = {name: Feed(source, self.steps) for name, source in self.sources.items()}
        self._unfinished: dict[str, Any] | None = None  # the state in which a round began

    def feed(self, name: str) -> Feed:
        """The same batches each time, unless the source cannot start again."""
        source = self.sources[name]
        return (
            Feed(source, self.steps, wraps=False) if source.is_repeatable else self._streams[name]
        )

    @contextlib.contextmanager
    def round(self, training: Feed) -> Iterator[None]:
        """Spans one validation. A resume repeats a broken one, so it must draw the same numbers."""
        rewinds = []
        if any(source.must_repeat for source in self.sources.values()):
            self._unfinished = self.state_dict()
            with rng.exclusive():
                rewinds = list(map(rng.bookmark, rng.rewindable()))
        try:
            yield
        except BaseException:
            for rewind in rewinds:
                with rng.exclusive():
                    rewind()
            raise
        self._unfinished = None
        # Each validation is pass 0, also for a data set whose training pass goes on after it.
        ours = {key for source in self.sources.values() for key in epoch_takers(source.told)}
        for key, taker in epoch_takers(training.source.told).items():
            if key in ours and training.limit:
                taker.set_epoch(training.pass_number)

    def state_dict(self) -> dict[str, Any]:
        return self._unfinished or {
            name: {
                "feed": None if source.is_repeatable else self._streams[name].state_dict(),
                "generators": [each.get_state() for each in source.generators()],
            }
            for name, source in self.sources.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in state.keys() & self.sources.keys():
            source, saved = self.sources[name], state[name]
            if saved["feed"] and not source.is_repeatable:
                self._streams[name].load_state_dict(saved["feed"])
            for generator, bits in zip(source.generators(), saved["generators"], strict=False):
                generator.set_state(bits)


def prefix(name: str) -> str:
    return f"val_{name}_" if name else "val_"


def validated_epochs(frequency: int | Container[int]) -> Container[int]:
    if isinstance(frequency, (list, tuple, set, range)):
        if 0 in frequency:
            raise ValueError(f"validation_freq={frequency!r} holds 0, but counts epochs from 1.")
        return frequency
    require_count("validation_freq", frequency)
    return range(frequency, sys.maxsize, frequency)  # type: ignore[arg-type]


def require_scorable(setup: TrainingSetup, source: Source) -> None:
    """What can be found now should not cost an epoch."""
    module, dataset = setup.module, getattr(source, "dataset", None)
    has_our_collator = isinstance(getattr(dataset, "collate", Collator()), Collator)
    is_listed = type([*wrapped_in(dataset)][-1]) is list and has_our_collator
    if setup.text_metrics and (is_listed or isinstance(source, ArraySource)):
        Examination(setup, lambda: None).add(next(source.batches(0)))
    if setup.owner.own("test_step"):
        return
    if type(module).forward is nn.Module.forward and "forward" not in vars(module):
        raise ValueError("The module has no forward to validate with. Override test_step.")
    if is_listed and setup.processor is not None:
        setup.evaluation.require_tokens(next(source.batches(0)).x)
    if isinstance(source, ArraySource):
        setup.evaluation.denominators(next(source.batches(0)))  # which needs the targets
