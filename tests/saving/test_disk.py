import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ipukeras.compiler_core import disk


def test_writers_of_one_path_take_turns():
    contents = [bytes([number]) * 100_000 for number in range(12)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda content: disk.write_bytes(Path("file"), content), contents))
    assert Path("file").read_bytes() in contents
    assert os.listdir() == ["file"]


def test_a_claim_holds_under_any_name_of_the_file_and_leaves_nothing():
    os.symlink("file", "link")
    with disk.claimed(Path("file")), disk.claimed(Path("other")):
        disk.write_text(Path("file"), "the claimant still writes")
        with pytest.raises(OSError, match="link is in use"), disk.claimed(Path("link")):
            pass
    assert sorted(os.listdir()) == ["file", "link"]


def die_while_writing():
    with disk.claimed(Path("file")), disk.replacing(Path("file")):
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_writer_is_in_no_ones_way():
    writer = multiprocessing.get_context("fork").Process(target=die_while_writing)
    writer.start()
    writer.join()
    assert len(os.listdir()) == 3
    with disk.claimed(Path("file")):
        disk.write_text(Path("file"), "new")
    assert os.listdir() == ["file"]


def test_only_text_is_kept_from_being_a_formula():
    assert [disk.csv_cell(each) for each in (-1, "-1+A1", "a=b")] == ["-1", "'-1+A1", "a=b"]
