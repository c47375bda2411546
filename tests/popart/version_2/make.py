"""Wrote this folder's files, with the release 1741afc. `expected.npz` has what that then did.

Run as `python -m tests.popart.version_2.make`.
"""

from pathlib import Path

from tests.popart.version_1 import make

HERE = Path(__file__).parent

if __name__ == "__main__":
    make.main(HERE)
