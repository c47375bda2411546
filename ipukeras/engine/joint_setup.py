"""What `compile` settles for a dict of optimizers."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ipukeras import optimizers
from ipukeras.compiler_core import rng
from ipukeras.data.batches import Columns
from ipukeras.engine.learning_rate import LearningRates
from ipukeras.engine.owner import Owner
from ipukeras.engine.train_mode import TrainMode
from ipukeras.engine.training_setup import TrainingSetup


class JointSetup(TrainingSetup):
    """Each optimizer has a setup of its own, with its runner, loss scale and count of updates.

    This one's runner only evaluates and predicts.
    """

    rate: LearningRates

    def __init__(
        self, modes: TrainMode, arguments: Mapping[str, Any], columns: Columns, owner: Owner
    ) -> None:
        if not owner.own("train_step"):
            raise ValueError(
                "optimizer is a dict, but the built-in step has one loss for one optimizer. "
                "Override train_step, or give one optimizer with several groups of parameters."
            )
        super().__init__(modes, arguments, columns, owner)
        self.arguments["learning_rate"] = self.rate.given
        self._members = {}
        for number, (name, rate) in enumerate(self.rate.each.items()):
            own = {**arguments, "seed": rng.mix(self.seed, number)}
            self._members[name] = TrainingSetup(modes, own, columns, owner, rate=rate)
            self._members[name].all_optimizers = self.optimizer

    def _make_rate(self) -> LearningRates:
        given = self.arguments["optimizer"]
        several = optimizers.build_several(given, self.module, self._parameters())
        for name, optimizer in several.items():
            self._decayed(optimizer, given[name])
        by_name = [name for name, each in given.items() if isinstance(each, str)]
        return LearningRates(several, self.arguments["learning_rate"], by_name)

    @property
    def members(self) -> dict[str, TrainingSetup]:
        return self._members

    def count_own_step(self) -> None:
        super().count_own_step()
        self.progress.updates += 1
        # `memory_limit` has chosen micro-batches for training, which evaluation should keep to.
        sizes = [each.plan.micro_batch_size for each in self._members.values()]
        if (size := min(filter(None, sizes), default=None)) != self.plan.micro_batch_size:
            self.runner.plan = dataclasses.replace(self.plan, micro_batch_size=size)

    def scale_logs(self) -> dict[str, Any]:
        each = {name: member.scale_logs() for name, member in self._members.items()}
        logs = {f"{n}_loss_scale": found["loss_scale"] for n, found in each.items() if found}
        skips = [found["skipped_updates"] for found in each.values() if "skipped_updates" in found]
        return logs | ({"skipped_updates": sum(skips)} if skips else {})

    def state_dict(self) -> dict[str, Any]:
        members = {name: member.state_dict() for name, member in self._members.items()}
        return {**super().state_dict(), "members": members}

    def load_state_dict(self, state: Mapping[str, Any], exact: bool = True) -> None:
        super().load_state_dict(state, exact)
        for name, member in self._members.items():
            member.load_state_dict(state["members"][name], exact)
