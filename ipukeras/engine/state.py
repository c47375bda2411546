"""All that a `Model` holds, and that its files store."""

import contextlib
from pathlib import Path
from typing import Any

from torch import nn

from ipukeras import integrations
from ipukeras.callbacks import History
from ipukeras.compiler_core import Opaque, mapped, quantised
from ipukeras.engine.fit_loop import FitLoop
from ipukeras.engine.frozen import Digests, FrozenWeights
from ipukeras.engine.parts import Parts
from ipukeras.engine.train_mode import TrainMode
from ipukeras.engine.training_setup import TrainingSetup
from ipukeras.owner import Owner


class ModelState(Opaque):
    def __init__(self, module: nn.Module, owner: Owner, processor: Any = None) -> None:
        self.module, self.owner, self.parts = module, owner, Parts(module, owner)
        self.processor = processor
        self.collators_processor: Any = None  # which a `fit`'s collator held
        quantised.settle(module)  # so that what the user's own passes do can be undone exactly
        self.modes = TrainMode(self.parts)
        self.setup: TrainingSetup | None = None  # once compiled
        self.for_prediction: TrainingSetup | None = None  # until then
        self.history: History | None = None
        self.application: dict[str, Any] | None = None  # how to rebuild a bundled model
        self.fit: FitLoop | None = None  # while one is in progress
        self.epochs_done = 0
        self.columns: dict[str, list[str]] = {}  # of the frames that it has been given
        self.score: dict[str, Any] | None = None  # that a checkpoint is being saved for
        self.finished_fits: list[Any] = []  # what `BackupAndRestore` keeps of them
        self.guards = contextlib.ExitStack()  # on the weights, after a fit was skipped
        self.checkpoints: dict[Path, Any] = {}  # that `ModelCheckpoint` has written of it
        self.calls = 0  # of the methods that read its weights
        self.fits = 0  # that have begun
        self._trained: set[str] = set()  # the weights that some `fit` could change

    def note_trained(self) -> None:
        weights = self.module.named_parameters(remove_duplicate=False)
        self._trained.update(name for name, weight in weights if weight.requires_grad)

    def adopt_processor(self, processor: Any) -> None:
        integrations.require_processor(processor)
        if processor is None and self.setup and self.setup.text_metrics:
            raise ValueError("The metrics of text need the processor. Compile without them first.")
        self.processor = processor
        for setup in filter(None, (self.setup, self.for_prediction)):
            setup.adopt_processor(processor)

    def note_collator(self, collate: Any) -> None:
        if (held := integrations.processor_in(collate)) is not None:
            self.collators_processor = held

    def frozen_weights(self) -> FrozenWeights:
        return FrozenWeights(self.parts, self._trained)

    def base(self) -> Digests:
        """The frozen weights that training has not changed."""
        return (self.fit.frozen if self.fit else self.frozen_weights()).unchanged()

    def compiled(self, action: str) -> TrainingSetup:
        if self.setup is None:
            raise RuntimeError(f"Call model.compile(optimizer, loss) before {action}.")
        return self.setup

    @property
    def generation(self) -> dict[str, Any]:
        """The options that `generate` adds to the module's own."""
        part, given = integrations.main_part(self.module), self.setup and self.setup.generation
        return integrations.generation_options(part, self.processor, given or {})

    @property
    def epoch(self) -> int:
        return self.fit.epoch if self.fit else self.epochs_done

    @property
    def is_on_disk(self) -> bool:
        """Whether what is read for this model should stay out of memory."""
        is_divided = self.setup is not None and self.setup.plan.is_divided
        weights = self.module.parameters()
        return is_divided or any(each.is_meta or mapped.is_mapped(each) for each in weights)

    def synchronise(self) -> None:
        """Call before reading the weights."""
        if self.setup is not None:
            self.setup.runner.synchronise()

    def refresh(self) -> None:
        """Call after changing them."""
        for setup in filter(None, (self.setup, self.for_prediction)):
            setup.runner.refresh()
