"""Follows one forward pass through its blocks, and counts the pipeline's stages."""

from ipukeras.compiler_core import marks
from ipukeras.poptorch.options.strategies import ExecutionStrategy


class Placement(marks.Listener):
    def __init__(self, strategy: ExecutionStrategy) -> None:
        self.stage_count = 1
        self.is_between_blocks = False
        self._strategy = strategy
        self._ipu = 0
        self._next_id = 0
        self._first_seen: dict[str, tuple[int | None, int]] = {}

    def enter_block(self, mark: marks.StageMark) -> None:
        block_id = mark.name
        if block_id is None:
            block_id = str(self._next_id)
            self._next_id += 1
        ipu_id, order = self._first_seen.setdefault(block_id, (mark.device, len(self._first_seen)))
        ipu = self._strategy.place(block_id, ipu_id if mark.device is None else mark.device, order)
        self.stage_count += ipu != self._ipu
        self._ipu = ipu
        self.is_between_blocks = False

    def leave_block(self) -> None:
        self.is_between_blocks = True

    def restart_numbering(self) -> None:
        self._next_id = 0
