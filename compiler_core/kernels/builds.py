"""Where machine code is built and loaded, and which failures say nothing about the machine."""

import itertools
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from ipukeras.compiler_core.kernels import cache
from ipukeras.compiler_core.utils.log import logger

Result = TypeVar("Result")
_TRIES, _LEAST_BYTES = 3, 2**21
# g++ exits with 1 whatever has stopped its children, and the loader has no error numbers.
_ACCIDENTS = re.compile(
    r"signal terminated|due to signal|with signal|terminated abruptly|No space left|quota exceeded"
    r"|File too large|size limit|out of memory|memory exhausted|allocate memory|failed to map"
)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def is_accident(error: BaseException) -> bool:
    """Whether the work was cut short: by a signal, or for want of memory, room or a compiler."""
    for cause in _causes(error):
        if isinstance(cause, OSError | MemoryError) or _ACCIDENTS.search(str(cause)):
            return True
        if isinstance(cause, subprocess.CalledProcessError):
            was_signalled = cause.returncode not in range(128)
            return was_signalled or bool(_ACCIDENTS.search(str(cause.output)))
    return False


def _suits(place: Path) -> bool:
    if not hasattr(os, "statvfs"):  # Windows
        return True
    details = os.statvfs(place)
    is_full = details.f_blocks and details.f_bavail * details.f_frsize < _LEAST_BYTES
    return not (is_full or details.f_flag & getattr(os, "ST_NOEXEC", 0))


def in_scratch_folder(work: Callable[[Path], Result]) -> Result:
    """Calls `work` with an empty, private folder. After an accident, it does so again elsewhere.

    Ctrl-C and a scheduler's signal end the compiler too, while `fit` holds them back until the
    update is whole. That update must get the code that it has in an unbroken run.
    """
    places = itertools.cycle([lambda: Path(tempfile.gettempdir()), cache.private_folder])
    tries = 0
    while True:
        tries += 1
        try:
            if not _suits(place := next(places)()):
                raise OSError(f"{place} is full or mounted noexec; set TMPDIR to another folder")
            with tempfile.TemporaryDirectory(dir=place) as folder:
                return work(Path(folder))
        except Exception as error:
            if tries == _TRIES or not is_accident(error):
                raise
            logger.debug("a build was cut short, and starts again", exc_info=True)
