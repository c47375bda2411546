"""Keeps a position in a source, which lasts across epochs and can be stored."""

import collections
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ipukeras.compiler_core import kept_for_gpu, on_device, pinned, rng, trees
from ipukeras.data.batches import Batch
from ipukeras.data.distributed_samplers import SharedLoader
from ipukeras.data.shares import Share
from ipukeras.data.sources import LoaderSource, Source


def _kept(batch: Any) -> Any:
    return batch if isinstance(batch, Share) else trees.map_tensors(kept_for_gpu, batch)


class Feed:
    """Without `steps`, an epoch is a pass. With them, the next goes on where this one ends."""

    def __init__(
        self, source: Source, steps: int | None, pass_number: int = 0, wraps: bool = True
    ) -> None:
        """Without `wraps`, no row is given twice: `steps` is only a limit."""
        self.source, self.limit, self.wraps = source, steps, wraps
        self.pass_number = pass_number
        self.position = 0  # batches of this pass that have been used
        self._batches: Iterator[Batch] | None = None
        self._next: Batch | None = None
        self.share: Share | None = None  # set if the newest batch has only rank 0's rows
        self._ahead: collections.deque[Batch | Exception | None] = collections.deque()
        # For a stream that is backed up: how this pass began, and where its loader stands.
        self._generators: Any = None
        self._loader_state: dict[str, Any] | None = None

    @property
    def steps(self) -> int | None:
        if self.limit and self.source.steps and not self.wraps:
            return min(self.limit, self.source.steps)
        return self.limit or self.source.steps

    def peek(self, used_in_epoch: int) -> Batch | None:
        """Returns the next batch, or None at the epoch's end. It stays next until `advance`."""
        if self.limit is not None and used_in_epoch >= self.limit:
            self._end_watch(is_whole=self.position == self.source.steps)
            return None
        while self._next is None:
            if self._batches is None:
                if self.source.must_repeat and not self.position:
                    self._generators = self._generator_states()
                self._batches = self._batches_from(self.position)
            found = self._ahead.popleft() if self._ahead else next(self._batches, None)
            if isinstance(found, Exception):
                raise found
            self.share = found if isinstance(found, Share) else None
            self._next = self.share.own if self.share else found
            if self.share:
                self.source.watcher = None  # which would miss the other replicas' rows
            if self._next is None:
                self._end_watch(is_whole=True)
                self._note_loader()
                self._check_end_of_pass(used_in_epoch)
                if self.limit is None or not self.wraps:
                    return None
                self._begin_pass()
            elif self.source.watcher:
                self.source.watcher.add(self._next, self.position, self.position + 1)
        return self._next

    def _batches_from(self, position: int) -> Iterator[Batch]:
        """A GPU may still need a batch when a source refills its arrays for the next one."""
        source, batches = self.source, self.source.batches(self.pass_number, position)
        return map(_kept, batches) if source.is_for_gpu and not source.makes_copies else batches

    def _end_watch(self, is_whole: bool) -> None:
        self.source.normaliser.end_reading()
        if self.source.watcher:
            self.source.watcher.finish(self.pass_number, self.position, is_whole)

    def _check_end_of_pass(self, used_in_epoch: int) -> None:
        if self.limit is not None and not self.source.is_repeatable and self.position:
            raise ValueError(
                f"The generator ran out after {self.position} batches, {used_in_epoch} into an "
                f"epoch of {self.limit}. Ask for fewer steps or epochs, or make it endless."
            )
        if self.position == 0:
            raise ValueError(
                "The data is empty: it gave no batches. A generator runs out after one pass; "
                "to start it again each time, pass the function that makes it."
            )

    def advance(self) -> None:
        self._next = None
        self.position += 1
        if self.source.must_repeat:
            self._note_loader()

    def _note_loader(self) -> None:
        source = self.source
        if source.must_repeat and isinstance(source, LoaderSource) and source.is_stateful:
            self._loader_state = source.loader.state_dict()

    def _generator_states(self) -> tuple[Any, list[Tensor]]:
        generators = torch.default_generator, *self.source.generators()
        with rng.exclusive():
            return rng.host_state(), [generator.get_state() for generator in generators]

    def read_ahead(self, used_in_epoch: int, count: int) -> None:
        """Has up to `count` batches after the next wait in pinned memory.

        A stream that is backed up is never ahead, since its state would be that of a later batch.
        """
        count = count if self.limit is None else min(count, self.limit - used_in_epoch - 1)
        if self.source.must_repeat or not (self._batches and self._next):
            return
        while len(self._ahead) < count:
            if self._ahead and not isinstance(self._ahead[-1], Batch):
                return
            try:
                self._ahead.append(trees.map_tensors(pinned, next(self._batches, None)))
            except Exception as error:  # it belongs to that batch's turn
                self._ahead.append(error)

    def block(self, used_in_epoch: int, most: int, device: torch.device) -> Batch | None:
        """Returns the epoch's next few batches as one, if they are alike. Follow with `skip`."""
        if self.limit is not None:
            most = min(most, self.limit - used_in_epoch)
        block = self.source.block(self.pass_number, self.position, most)
        if block is not None or device.type == "cpu":
            return block
        self.read_ahead(used_in_epoch, most - 1)
        first, structure = trees.flatten(self._next)
        rows, kinds = [first], [(t.shape, t.dtype) for t in first]
        for batch in itertools.islice(self._ahead, most - 1):
            tensors, theirs = trees.flatten(batch)
            if theirs != structure or [(t.shape, t.dtype) for t in tensors] != kinds:
                break
            rows.append(tensors)
        if len(rows) < 2 or not all(tensor.ndim for tensor in first):
            return None
        columns = zip(*on_device(rows, device), strict=True)
        return trees.unflatten(map(torch.cat, columns), structure)

    def skip(self, batches: int, block: Batch) -> None:
        """Passes over the first `batches` of a block, which begins with the next batch."""
        if self.source.watcher and self._next and batches > 1:
            later = trees.take_rows(block, self._next.rows, batches * self._next.rows)
            self.source.watcher.add(later, self.position + 1, self.position + batches)
        if self.source.can_seek and len(self._ahead) < batches - 1:
            self.close()
        for _ in range(min(batches - 1, len(self._ahead))):
            self._ahead.popleft()
        self._next = None
        self.position += batches

    def end_epoch(self) -> None:
        if self.limit is None:
            self._begin_pass()

    def _begin_pass(self) -> None:
        self.close()
        self.source.watcher = None
        self.pass_number += 1
        self.position = 0

    def close(self) -> None:
        """Lets a loader's workers go."""
        self._batches = self._next = None
        self._ahead.clear()

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"pass_number": self.pass_number, "position": self.position}
        if not self.source.can_seek:
            has_begun = self.position or self._batches is not None
            state["generators"] = self._generators if has_begun else self._generator_states()
            state["loader"] = self._loader_state
        if isinstance(self.source, SharedLoader):
            state["whole_from"] = self.source.whole_from
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A stream is replayed up to its place, from the generators with which its pass began."""
        place, source = (state["pass_number"], state["position"]), self.source
        if isinstance(source, SharedLoader):
            stored = state.get("whole_from")
            source.whole_from = tuple(stored) if stored else None
        if place == (self.pass_number, self.position):
            return
        self.close()
        self.pass_number, self.position = place
        self._generators, self._loader_state = state.get("generators"), state.get("loader")
        if self._loader_state is not None and isinstance(source, LoaderSource):
            source.place(self._loader_state)
            return
        if self._generators is not None:
            generators = torch.default_generator, *source.generators()
            with rng.exclusive():
                rng.set_host_state(self._generators[0])
                for generator, saved in zip(generators, self._generators[1], strict=False):
                    generator.set_state(saved)
        if self.position and not source.can_seek:
            # No further: the next batch may use generators that are yet to be restored.
            self._batches = self._batches_from(self.position - 1)
            next(self._batches, None)
