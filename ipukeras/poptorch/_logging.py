"""PopTorch logs to standard error, at the level of `POPTORCH_LOG_LEVEL` or `setLogLevel`."""

import logging
import os
import sys

_LEVELS = {
    "TRACE": (0, 5),
    "TRACE_ALL": (0, 5),
    "DEBUG": (1, logging.DEBUG),
    "DEBUG_IR": (1, logging.DEBUG),
    "INFO": (2, logging.INFO),
    "WARN": (3, logging.WARNING),
    "ERR": (4, logging.ERROR),
    "OFF": (6, logging.CRITICAL + 1),
}


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, since notebooks and test runners replace the stream.
        print(self.format(record), file=sys.stderr, flush=True)


def setLogLevel(level: str | int) -> None:
    """Sets the log's level: TRACE, DEBUG, INFO, WARN, ERR or OFF, or 0 to 4 and 6."""
    for name, (number, threshold) in _LEVELS.items():
        if str(level).upper() in (name, str(number)):
            logger.setLevel(threshold)
            return
    raise ValueError(
        f"Unknown log level: {level}. Valid values are TRACE, DEBUG, INFO, WARN, ERR and OFF, or 0 "
        "to 4 and 6."
    )


logger = logging.getLogger("poptorch")
_handler = _StandardError()
_handler.setFormatter(logging.Formatter("[%(asctime)s] [poptorch] [%(levelname)s] %(message)s"))
logger.addHandler(_handler)
setLogLevel(os.environ.get("POPTORCH_LOG_LEVEL") or "WARN")
