"""`python -m ipukeras.poptorch script.py [args]` runs a script that imports poptorch or popart."""

import os
import runpy
import sys
from collections.abc import Sequence

from ipukeras.poptorch.scripts import aliases

USAGE = """\
usage: python -m ipukeras.poptorch script.py [args]
       python -m ipukeras.poptorch -m module [args]

Runs an unedited script, with `import poptorch` and `import popart` served by ipukeras."""


def main(argv: Sequence[str]) -> int:
    if not argv or argv[0] in ("-h", "--help") or list(argv) == ["-m"]:
        is_help = bool(argv) and argv[0] != "-m"
        print(USAGE, file=sys.stdout if is_help else sys.stderr)
        return 0 if is_help else 2
    is_module = argv[0] == "-m"
    if not (is_module or os.path.exists(argv[0])):
        print(f"ipukeras.poptorch: cannot open {argv[0]!r}: no such file", file=sys.stderr)
        return 2
    aliases.install()
    aliases.install_for_children()
    sys.argv = list(argv[is_module:])
    if is_module:
        runpy.run_module(argv[1], run_name="__main__", alter_sys=True)
    else:
        # As `python script.py` does. `-m` put the working folder first, and we may live in it.
        if sys.path[0] == os.getcwd():
            sys.path.append(sys.path.pop(0))
        sys.path.insert(0, os.path.dirname(os.path.realpath(argv[0])))
        # Absolute, so that worker processes find the script after it changes directory.
        runpy.run_path(os.path.abspath(argv[0]), run_name="__main__")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
