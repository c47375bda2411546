import importlib
import sys

from ipukeras.poptorch.scripts import aliases

aliases.install()
sys.modules[__name__] = importlib.import_module(aliases.HOMES[__name__])
