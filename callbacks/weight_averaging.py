"""Validates, checkpoints and finishes with an average of the weights."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ipukeras.callbacks.periodic import Periodic
from ipukeras.callbacks.protocols import Logs
from ipukeras.compiler_core import quantised, require_count, tensor_version, torch_private

_POWER_ITERATIONS = 30


def _estimate_spectral_norms(layers: Iterable[nn.Module]) -> None:
    """The average of a layer's singular vectors is not the singular vector of its average."""
    for layer in layers:
        if estimate := torch_private.spectral_norm_step(layer):
            for _ in range(_POWER_ITERATIONS):
                estimate()


def _is_buffer(tensor: Tensor) -> bool:
    return not (isinstance(tensor, nn.Parameter) or tensor.requires_grad)


def _mixed_buffer(average: Tensor, value: Tensor, fraction: float) -> Tensor:
    """Whole numbers and infinities are masks or counts, which have no meaningful average."""
    mixed = average.lerp(value, fraction)
    is_discrete = (value.real == value.real.round()).all()
    return torch.where(is_discrete | mixed.isnan(), value, mixed)


class WeightAveraging(Periodic):
    """Validates, checkpoints and finishes with averaged weights (SWA or EMA).

    The average covers parameters and floating-point buffers, also of a loss that is trained, in at
    least float32. A buffer keeps its newest value if that is a mask or a count, or if a callback
    has just set it. The average costs one copy of the weights, and a second while it is in the
    module. Training goes on from the plain weights.
    The module holds the average in every `on_epoch_end`, so change weights in `on_epoch_begin`.

    Args:
        decay: None for the mean of all samples. With a number, each sample makes the average `decay
            * average + (1 - decay) * weights`.
        update_freq: When to sample: "epoch" or a count of updates. "auto" is every epoch for the
            mean, and every update with `decay`.
        start_from_epoch: The epochs to pass over first.

    Example:
        callback = ik.callbacks.WeightAveraging(decay=0.999)
        model.fit(x, y, epochs=2, validation_split=0.25, callbacks=[callback])
    """

    _order = -1  # at the end, EarlyStopping's best average replaces our last one

    def __init__(
        self, decay: float | None = None, update_freq: int | str = "auto", start_from_epoch: int = 0
    ) -> None:
        if decay is not None and (isinstance(decay, str) or not 0 <= decay < 1):
            raise ValueError(
                f"decay={decay!r} must be at least 0 and less than 1, or None for the plain mean."
            )
        require_count("start_from_epoch", start_from_epoch, least=0)
        if update_freq == "auto":
            update_freq = "epoch" if decay is None else 1
        self.decay, self.update_freq, self.start_from_epoch = decay, update_freq, start_from_epoch
        self._set_period("update_freq", update_freq)
        self._reset()

    def _reset(self) -> None:
        self._average: dict[str, Tensor] = {}
        self._at_rest: set[str] = set()  # frozen weights, which are their own average
        self._samples = 0
        self._sampled_at = 0  # a step
        self._versions: dict[str, tuple[Tensor, int]] = {}  # of the buffers, before the callbacks

    def _tensors(self) -> dict[str, Tensor]:
        named = self._fit_loop.parts.learning().items()
        moving = [(name, each) for name, each in named if name not in self._at_rest]
        return {name: each for name, each in moving if quantised.holds_floats(each)}

    def _watch_buffers(self) -> None:
        """Call before the user's callbacks may run, and `_drop_assigned` after them."""
        tensors = self._tensors().items() if self._fit_loop.runs_users_code else ()
        buffers = [(n, each) for n, each in tensors if _is_buffer(each) and not each.is_inference()]
        self._versions = {name: (each, tensor_version(each)) for name, each in buffers}

    def _drop_assigned(self) -> set[str]:
        """A value that a callback has set is no sample, so the average of it starts anew."""
        now = self._tensors() if self._versions else {}
        assigned = {
            name
            for name, (buffer, version) in self._versions.items()
            if name in now and (now[name] is not buffer or tensor_version(buffer) != version)
            if name in self._average and not self._is_average(name, now[name])
        }
        for name in assigned:
            del self._average[name]
        return assigned

    def _is_average(self, name: str, tensor: Tensor) -> bool:
        return torch.equal(self._average[name].to(tensor), tensor)

    def _stop_watching(self) -> None:
        self._drop_assigned()
        self._versions = {}

    def on_train_begin(self, logs: Logs | None = None) -> None:
        if self.start_from_epoch >= self._fit_loop.epochs.stop > 0:
            raise ValueError(
                f"start_from_epoch={self.start_from_epoch} counts from 0, and the last epoch is "
                f"{self._fit_loop.epochs.stop - 1}, so nothing would be averaged."
            )
        self._reset()
        self._at_rest = self._fit_loop.weights_at_rest()

    def _on_hand_back(self) -> None:
        self._stop_watching()
        for name, weight in self.model.module.named_parameters() if self._at_rest else ():
            if weight.requires_grad and name in self._at_rest:
                self._at_rest.remove(name)
                if self._samples:
                    self._average.setdefault(name, weight.detach().clone())

    def _updates_until_needed(self) -> int | None:
        if self._fit_loop.epoch < self.start_from_epoch:
            return None
        return super()._updates_until_needed()

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        if self._is_due():
            self._sample()
        if self._fit_loop.hands_over_batches:
            self._watch_buffers()

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self._watch_buffers()

    def _between_epochs(self) -> None:
        self._watch_buffers()

    def _on_epoch_trained(self) -> None:
        self._stop_watching()
        if self._at_rest:  # a forward pass may change a frozen weight
            self._fit_loop.synchronise()
            self._at_rest &= self._fit_loop.weights_at_rest()
        if self._period is None:
            self._sample()

    @torch.no_grad()
    def _sample(self) -> None:
        run = self._fit_loop
        if run.epoch < self.start_from_epoch or run.steps_done == self._sampled_at:
            return
        run.synchronise()
        self._samples, self._sampled_at = self._samples + 1, run.steps_done
        fraction = 1 / self._samples if self.decay is None else 1 - self.decay
        for name, tensor in self._tensors().items():
            # In 16 bits, a small fraction of a small difference would round to nothing.
            value = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))
            average = self._average.get(name)
            if average is None or average.shape != value.shape:
                self._average[name] = value.clone()
            elif _is_buffer(tensor):
                self._average[name] = _mixed_buffer(average.to(value), value, fraction)
            else:
                self._average[name] = average.to(value).lerp_(value, fraction)

    @torch.no_grad()
    def _put(self, values: dict[str, Tensor]) -> None:
        for name, tensor in self._tensors().items():
            if name in values and values[name].shape == tensor.shape:
                tensor.copy_(values[name])
        if values is self._average:
            _estimate_spectral_norms(self._fit_loop.parts.layers().values())
        self._fit_loop.refresh()

    @contextlib.contextmanager
    def _showing_weights(self) -> Iterator[None]:
        if not self._average:
            yield
            return
        trained = {name: tensor.detach().clone() for name, tensor in self._tensors().items()}
        try:
            self._put(self._average)
            yield
            self._require_untouched()
        finally:
            assigned = self._drop_assigned()
            self._put({name: value for name, value in trained.items() if name not in assigned})
            self._versions = {}

    def _require_untouched(self) -> None:
        for name, weight in self._tensors().items():
            if name in self._average and not (_is_buffer(weight) or self._is_average(name, weight)):
                raise ValueError(
                    f"An on_epoch_end has changed {name}, but under WeightAveraging that is the "
                    "average, and training goes on from other weights. Change it in on_epoch_begin."
                )

    def on_train_end(self, logs: Logs | None = None) -> None:
        if self._average and not self._fit_loop.has_failed:
            self._put(self._average)

    def state_dict(self) -> dict[str, Any]:
        self._drop_assigned()
        return {"average": self._average, "samples": self._samples, "sampled_at": self._sampled_at}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._average = {name: tensor.clone() for name, tensor in state["average"].items()}
        self._at_rest -= self._average.keys()
        self._samples, self._sampled_at = state["samples"], state["sampled_at"]
        self._watch_buffers()
