"""Turns the data that a method of `Model` is given into sources, as its setup reads them."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ipukeras import data, integrations
from ipukeras.compiler_core import Plan, quantised, require_count, warn
from ipukeras.data import Batch, Feed, Normaliser, adapters
from ipukeras.data.batches import Columns
from ipukeras.data.categories import Categories
from ipukeras.data.distributed_samplers import for_all_ranks, on_each_rank
from ipukeras.data.shares import shared_dataset
from ipukeras.data.sources import common_length
from ipukeras.data.tokens import Padding
from ipukeras.engine.devices import float_type
from ipukeras.engine.single_rows import LastRow
from ipukeras.engine.survey import Survey
from ipukeras.engine.training_setup import TrainingSetup
from ipukeras.inspection import language_models
from ipukeras.text.encoder import Encoder, Reader
from ipukeras.text.reading import TextNormaliser, held_out_text, stored_text


def input_type(setup: TrainingSetup) -> torch.dtype:
    module = setup.module
    if setup.plan.precision is None:  # there is no autocast, so a 16-bit module needs its own type
        types = {each.dtype for each in module.parameters() if quantised.holds_floats(each)}
        return types.pop() if len(types) == 1 else float_type(module)
    return float_type(module)


def make_encoder(setup: TrainingSetup) -> Encoder | None:
    """Returns what tokenises the module's rows, if it has a processor."""
    if setup.processor is None:
        return None
    module, has_own_step = setup.module, bool(setup.owner.overridden)
    inner, part = integrations.inner_adapter(module), integrations.main_part(module)
    is_named = setup.training.heads[0].loss.is_builtin and not has_own_step
    reader = Reader(
        generates=part.generates if inner.is_pretrained else None,
        is_encoder_decoder=part.generates and part.is_encoder_decoder,
        fills_masks=inner.has_vocabulary_head and not (inner.generates or has_own_step),
        learns_bare_text=part.generates or not part.is_pretrained,
        needs_shifted_labels=is_named and not language_models.may_shift_labels(module),
        most_tokens=part.most_tokens - integrations.adapter_for(module).added_positions,
        most_labels=part.most_labels,
        start_id=part.decoder_start_id,
        is_multilingual=part.is_multilingual,
        columns=None if has_own_step else set(inspect.signature(inner.module.forward).parameters),
    )
    return Encoder(setup.processor, reader)


def make_normaliser(
    setup: TrainingSetup,
    class_weight: Mapping[int, float] | None = None,
    columns: Columns | None = None,
) -> Normaliser:
    """`columns` takes the place of the model's own record of its columns and classes."""
    module, head = setup.module, setup.training.heads[0]
    columns = setup.columns if columns is None else columns
    adapter, part = integrations.inner_adapter(module), integrations.main_part(module)
    takes_text = head.loss.takes_classes or (head.loss.is_builtin and head.loss.takes_logits)
    categories = Categories(columns, takes_text, adapter.class_names)
    takes_mask = adapter.has_stock_forward or (
        adapter.is_pretrained
        and "attention_mask" in inspect.signature(adapter.module.forward).parameters
    )
    encoder, pad_id = make_encoder(setup), part.pad_id
    if encoder is not None and not part.is_pretrained:
        pad_id = encoder.tokenizer.pad_token_id or 0
    reading = setup.class_axis, columns, categories, Padding(pad_id, takes_mask)
    arguments = input_type(setup), head.key is not None, class_weight, *reading
    return Normaliser(*arguments) if encoder is None else TextNormaliser(encoder, *arguments)


def for_inference(setup: TrainingSetup, scores: bool) -> Normaliser:
    """Returns the normaliser of `evaluate` if it `scores`, and else that of `predict`."""
    normaliser = make_normaliser(setup)
    if isinstance(normaliser, TextNormaliser):
        normaliser.needs_labels = scores
        normaliser.keeps_origins = scores and bool(setup.text_metrics)
    return normaliser


def prepared(given: Batch, normaliser: Normaliser, collate_fn: Any, num_workers: int) -> Batch:
    read = normaliser.prepared if isinstance(normaliser, TextNormaliser) else data.prepared
    return read(given, collate_fn, num_workers)


