"""Progress on standard output: a live bar in terminals and notebooks, plain lines in log files."""

import numbers
import sys
import time
from typing import Any

from ipukeras.callbacks.builtin import BuiltinCallback
from ipukeras.callbacks.protocols import Logs
from ipukeras.compiler_core import printable

_SECONDS_BETWEEN_LINES = 60


def _is_live() -> bool:
    return sys.stdout.isatty() or type(sys.stdout).__module__.startswith(("ipykernel", "google"))


def _format_value(value: float) -> str:
    if isinstance(value, numbers.Integral):
        return str(value)
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e6 else f"{value:.4e}"


def _format_seconds(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}h{minutes % 60:02}m" if minutes >= 60 else f"{minutes}m{rest:02}s"


class ProgbarLogger(BuiltinCallback):
    """Shows progress: a bar in terminals and notebooks, and plain lines in log files.

    `fit` adds one by itself, unless `verbose=0`.

    Example:
        callback = ik.callbacks.ProgbarLogger()
        model.fit(x, y, epochs=2, validation_split=0.25, callbacks=[callback])
    """

    _order = 1
    _watches_batches = True

    def __init__(self) -> None:
        self._is_fitting = False
        self._bar: Any = None

    def _open(self, title: str) -> None:
        self._title, self._done = title, 0
        self._began = self._last_line = time.perf_counter()
        if self.params["verbose"] == 1 and _is_live():
            from tqdm import tqdm

            layout = "{desc} {n_fmt}/{total_fmt} {bar:20}{postfix}"
            total = self.params["steps"]
            self._bar = tqdm(
                desc=title, total=total, leave=False, file=sys.stdout, bar_format=layout
            )

    def _format_logs(self, logs: Logs | None) -> list[str]:
        numbers = ((name, v) for name, v in (logs or {}).items() if isinstance(v, (int, float)))
        return [f"{printable(name)}: {_format_value(v)}" for name, v in numbers]

    def _pace(self) -> tuple[list[str], float]:
        """The rate, and the seconds that the batches so far took."""
        if not self._is_fitting:
            return [], time.perf_counter() - self._began
        run = self._fit_loop
        if run.seconds <= 0:
            return [], 0.0
        words = [f"{run.rows / run.seconds:,.{0 if run.rows > 10 * run.seconds else 1}f} rows/s"]
        if run.seconds > 1 and run.seconds_waiting > 0.2 * run.seconds:
            words.append(f"{run.seconds_waiting / run.seconds:.0%} waiting for data")
        return words, run.seconds

    def _advance(self, batch: int, logs: Logs | None) -> None:
        self._done, total = batch + 1, self.params["steps"]
        is_due = time.perf_counter() - self._last_line > _SECONDS_BETWEEN_LINES
        if self._bar is None and not (is_due and self.params["verbose"] == 1):
            return
        words, seconds = self._pace()
        if total:
            words.insert(0, f"{_format_seconds(seconds / self._done * (total - self._done))} left")
        text = " - ".join(words + self._format_logs(logs))
        if self._bar is not None:
            self._bar.total = total
            self._bar.set_postfix_str(text, refresh=False)
            self._bar.update(self._done - self._bar.n)
        else:
            self._last_line = time.perf_counter()
            print(f"{self._title} {self._done}/{total or '?'} - {text}", flush=True)

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _close(self, logs: Logs | None) -> None:
        self._close_bar()
        if self.params["verbose"]:
            elapsed = _format_seconds(time.perf_counter() - self._began)
            count = f"{self._done}/{self.params['steps'] or self._done}"
            words = [f"{self._title} {count}", elapsed, *self._pace()[0], *self._format_logs(logs)]
            print(" - ".join(words), flush=True)

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._is_fitting = True

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._is_fitting = False
        self._close_bar()

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._open(f"Epoch {epoch + 1}/{self.params['epochs']}")
        self._done = self._fit_loop.batch

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self._advance(batch, logs)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self._close(logs)

    def on_test_begin(self, logs: Logs | None = None) -> None:
        if not self._is_fitting:
            self._open("Evaluating")

    def on_test_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        if not self._is_fitting:
            self._advance(batch, logs)

    def on_test_end(self, logs: Logs | None = None) -> None:
        if not self._is_fitting:
            self._close(logs)

    def on_predict_begin(self, logs: Logs | None = None) -> None:
        self._open("Predicting")

    def on_predict_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self._advance(batch, None)

    def on_predict_end(self, logs: Logs | None = None) -> None:
        self._close(None)
