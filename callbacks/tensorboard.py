"""Logs for TensorBoard, in Keras's layout."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

from ipukeras.callbacks._tensorboard import tensor_summaries
from ipukeras.callbacks._tensorboard.event_files import (
    AGAINST_UPDATES,
    TRAIN,
    VALIDATION,
    EventFiles,
    counts_updates,
)
from ipukeras.callbacks._tensorboard.layer_graph import LayerGraph
from ipukeras.callbacks._tensorboard.profiling import Profiling
from ipukeras.callbacks.periodic import Periodic
from ipukeras.callbacks.protocols import Logs
from ipukeras.compiler_core import PathLike, as_number, disk, quantised, require_count, say


def _verbatim(text: str) -> str:
    """Indented, Markdown shows it as it is."""
    return "\n".join(f"    {line}" for line in text.splitlines())


def _setting(value: Any) -> float | str:
    """The tab takes finite numbers and text."""
    value = as_number(value)
    is_number = isinstance(value, numbers.Real) and math.isfinite(value)
    return float(value) if is_number else str(value)


class TensorBoard(Periodic):
    """Writes curves, histograms, the graph and profiles, after the points that are already there.

    Args:
        log_dir: Gets `train/` and `validation/`.
        histogram_freq: The epochs between histograms of weights and gradients; 0 for none.
        write_graph: Write the graph of the layers.
        write_images: Write each weight as a picture, with the histograms or else every epoch.
        write_steps_per_second: Log updates a second, besides rows a second.
        update_freq: "batch" or a count of updates adds the `batch_` and `step_` curves.
        profile_batch: An update of this `fit` to profile, counted from 1, or a pair `(first,
            last)`.
        embeddings_freq: The epochs between copies of every `nn.Embedding` for the projector.
        embeddings_metadata: A UTF-8 file with a label a line, or a dict of such files by layer
            name. Several tab-separated columns need a header.
        hparams: A dict of your own settings, for the HParams tab.

    Example:
        callback = ik.callbacks.TensorBoard("logs", histogram_freq=1)
        model.fit(x, y, epochs=2, validation_split=0.25, callbacks=[callback])
    """

    _order = 1
    _watches_batches = True

    def __init__(
        self,
        log_dir: PathLike = "logs",
        histogram_freq: int = 0,
        write_graph: bool = True,
        write_images: bool = False,
        write_steps_per_second: bool = False,
        update_freq: int | str = "epoch",
        profile_batch: int | tuple[int, int] | str = 0,
        embeddings_freq: int = 0,
        embeddings_metadata: tensor_summaries.Metadata = None,
        *,
        hparams: Mapping[str, Any] | None = None,
    ) -> None:
        self.hparams = {str(name): value for name, value in (hparams or {}).items()}
        require_count("histogram_freq", histogram_freq, least=0)
        require_count("embeddings_freq", embeddings_freq, least=0)
        if embeddings_metadata is not None and not embeddings_freq:
            raise ValueError("embeddings_metadata needs embeddings_freq, a count of epochs.")
        self.log_dir = disk.as_path("log_dir", log_dir)
        self.histogram_freq, self.update_freq = histogram_freq, update_freq
        self.write_graph, self.write_images = write_graph, write_images
        self.write_steps_per_second = write_steps_per_second
        self.embeddings_freq, self.embeddings_metadata = embeddings_freq, embeddings_metadata
        self._set_period("update_freq", update_freq)
        self._profiling = Profiling(profile_batch, self.log_dir / "profile")
        self._files = EventFiles(self.log_dir)
        self._is_fitting = self._is_resumed = self._has_graph = False
        self._epoch_offset = self._step_offset = 0
        self._described_epoch: int | None = None

    @property
    def writer(self) -> Any:
        """The `torch.utils.tensorboard.SummaryWriter` of `train/`, for your own images and text."""
        return self._files.writer(TRAIN)

    def _updates_done(self) -> int:
        """Counts on from the curves that are already there."""
        return self._fit_loop.step + self._step_offset

    def on_train_begin(self, logs: Logs | None = None) -> None:
        disk.require_writable_folder(self.log_dir / TRAIN)
        if self._fit_loop.validates():
            disk.require_writable_folder(self.log_dir / VALIDATION)
        if self.embeddings_freq:
            module, metadata = self.model.module, self.embeddings_metadata
            self._embeddings = tensor_summaries.Embeddings(module, metadata)
        self._is_fitting, self._is_resumed, self._has_graph = True, False, False
        self._described_epoch = None

    def _on_start(self) -> None:
        if self._is_resumed:
            return
        run = self._fit_loop
        offset = self._files.go_back(run.epoch, run.step) if run.epoch else None
        last = self._files.last_steps()
        epochs = [step for tag, step in last.items() if tag.startswith("epoch_")]
        steps = [step for tag, step in last.items() if counts_updates(tag)]
        self._epoch_offset = max(max(epochs, default=-1) + 1 - run.epoch, offset or 0)
        self._step_offset = max(max(steps, default=0) - run.step, 0)
        self._files.note_offsets(self._epoch_offset, self._step_offset)
        options = self._fit_loop.options()
        text = "\n".join(f"{name} = {value!r}" for name, value in options.items())
        self.writer.add_text("options", _verbatim(text), self._fit_loop.epoch + self._epoch_offset)
        self._add_hyperparameters(options)

    def _add_hyperparameters(self, options: Logs) -> None:
        """In `train/`, since the tab finds no scores for the folder that TensorBoard is given."""
        from torch.utils.tensorboard.summary import hparams

        given = {name: value for name, value in options.items() if value is not None}
        settings = {"learning_rate": self.model.learning_rate} | given | self.hparams
        plain = {name: _setting(value) for name, value in settings.items()}
        self.writer.file_writer.add_summary(hparams(plain, {})[1])

    def _updates_until_needed(self) -> int | None:
        for_profile = self._profiling.updates_until_needed(self._fit_loop.steps_done)
        return min(filter(None, [super()._updates_until_needed(), for_profile]), default=None)

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self._profiling.before_updates(self._fit_loop.steps_done)

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self._profiling.after_updates(self._fit_loop.steps_done)
        if self.write_graph and not self._has_graph:
            self._has_graph = True
            self._add_graph()
        done = self._updates_done()
        recent = self._fit_loop.recent_losses if self._period else ()
        for step, losses in enumerate(recent, done - len(recent) + 1):
            self._add_scalars(TRAIN, "step_{}", losses, step)
        if self._is_due():
            self._add_scalars(TRAIN, "batch_{}", self._gauges(batch + 1) | (logs or {}), done)

    def _on_epoch_trained(self) -> None:
        # Now, before any callback changes the rate or shows other weights.
        self._epoch_gauges = self._gauges(self._fit_loop.batch)
        step = self._fit_loop.epoch + self._epoch_offset
        if step == self._described_epoch:  # a resume from the validation that followed
            return
        self._described_epoch = step
        named = self.model.module.named_parameters()
        weights = [(name, each) for name, each in named if not quantised.is_quantised(each)]
        if self.histogram_freq and self._fit_loop.epoch % self.histogram_freq == 0:
            for name, weight in weights:
                tensor_summaries.add_histogram(self.writer, f"weights/{name}", weight, step)
            for name, gradient in self._fit_loop.gradients().items():
                tensor_summaries.add_histogram(self.writer, f"gradients/{name}", gradient, step)
        if self.write_images and self._fit_loop.epoch % (self.histogram_freq or 1) == 0:
            for name, weight in weights:
                tensor_summaries.add_picture(self.writer, f"images/{name}", weight, step)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        step, done = epoch + self._epoch_offset, self._updates_done()
        items = (logs or {}).items()
        held_out = {name[4:]: value for name, value in items if name.startswith("val_")}
        # The HParams tab shows only the scores in `train/`, so those of validation go there too.
        self._add_scalars(TRAIN, "epoch_{}", self._epoch_gauges | dict(items), step)
        self._add_scalars(VALIDATION, "epoch_{}", held_out, step)
        self._add_scalars(VALIDATION, "evaluation_{}" + AGAINST_UPDATES, held_out, done)
        if self.embeddings_freq and epoch % self.embeddings_freq == 0:
            self._embeddings.add(self.writer, step)
        self._files.flush()

    def on_test_end(self, logs: Logs | None = None) -> None:
        if not self._is_fitting:
            disk.require_writable_folder(self.log_dir / VALIDATION)
            count = self._files.last_steps().get("evaluation_loss", -1) + 1
            self._add_scalars(VALIDATION, "evaluation_{}", logs or {}, count)
            self._files.close()

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._is_fitting = False
        files, self._files = self._files, EventFiles(self.log_dir)
        try:
            self._profiling.stop()
        finally:
            files.close()

    def _gauges(self, batches: int) -> Logs:
        run = self._fit_loop
        leading = self.model.learning_rate
        gauges: Logs = {
            f"learning_rate_group_{number}": rate
            for number, rate in enumerate(run.rate.rates)
            if rate != leading
        }
        gauges["learning_rate"] = leading  # which is not written if it is None
        if run.gradient_norm is not None and math.isfinite(run.gradient_norm):
            gauges["gradient_norm"] = run.gradient_norm
        if run.seconds > 0:
            gauges["rows_per_second"] = run.rows / run.seconds
            if self.write_steps_per_second:
                gauges["steps_per_second"] = batches / run.seconds
        return gauges

    def _add_scalars(self, part: str, pattern: str, logs: Logs, step: int) -> None:
        with disk.naming(self.log_dir):
            for name, given in logs.items():
                value = given.tolist() if hasattr(given, "tolist") else given
                if isinstance(value, numbers.Real):
                    self._files.writer(part).add_scalar(pattern.format(name), float(value), step)
                elif isinstance(value, str):
                    self._files.writer(part).add_text(pattern.format(name), _verbatim(value), step)

    def _add_graph(self) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        layers = LayerGraph()
        try:
            self._fit_loop.call_copy(layers.watching)
        except Exception as error:  # a picture is not worth the run
            say(f"TensorBoard gets no graph of this module: {error}")
            return
        self.writer.file_writer.add_event(Event(graph_def=layers.graph.SerializeToString()))

    def state_dict(self) -> dict[str, Any]:
        return {
            "offsets": [self._epoch_offset, self._step_offset],
            "has_graph": self._has_graph,
            "described_epoch": self._described_epoch,
            "files": self._files.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._epoch_offset, self._step_offset = state["offsets"]
        self._has_graph, self._is_resumed = state["has_graph"], True
        self._described_epoch = state["described_epoch"]
        self._files.load_state_dict(state["files"])