def training_rows(
    setup: TrainingSetup,
    given: Batch,
    class_weight: Mapping[int, float] | None = None,
    collate_fn: Any = None,
    num_workers: int = 0,
    columns: Columns | None = None,
) -> tuple[Batch, Normaliser]:
    """Begins `fit` and `plan` alike: with new layers, and the classes' names."""
    normaliser = _training_normaliser(setup, given, class_weight, columns)
    return prepared(given, normaliser, collate_fn, num_workers), normaliser


def _training_normaliser(setup: TrainingSetup, given: Batch, *arguments: Any) -> Normaliser:
    setup.adopt_new_layers()
    normaliser = make_normaliser(setup, *arguments)
    normaliser.learn_classes(given)
    return normaliser


def _kept_normaliser(setup: TrainingSetup, survey: Survey) -> Normaliser:
    if survey.normaliser is None or survey.is_pretrained:
        survey.normaliser = make_normaliser(setup)
    survey.normaliser.start_afresh()
    return survey.normaliser


def _as_batch(given: Batch, normaliser: Normaliser) -> Batch:
    x, y, weight = given
    are_tensors = type(x) is Tensor and (y is None or type(y) is Tensor) and weight is None
    if isinstance(normaliser, TextNormaliser) and stored_text(given):
        batch = normaliser(given)
        normaliser.end_reading()
        return batch
    if not are_tensors or (y is not None and x.shape[:1] != y.shape[:1]):
        common_length(normaliser.arrange(given))
    return normaliser(given)


def one_batch(setup: TrainingSetup, survey: Survey, given: Batch, scores: bool) -> Batch:
    is_plain = setup.processor is None
    return _as_batch(
        given, _kept_normaliser(setup, survey) if is_plain else for_inference(setup, scores)
    )


def one_training_batch(
    setup: TrainingSetup, survey: Survey, given: Batch, class_weight: Mapping[int, float] | None
) -> Batch:
    """Does for `train_on_batch` what `training_rows` does, and converts the batch."""
    if class_weight is not None or not survey.has_adopted_layers:
        normaliser = _training_normaliser(setup, given, class_weight)
        survey.has_adopted_layers = True
    else:
        normaliser = _kept_normaliser(setup, survey)
        normaliser.learn_classes(given)
    return _as_batch(given, normaliser)


def held_out_sets(
    setup: TrainingSetup, given: Any, x: Any, split: float, *reading: Any
) -> dict[str, tuple[Batch, Normaliser]]:
    """Returns the sets in `validation_data` by name. `reading` are `collate_fn` and the workers."""
    if split:
        warn("validation_split is not used, since validation_data is given.")
    found, find = {}, adapters.held_out_sets if setup.processor is None else held_out_text
    for name, batch in find(given, x).items():
        normaliser = for_inference(setup, scores=True)
        rows = prepared(batch, normaliser, *adapters.like_training(batch, *reading))
        found[name] = rows, normaliser
    return found


def inference_feed(
    setup: TrainingSetup,
    given: Batch,
    reading: tuple[Any, int],
    batch_size: int | None,
    steps: int | None,
    scores: bool,
) -> Feed:
    """Returns the batches of `evaluate` if it `scores`, and else those of `predict`."""
    if steps is not None:
        require_count("steps", steps)
    normaliser = for_inference(setup, scores)
    rows = prepared(given, normaliser, *reading)
    source = data.adapt(
        rows, normaliser, batch_size, steps, seed=setup.seed, keeps_order=not scores
    )
    return Feed(for_ranks(setup, source), steps, wraps=False)


def for_ranks(setup: TrainingSetup, source: data.Source, trains: bool = False) -> data.Source:
    """Lets each rank read its own rows, where the step does not need them all in this process."""
    runner, given = setup.runner, setup.arguments
    has_custom_step = any(name.endswith("_step") for name in setup.owner.overridden)
    scoring = setup.training if trains else setup.evaluation
    source.trial = LastRow(setup, setup.prediction if has_custom_step else scoring)
    if runner.is_launched:
        needs_whole = setup.owner.own("train_step") or given["memory_limit"] is not None
        reads_own = trains and not needs_whole
        source = on_each_rank(source, setup.plan) if reads_own else for_all_ranks(source)
    needs_all = has_custom_step or (setup.text_metrics and not trains)
    if needs_all or not (runner.is_mesh and setup.plan.replicas > 1):
        return source
    # The planner's later choices must not move rows between shares, or a resume would differ.
    plan = Plan(micro_batch_size=given["micro_batch_size"], replicas=setup.plan.replicas)
    return shared_dataset(source, plan, runner.is_launched)
