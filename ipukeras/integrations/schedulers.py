"""Drives a scheduler by the protocol of its own library, and sees through its wrappers."""

import inspect
from typing import Any

from torch.optim import lr_scheduler

from ipukeras.integrations.base import is_instance

# Unlike torch's others, these do not build on the present rate.
_OVERWRITING = (
    lr_scheduler.LambdaLR,
    lr_scheduler.OneCycleLR,
    lr_scheduler.CyclicLR,
    lr_scheduler.CosineAnnealingWarmRestarts,
)


def _parts(scheduler: Any) -> list[Any]:
    """`SequentialLR` and `ChainedScheduler` hold others."""
    inner = vars(scheduler).get("_schedulers", ())
    return [scheduler, *(part for each in inner for part in _parts(each))]


def _without_functions(state: dict[str, Any]) -> dict[str, Any]:
    """A user's scheduler has all its attributes in its state, but the script makes those again."""
    state = {name: value for name, value in state.items() if not callable(value)}
    if "_schedulers" in state:
        state["_schedulers"] = list(map(_without_functions, state["_schedulers"]))
    return state


class Scheduler:
    """Speaks for one with torch's protocol: an `optimizer`, and a `step` that may take a score."""

    counts_epochs: bool | None = None  # None if only the user knows

    def __init__(self, given: Any, inner: Any) -> None:
        """`given` is stepped, and may be a wrapper round `inner`."""
        self.given, self.inner = given, inner
        self.mode: str | None = None  # "min" or "max", if it follows a score
        self._read_protocol()

    def _read_protocol(self) -> None:
        try:
            inspect.signature(self.inner.step).bind()
        except TypeError:
            self.mode, self.counts_epochs = getattr(self.inner, "mode", None), True
            if self.mode not in ("min", "max"):
                raise TypeError(
                    f"The step of {type(self.inner).__name__} needs an argument, which may be a "
                    "count or a score. Call it yourself, in a LambdaCallback."
                ) from None

    def drives(self, optimizer: Any) -> bool:
        """A wrapper round an optimizer has the same groups."""
        return self.inner.optimizer.param_groups is optimizer.param_groups

    @property
    def overwrites(self) -> bool:
        """Whether its next step would undo a change to the rate."""
        return any(isinstance(part, _OVERWRITING) for part in _parts(self.inner))

    def after_update(self, updates: int) -> None:
        self.given.step()

    def before_epoch(self, epoch: int) -> None:
        pass

    def after_epoch(self, epoch: int, score: float | None) -> None:
        if self.mode is None:
            self.given.step()
        elif score is not None:
            self.given.step(score)

    def follow_scales(self, scales: list[float]) -> None:
        """The groups' rates have been multiplied by these, maybe since the scheduler was made."""
        for part in _parts(self.inner):
            for name in vars(part).keys() & {"base_lrs", "max_lrs"}:
                if len(set(map(float, rates := getattr(part, name)))) == 1:
                    setattr(part, name, [a * b for a, b in zip(rates, scales, strict=True)])

    def state_dict(self) -> dict[str, Any]:
        has_own = hasattr(self.inner, "state_dict")
        state = self.inner.state_dict() if has_own else vars(self.inner)
        return _without_functions({n: value for n, value in state.items() if n != "optimizer"})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        getattr(self.inner, "load_state_dict", vars(self.inner).update)(dict(state))


class TimmScheduler(Scheduler):
    """These are told the count, and know whether it is one of epochs or of updates."""

    overwrites = True

    def _read_protocol(self) -> None:
        self._plateau = getattr(self.inner, "lr_scheduler", None)
        self.mode = self._plateau and self._plateau.mode
        self.counts_epochs = self.inner.t_in_epochs

    def after_update(self, updates: int) -> None:
        self.inner.step_update(updates)

    def before_epoch(self, epoch: int) -> None:
        if epoch and not self._plateau:  # a run may begin at any epoch
            self.inner.step(epoch)

    def after_epoch(self, epoch: int, score: float | None) -> None:
        self.inner.step(epoch + 1, score)

    def follow_scales(self, scales: list[float]) -> None:
        if len(set(self.inner.base_values)) > 1:
            raise ValueError(
                "The scheduler was made after compile had applied the groups' lr_scale, and would "
                "apply it again. Make the scheduler before you call compile."
            )

    def state_dict(self) -> dict[str, Any]:
        if not self._plateau:
            return super().state_dict()
        # Its own state leaves out the patience.
        return {"plateau": self._plateau.state_dict(), "restore_lr": self.inner.restore_lr}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not self._plateau:
            super().load_state_dict(state)
            return
        self._plateau.load_state_dict(state["plateau"])
        self.inner.restore_lr = state["restore_lr"]


def as_scheduler(given: Any) -> Scheduler | None:
    """Returns None for anything but a scheduler."""
    is_wrapped = is_instance(given, "accelerate.scheduler", "AcceleratedScheduler")
    inner = given.scheduler if is_wrapped else given
    if is_instance(inner, "timm.scheduler.scheduler", "Scheduler"):
        return TimmScheduler(given, inner)
    has_protocol = hasattr(inner, "optimizer") and callable(getattr(inner, "step", None))
    return Scheduler(given, inner) if has_protocol else None


def bare_optimizer(given: Any) -> Any:
    """Accelerate's wrapper would accumulate and unscale, which the step does by itself."""
    is_wrapped = is_instance(given, "accelerate.optimizer", "AcceleratedOptimizer")
    return given.optimizer if is_wrapped else given


def chooses_own_rate(group: dict[str, Any]) -> bool:
    """The Adafactors of Transformers and timm then ignore the group's rate, whatever it holds."""
    return bool(group.get("relative_step"))
