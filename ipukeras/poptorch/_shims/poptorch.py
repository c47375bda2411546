import sys

from ipukeras import poptorch
from ipukeras.poptorch import _aliases

_aliases.install()
sys.modules[__name__] = poptorch
