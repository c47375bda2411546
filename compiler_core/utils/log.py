"""One-line messages for the user, on the logger named "ipukeras"."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator

import torch

logger = logging.getLogger("ipukeras")


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(f"ipukeras: {self.format(record)}", file=sys.stderr)


logger.addHandler(_AboveTheBar())
logger.setLevel(logger.level or logging.INFO)  # the user may have set one before this import
logger.propagate = False
_said: set[str] = set()


def say(message: str) -> None:
    logger.info(message)


def say_once(topic: str, message: str) -> None:
    """Tells a fact about the machine, unless this process has spoken on `topic` before."""
    if topic not in _said:
        _said.add(topic)
        say(message)


@contextlib.contextmanager
def tolerating(failure: str) -> Iterator[None]:
    """Ends the block at an error, and writes `failure` and the traceback to the debug log.

    A lack of memory says nothing about what was tried, so that is raised.
    """
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception:
        logger.debug(failure, exc_info=True)


def warn(message: str) -> None:
    """A Python warning that points at the user's own line."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "ipukeras":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
