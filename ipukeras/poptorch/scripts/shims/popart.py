from ipukeras.poptorch.scripts import aliases

aliases.serve(__name__)
