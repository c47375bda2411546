"""One optimizer, with its learning rate, its runner and its choices of plan."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from ipukeras import integrations, optimizers
from ipukeras.compiler_core import DynamicLossScale, Plan, make_runner, replanned, say
from ipukeras.data import Batch
from ipukeras.engine.learning_rate import LearningRate
from ipukeras.planner.planner import Planner
from ipukeras.scoring.objectives import Scoring
from ipukeras.splitting.splitter import Splitter


def _schedule(rate: LearningRate, constrain: Any) -> Callable[[int], None] | None:
    """Returns what follows each update, or None if nothing does."""
    if constrain is None:
        return rate.advance if rate.function or rate.scheduler else None

    def constrain_and_advance(updates: int) -> None:
        constrain()
        rate.advance(updates)

    return constrain_and_advance


class Trainer:
    """With a dict of optimizers as its own, it makes no updates: it only evaluates and predicts."""

    def __init__(self, objective: Scoring, rate: LearningRate, plan: Plan, limit: Any) -> None:
        self.rate, self.optimizer = rate, rate.optimizer
        single = None if isinstance(rate.optimizer, optimizers.Optimizers) else rate.optimizer
        self.runner = make_runner(objective, single, plan)
        self.planner = Planner(objective, self.optimizer, self.runner.kernels, plan, limit)
        self.progress = self.runner.progress
        constrain = integrations.adapter_for(objective.module).after_update()
        self.progress.schedule, self.constrains = _schedule(rate, constrain), constrain is not None
        self.newest: tuple[Scoring, Batch] | None = None  # of the newest update
        self.has_read_marks = False
        self.takes_single_rows: set[Any] = set()  # the cases in which a trial has shown that
        self._splitters: dict[str, Splitter] = {}
        self._unclaimed: dict[str, Any] = {}  # a backup's state of splitters not yet made

    def splitter(self, objective: Scoring) -> Splitter:
        name = objective.name or ("training" if objective.trains else "evaluation")
        if name not in self._splitters:
            self._splitters[name] = Splitter(objective)
            if name in self._unclaimed:
                self._splitters[name].load_state_dict(self._unclaimed.pop(name))
        return self._splitters[name]

    def recheck_loss_reductions(self) -> None:
        """Measures again, at the next batch, how each of the user's losses adds up."""
        for splitter in self._splitters.values():
            splitter.is_due = True

    @property
    def has_settled_plan(self) -> bool:
        """Whether the planner has no choice to make, whatever the batch."""
        return self.planner.limit is None and self.runner.plan is self.planner.requested

    def replan(self, batch: Batch, objective: Scoring) -> None:
        """Lets the planner make its choices for this batch, which may replace the runner."""
        self.planner.objective = objective
        self.runner = replanned(self.runner, self.planner.plan_for(batch))
        self.runner.refresh()
        size, replicas = self.runner.plan.micro_batch_size, self.runner.plan.replicas
        if size and not self.progress.batches_trained and batch.rows <= size * (replicas - 1):
            say(
                f"micro_batch_size={size} leaves some of the {replicas} replicas idle in a "
                f"batch of {batch.rows} rows; lower it, or raise batch_size"
            )

    def scale_logs(self) -> dict[str, Any]:
        scale = self.runner.scale
        if isinstance(scale, DynamicLossScale):
            return {"loss_scale": scale.value, "skipped_updates": scale.skipped}
        return {} if scale.value == 1 else {"loss_scale": scale.value}

    def state_dict(self) -> dict[str, Any]:
        """Returns the state besides the module's and the optimizer's, as plain data."""
        splitters = {name: each.state_dict() for name, each in self._splitters.items()}
        return {
            "seed": self.runner.plan.seed or 0,
            "avoids_single_rows": self.planner.requested.avoids_single_rows,
            "updates": self.progress.updates,
            "learning_rate": self.rate.state_dict(),
            "planner": self.planner.state_dict(),
            "runner": self.runner.state_dict(),
            "splitters": self._unclaimed | splitters,
        }

    def load_state_dict(self, state: Mapping[str, Any], exact: bool) -> None:
        """Without `exact`, tiers and kernels are chosen afresh."""
        self.progress.updates = state["updates"]
        chosen = {"seed": state["seed"]}
        chosen |= {"avoids_single_rows": True} if state["avoids_single_rows"] else {}
        self.planner.requested = dataclasses.replace(self.planner.requested, **chosen)
        self.runner.plan = dataclasses.replace(self.runner.plan, **chosen)
        self.rate.load_state_dict(state["learning_rate"])
        if exact:
            self.planner.load_state_dict(state["planner"])
            self._unclaimed = dict(state["splitters"])
            for name in self._splitters.keys() & self._unclaimed.keys():
                self._splitters[name].load_state_dict(self._unclaimed.pop(name))
        self.runner.load_state_dict(state["runner"], exact)
