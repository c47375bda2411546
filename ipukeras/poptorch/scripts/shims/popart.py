import sys

from ipukeras import popart
from ipukeras.poptorch.scripts import aliases

aliases.install()
sys.modules[__name__] = popart
