"""The commands on two ranks of torchrun, of which only the first has a report's outputs."""

import socket
import subprocess
import sys

import pandas as pd
import pytest

from ipukeras.compiler_core.distributed import process_groups
from tests.applications.bert import samples as texts
from tests.applications.image.test_image import save_timm
from tests.applications.resnet import samples as images
from tests.compiler_core.distributed.test_processes import ENVIRONMENT, FIRST_NODE


def write_images(folder):
    save_timm(folder / "weights")
    images.write_splits(folder / "data")
    return "image train --data data --image-size 32", len(images.COLOURS)


def write_texts(folder):
    (folder / "weights").mkdir()
    texts.write_checkpoint(folder / "weights")
    rows, labels = texts.labelled_texts(48)
    pd.DataFrame({"text": rows, "label": labels}).to_csv(folder / "train.csv", index=False)
    return "bert train --data train.csv --validation-split 0.25", len(set(labels))


@pytest.mark.slow
@pytest.mark.parametrize("write", [write_images, write_texts])
def test_training_ends_with_one_report(write, tmp_path):
    line, classes = write(tmp_path)
    line += " --weights weights --output out --epochs 1 --batch-size 4 --replicas 2"
    script = "from ipukeras.applications.cli import main\nraise SystemExit(main())\n"
    (tmp_path / "script.py").write_text(script)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port, handle = server.getsockname()[1], server.fileno()
        torchrun = [sys.executable, "-c", FIRST_NODE.format(port=port, handle=handle)]
        options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
        subprocess.run(
            [*torchrun, *options, "script.py", *line.split()],
            cwd=tmp_path,
            env=ENVIRONMENT | process_groups.loopback_settings(),
            pass_fds=[handle],
            timeout=300,
            check=True,
        )
    (report,) = tmp_path.glob("out/report*")
    assert len(pd.read_csv(report / "classes.csv")) == classes
