import sys

from ipukeras import poptorch
from ipukeras.poptorch.scripts import aliases

aliases.install()
sys.modules[__name__] = poptorch
