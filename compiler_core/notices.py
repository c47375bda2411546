"""One-line messages for the user, on the logger named "ipukeras"."""

import logging
import sys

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
