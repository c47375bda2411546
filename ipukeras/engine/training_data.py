"""Turns the data that a method of `Model` is given into sources, as its setup reads them."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ipukeras import data, integrations
from ipukeras.compiler_core import Plan, quantised, warn
from ipukeras.data import Batch, Normaliser, adapters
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


def make_normaliser(
    setup: TrainingSetup,
    class_weight: Mapping[int, float] | None = None,
    columns: Columns | None = None,
) -> Normaliser:
    """`columns` takes the place of the model's own record of its columns and classes."""
    module, head = setup.module, setup.training.heads[0]
    columns, dtype = setup.columns if columns is None else columns, float_type(module)
    if setup.plan.precision is None:  # there is no autocast, so a 16-bit module needs its own type
        types = {each.dtype for each in module.parameters() if quantised.holds_floats(each)}
        dtype = types.pop() if len(types) == 1 else dtype
    adapter = integrations.inner_adapter(module)
    takes_text = head.loss.takes_classes or (head.loss.is_builtin and head.loss.takes_logits)
    categories = Categories(columns, takes_text, adapter.class_names)
    takes_mask = adapter.has_stock_forward or (
        adapter.is_pretrained
        and "attention_mask" in inspect.signature(adapter.module.forward).parameters
    )
    first_part = next(iter(integrations.pretrained_parts(module).values()), adapter)
    reading = setup.class_axis, columns, categories, Padding(first_part.pad_id, takes_mask)
    return Normaliser(dtype, head.key is not None, class_weight, *reading)


def training_rows(
    setup: TrainingSetup,
    given: Batch,
    class_weight: Mapping[int, float] | None = None,
    collate_fn: Any = None,
    num_workers: int = 0,
    columns: Columns | None = None,
) -> tuple[Batch, Normaliser]:
    """Begins `fit` and `plan` alike: with new layers, and the classes' names."""
    setup.adopt_new_layers()
    normaliser = make_normaliser(setup, class_weight, columns)
    normaliser.categories.learn_classes(given.x, given.y)
    return data.prepared(given, collate_fn, num_workers), normaliser


def _kept_normaliser(setup: TrainingSetup, survey: Survey) -> Normaliser:
    if survey.normaliser is None or survey.is_pretrained:
        survey.normaliser = make_normaliser(setup)
    survey.normaliser.start_afresh()
    return survey.normaliser


def _as_batch(given: Batch, normaliser: Normaliser) -> Batch:
    x, y, weight = given
    are_tensors = type(x) is Tensor and (y is None or type(y) is Tensor) and weight is None
    if not are_tensors or (y is not None and x.shape[:1] != y.shape[:1]):
        common_length(normaliser.arrange(given))
    return normaliser(given)


def one_batch(setup: TrainingSetup, survey: Survey, given: Batch) -> Batch:
    return _as_batch(given, _kept_normaliser(setup, survey))


def one_training_batch(
    setup: TrainingSetup, survey: Survey, given: Batch, class_weight: Mapping[int, float] | None
) -> Batch:
    """Does for `train_on_batch` what `training_rows` does, and converts the batch."""
    if class_weight is not None or not survey.has_adopted_layers:
        given, normaliser = training_rows(setup, given, class_weight)
        survey.has_adopted_layers = True
    else:
        normaliser = _kept_normaliser(setup, survey)
        normaliser.categories.learn_classes(given.x, given.y)
    return _as_batch(given, normaliser)


def held_out_sets(given: Any, x: Any, split: float, *reading: Any) -> dict[str, Batch]:
    """Returns the sets in `validation_data` by name. `reading` are `collate_fn` and the workers."""
    if split:
        warn("validation_split is not used, since validation_data is given.")
    sets = adapters.named_sets(given, x).items()
    return {n: adapters.like_training(adapters.as_validation_batch(s), *reading) for n, s in sets}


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
    if has_custom_step or not (runner.is_mesh and setup.plan.replicas > 1):
        return source
    # The planner's later choices must not move rows between shares, or a resume would differ.
    plan = Plan(micro_batch_size=given["micro_batch_size"], replicas=setup.plan.replicas)
    return shared_dataset(source, plan, runner.is_launched)
