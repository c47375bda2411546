import sys

from ipukeras import popart
from ipukeras.poptorch import _aliases

_aliases.install()
sys.modules[__name__] = popart
