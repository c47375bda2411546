"""Which environments mean a group of ranks, and what a rank does if the others never come."""

import logging
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ipukeras.compiler_core import Launch, WorkerLost
from ipukeras.compiler_core.distributed import launch

TORCHRUN = {"RANK": 1, "WORLD_SIZE": 4, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}
SRUN = {"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 4, "SLURM_STEP_NODELIST": "gpu[07-08,11],big"}
PTY = SRUN | {"SLURM_PTY_PORT": 1, "SLURM_TASK_PID": os.getppid()}


@pytest.fixture
def under(monkeypatch):
    def find(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        return Launch.find()

    return find


@pytest.mark.parametrize(
    ("variables", "has_terminal", "rank"),
    [
        pytest.param(SRUN, False, 0, id="srun"),
        pytest.param(PTY, True, None, id="a shell of srun --pty"),
        pytest.param(PTY, False, 0, id="srun within that shell"),
        pytest.param(PTY | {"SLURM_PROCID": 3}, False, 3, id="a later task of that"),
        pytest.param(PTY | TORCHRUN, True, 1, id="torchrun within that shell"),
        pytest.param(PTY | {"SLURM_TASK_PID": "own"}, True, 0, id="srun --pty python"),
        pytest.param(SRUN | {"SLURM_STEP_ID": 4294967290}, False, None, id="a shell of salloc"),
        pytest.param(TORCHRUN | {"WORLD_SIZE": ""}, False, None, id="an empty variable"),
    ],
)
def test_only_a_script_that_every_task_runs_is_a_rank(
    variables, has_terminal, rank, under, monkeypatch
):
    monkeypatch.setattr(launch, "_has_terminal", lambda: has_terminal)
    found = under({k: os.getpid() if v == "own" else v for k, v in variables.items()})
    assert (found and found.rank) == rank


def test_a_prompt_or_a_notebook_under_slurm_runs_alone(under, monkeypatch):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    assert under(SRUN) is None


def test_the_tasks_of_srun_meet_on_its_first_node(under):
    assert under(SRUN).address()[0] == "gpu07"


@pytest.mark.parametrize("wrong", [{"RANK": 4}, {"RANK": "first"}, {"LOCAL_RANK": "0,1"}], ids=str)
def test_a_variable_that_makes_no_sense_is_named(wrong, under):
    with pytest.raises(ValueError, match=f"^{next(iter(wrong))}="):
        under(TORCHRUN | wrong)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_is_left_alone_says_so_and_gives_up(rank, under, monkeypatch, caplog):
    monkeypatch.setattr(launch, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(logging.getLogger("ipukeras"), "propagate", True)
    server = socket.create_server(("127.0.0.1", 0))
    port = server.getsockname()[1]
    options = {"multi_tenant": True, "master_listen_fd": server.detach()}
    store = torch.distributed.TCPStore("127.0.0.1", port, None, True, **options)
    found = under(TORCHRUN | {"RANK": rank, "MASTER_PORT": store.port, "IPUKERAS_TIMEOUT": 1})
    with pytest.raises(WorkerLost, match="unset WORLD_SIZE"), found.meeting("cpu"):
        pass
    assert f"waiting for the other ranks of WORLD_SIZE=4, at 127.0.0.1:{port}" in caplog.text


def test_ranks_meet_again_in_a_store_that_an_earlier_attempt_has_used():
    store, names = torch.distributed.HashStore(), []
    for _ in range(2):
        with ThreadPoolExecutor(3) as threads:
            (name,) = set(threads.map(lambda rank: Launch(rank, 3, rank).attempt(store), range(3)))
            names.append(name)
    assert names[0] != names[1]
