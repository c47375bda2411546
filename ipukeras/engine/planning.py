"""`Model.plan`."""

import copy
from typing import Any

from ipukeras import data, diagnosis
from ipukeras.compiler_core import why_eager
from ipukeras.data import Batch, Feed
from ipukeras.engine import preparation, training_data
from ipukeras.engine.training_setup import TrainingSetup
from ipukeras.planner.report import PlanReport, report_on


def plan(setup: TrainingSetup, given: Batch, batch_size: int | None, collate_fn: Any) -> PlanReport:
    """Reports what `fit` would do with the first batch of `given`."""
    if setup.owner.own("train_step"):
        raise ValueError(
            "plan cannot look into a train_step of your own without running it. memory_limit "
            "still applies to each call of minimize."
        )
    columns = copy.deepcopy(setup.columns)  # since only training may decide the classes' order
    rows, normaliser = training_data.training_rows(setup, given, None, collate_fn, 0, columns)
    feed = Feed(data.adapt(rows, normaliser, batch_size, seed=setup.seed), None)
    try:
        batch = feed.peek(0)
    finally:
        feed.close()
    assert batch is not None
    planner, objective = setup.main.planner, setup.training
    with setup.modes.training():
        try:
            preparation.inspect(setup, setup.runner, objective, batch, is_run=False)
            preparation.read_marks(setup, setup.main, objective, batch)
            estimator = planner.estimator(planner.current(), batch)
            decision = planner.decide(estimator)
            footprint = estimator.footprint(decision.plan)
        except Exception as error:
            diagnosis.explain(error, setup.module, "plan", batch)
        part = decision.plan.split(batch)[0]
        reason = why_eager(objective, decision.plan, setup.runner.kernels, part)
    return report_on(estimator, footprint, planner.limit, decision.reasons, reason, objective.facts)
