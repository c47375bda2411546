"""Scripts take these names from PopTorch's native module."""

from ipukeras.poptorch._errors import Error, RecoverableError, UnrecoverableError
from ipukeras.poptorch.options.session_options import validate as _validateOptions

__all__ = ["Error", "RecoverableError", "UnrecoverableError", "_validateOptions"]
