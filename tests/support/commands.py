import contextlib
import io
import json
from pathlib import Path

import numpy as np
from PIL import Image

from ipukeras.applications import cli


class Refused(Exception):
    """The command's one line of error."""


def command(line):
    """The results of `ipukeras LINE`."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = cli.main([*line.split(), "--json", "--verbose", "0"])
    if status:
        raise Refused(err.getvalue())
    return json.loads(out.getvalue().splitlines()[-1])


def write_noise(file, seed, size=32):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 255, (size, size, 3), np.uint8)
    Image.fromarray(pixels).save(file)
