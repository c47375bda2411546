"""Arguments such as `save_freq`: every epoch, or every so many updates."""

from ipukeras.compiler_core import require_count


class Frequency:
    def __init__(self, argument: str, given: int | str) -> None:
        self.updates: int | None = None  # None stands for every epoch
        if isinstance(given, str) and given not in ("epoch", "batch"):
            raise ValueError(
                f"{argument}={given!r} must be 'epoch', 'batch' or a count of updates."
            )
        if given != "epoch":
            count = 1 if given == "batch" else given
            require_count(argument, count)
            self.updates = int(count)

    def is_due(self, done: int) -> bool:
        return self.updates is not None and done % self.updates == 0

    def updates_until_due(self, done: int) -> int | None:
        return self.updates and self.updates - done % self.updates
