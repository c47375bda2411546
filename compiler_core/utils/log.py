"""One-line messages for the user, on the logger named "ipukeras"."""

import logging
import sys
import warnings

logger = logging.getLogger("ipukeras")


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(f"ipukeras: {record.getMessage()}", file=sys.stderr)


logger.addHandler(_AboveTheBar())
logger.setLevel(logging.INFO)
logger.propagate = False


def say(message: str) -> None:
    logger.info(message)


def warn(message: str) -> None:
    """A Python warning that points at the user's own line."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "ipukeras":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
