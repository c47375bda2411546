"""Says which rank does what, and which names can begin a stage."""

import glob
from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from ipukeras.compiler_core.introspection import submodules
from ipukeras.compiler_core.plan import Plan
from ipukeras.compiler_core.utils.errors import suggestion


class Mesh(NamedTuple):
    """Arranges the ranks as replicas x stages. A replica's stages have neighbouring ranks."""

    replicas: int
    stages: int

    @property
    def size(self) -> int:
        return self.replicas * self.stages

    def rank(self, replica: int, stage: int) -> int:
        return replica * self.stages + stage

    def place(self, rank: int) -> tuple[int, int]:
        """Returns the replica and the stage."""
        return divmod(rank, self.stages)

    def describe(self, rank: int) -> str:
        replica, stage = self.place(rank)
        places = (("replica", replica, self.replicas), ("stage", stage, self.stages))
        return ", ".join(f"{name} {at + 1} of {count}" for name, at, count in places if count > 1)

    def micro_batches_of(self, replica: int, count: int) -> range:
        """Returns an unbroken run of them, which lets batch-norm statistics be joined."""
        each, extra = divmod(count, self.replicas)
        start = replica * each + min(replica, extra)
        return range(start, start + each + (replica < extra))


def check_stage_names(module: nn.Module, names: Sequence[str]) -> None:
    known = dict(module.named_modules(remove_duplicate=False))
    del known[""]
    for number, name in enumerate(names):
        if name not in known:
            raise ValueError(f"pipeline: the module has no {name!r}. {suggestion(name, known)}")
        if any(known[name] is known[earlier] for earlier in names[:number]):
            raise ValueError(f"pipeline names {name!r} twice. A module can begin only one stage.")


def recomputed_within_stages(module: nn.Module, plan: Plan) -> tuple[str, ...] | None:
    """Returns `plan.recompute`, with each block that spans two stages opened up."""
    assert isinstance(plan.pipeline, tuple)
    names = submodules.select(module, plan.recompute)
    for start in plan.pipeline:
        while outer := next((n for n in names if start.startswith(f"{n}.")), None):
            children = module.get_submodule(outer).named_children()
            names.remove(outer)
            names += [f"{outer}.{key}" for key, _ in children]
    joined = {
        name for group in submodules.groups(module, names) if len(group) > 1 for name in group
    }
    return tuple(glob.escape(n) for n in names if n not in joined & set(plan.pipeline)) or None
