"""What each argument of `Model.compile` bears on. Nothing here imports torch."""

import enum


class Role(enum.Flag):
    LEARNED = enum.auto()  # with another value it is another run
    EXECUTED = enum.auto()  # it changes speed, memory and the last digits
    PLAN = enum.auto()  # the core's `Plan` takes it as given
    MACHINE = enum.auto()  # it describes the machine, so `load_model` leaves it out
    FLAG = enum.auto()  # every application takes it on the command line


_STEP = Role.EXECUTED | Role.PLAN | Role.FLAG
_ROLES = {
    "loss": Role.LEARNED,
    "loss_weights": Role.LEARNED,
    "metrics": Role.LEARNED,
    "class_axis": Role.LEARNED,
    "generation": Role.LEARNED,
    "learning_rate": Role.LEARNED,
    "weight_decay": Role.LEARNED,
    "precision": _STEP,
    "loss_scaling": _STEP,
    "stochastic_rounding": _STEP,
    "clip_norm": Role.LEARNED | Role.PLAN | Role.FLAG,
    "micro_batch_size": _STEP,
    "recompute": _STEP,
    "replicas": Role.EXECUTED | Role.MACHINE | Role.FLAG,
    "pipeline": _STEP | Role.MACHINE,
    "pipeline_schedule": _STEP | Role.MACHINE,
    "shard": _STEP | Role.MACHINE,
    "memory_limit": Role.EXECUTED | Role.FLAG,
    "steps_per_execution": Role.FLAG,
    "jit_compile": _STEP,
    "device": Role.EXECUTED | Role.FLAG,
    "seed": Role.LEARNED | Role.FLAG,
}


def having(role: Role) -> tuple[str, ...]:
    return tuple(name for name, roles in _ROLES.items() if role in roles)
