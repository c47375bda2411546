"""Holds `Model.generate`, and the scoring of generated text in `evaluate` and validation."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ipukeras import integrations
from ipukeras.callbacks.protocols import Logs
from ipukeras.compiler_core import (
    NO_CONTEXT,
    keeping_memory,
    on_device,
    precision,
    quick_pass,
    require_count,
    rng,
    trees,
)
from ipukeras.data import Batch
from ipukeras.data.adapters import DEFAULT_BATCH_SIZE
from ipukeras.engine import training_data
from ipukeras.engine.training_setup import TrainingSetup
from ipukeras.inspection.trial import FunctionPass
from ipukeras.integrations import Prompt
from ipukeras.text import prompts, reading
from ipukeras.text.answers import Answer, Answers

_ROWS_SORTED = 1024  # at once, so that a long stream of sound is not held whole
_SAMPLING = 103  # keeps its random numbers apart from the seed's others


def _generator(setup: TrainingSetup, options: Mapping[str, Any]) -> integrations.Generator:
    part = integrations.main_part(setup.module)
    options = integrations.generation_options(part, setup.processor, options)
    return integrations.Generator(setup.module, part, setup.processor, options)


def _generated(
    setup: TrainingSetup,
    generator: integrations.Generator,
    asked: Sequence[Prompt],
    size: int,
    between_batches: Callable[[], None] = lambda: None,
) -> list[list[int]]:
    """Runs in this process, at the model's precision. The module must be in eval mode."""
    runner = setup.runner
    plan, dtype = dataclasses.replace(setup.plan, recompute=None), training_data.input_type(setup)
    found: dict[int, Any] = {}

    def answer(rows: list[int]) -> list[Any]:
        batch = on_device(generator.stacked([asked[row] for row in rows]), plan.device)
        batch = trees.map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, batch)
        call = FunctionPass(setup.prediction, lambda _: generator(batch))
        quick_pass(call, plan, runner.kernels)
        return call.returned

    runner.synchronise()
    runner.give_back_threads()
    with (
        setup.modes.caches.on(),
        keeping_memory(setup.is_limited),
        NO_CONTEXT if setup.is_limited else precision.widened_ahead(setup.module, plan),
    ):
        for rows in generator.batches(asked, min(size, plan.micro_batch_size or size)):
            between_batches()
            found.update(zip(rows, answer(rows), strict=True))
    return [found[row] for row in range(len(asked))]


def generate(
    setup: TrainingSetup, x: Any, batch_size: int | None, options: Mapping[str, Any]
) -> list[Any]:
    part = integrations.main_part(setup.module)
    integrations.require_generation(setup.module, part, options)
    size = DEFAULT_BATCH_SIZE if batch_size is None else batch_size
    require_count("batch_size", size)
    generator = _generator(setup, integrations.overridden(setup.generation, options))
    encoder, inputs = training_data.make_encoder(setup), enumerate(prompts.inputs_in(x))
    found: list[Any] = []
    cut = 0
    while some := list(itertools.islice(inputs, max(_ROWS_SORTED, size))):
        asked = []
        for number, row in some:
            with reading.naming_row(number, row):
                prompt, is_cut = prompts.prompt_of(row, encoder, part)
            asked.append(prompt)
            cut += is_cut
        with setup.modes.evaluating():
            answers = _generated(setup, generator, asked, size)
        found += answers if encoder is None else map(generator.text, answers)
    if encoder is not None:
        reading.report_cuts(cut, len(found), encoder)
    return found


class Examination:
    """Asks the module each row's question, and scores its answers against the rows' own."""

    def __init__(self, setup: TrainingSetup, between_batches: Callable[[], None]) -> None:
        self._setup, self._between_batches = setup, between_batches
        encoder = training_data.make_encoder(setup)
        assert encoder is not None
        self._encoder = encoder
        self._part, self._size = integrations.main_part(setup.module), 1
        self._generator = _generator(setup, setup.generation)
        self._reader = Answers(encoder, self._generator)
        self._waiting: list[tuple[Prompt, Answer]] = []
        self._texts: list[str] = []
        self._answers: list[str] = []

    def add(self, batch: Batch) -> Batch:
        """Notes its questions, and returns the batch as the module takes it."""
        if len(self._waiting) >= _ROWS_SORTED:
            self._ask()
        self._waiting += prompts.questions_in(batch, self._encoder, self._part)
        self._size = max(self._size, batch.rows)
        if not isinstance(batch.x, dict):
            return batch
        return batch._replace(x={k: v for k, v in batch.x.items() if k != reading.ORIGIN})

    def _ask(self) -> None:
        """Sampling has a seed of its own, so a score repeats and training is not disturbed."""
        setup, waiting, self._waiting = self._setup, self._waiting, []
        asked = [prompt for prompt, _ in waiting]
        with rng.seeded(rng.mix(setup.seed, _SAMPLING, len(self._texts)), setup.plan.device):
            found = _generated(setup, self._generator, asked, self._size, self._between_batches)
        for ids, (_, answer) in zip(found, waiting, strict=True):
            self._answers.append(right := self._reader.right(answer))
            self._texts.append(self._reader.given(ids, right))

    def scores(self) -> Logs:
        self._ask()
        pair = self._texts, self._answers
        return {name: each.function(*pair) for name, each in self._setup.text_metrics.items()}
