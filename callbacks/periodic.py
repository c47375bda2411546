"""The base of callbacks that act every epoch, or every so many updates."""

from ipukeras.callbacks.builtin import BuiltinCallback
from ipukeras.compiler_core import require_count


class Periodic(BuiltinCallback):
    _period: int | None = None  # in updates; None stands for every epoch

    def _set_period(self, argument: str, given: int | str) -> None:
        if isinstance(given, str) and given not in ("epoch", "batch"):
            raise ValueError(
                f"{argument}={given!r} must be 'epoch', 'batch' or a count of updates."
            )
        if given != "epoch":
            count = 1 if given == "batch" else given
            require_count(argument, count)
            self._period, self._watches_batches = int(count), True

    def _updates_done(self) -> int:
        return self._fit_loop.steps_done

    def _is_due(self) -> bool:
        return self._period is not None and self._updates_done() % self._period == 0

    def _updates_until_needed(self) -> int | None:
        return self._period and self._period - self._updates_done() % self._period
