"""The names that scripts take from PopTorch's native module."""

from ._errors import Error, RecoverableError, UnrecoverableError
from ._session_options import validate as _validateOptions

__all__ = ["Error", "RecoverableError", "UnrecoverableError", "_validateOptions"]
