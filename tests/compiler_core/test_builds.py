"""An accident during a build is no fact about the machine."""

import copy
import errno
import os
import shutil
import subprocess
import tempfile

import pytest
import torch

from ipukeras.compiler_core.jit.build import Build
from ipukeras.compiler_core.kernels import builds, cache, native
from ipukeras.compiler_core.utils import log, torch_private
from ipukeras.compiler_core.utils.errors import CompileError
from tests.support.training import assert_same, compiled, fit, mlp, notices, table

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
ACCIDENTS = [
    "kill -KILL $$",
    "exit 130",
    "echo 'g++: fatal error: Killed signal terminated program cc1plus'; exit 1",
    "echo 'error writing to a.s: No space left on device'; exit 1",
    "echo 'virtual memory exhausted: Cannot allocate memory'; exit 1",
]


@pytest.fixture(autouse=True)
def compiler(tmp_path, monkeypatch):
    """Returns a function that puts shell commands before g++, in a launcher like ccache."""
    monkeypatch.setenv("IPUKERAS_CACHE_DIR", str(tmp_path / "cache"))
    for owner, name, empty in (native, "_libraries", {}), (native, "_cut_short", set()):
        monkeypatch.setattr(owner, name, empty)
    monkeypatch.setattr(log, "_said", set())

    def wrap(commands):
        (tmp_path / "launcher").write_text(f'cd {tmp_path}\n{commands}\nexec "$@"\n')
        monkeypatch.setenv("CXX", f"sh {tmp_path}/launcher g++")

    return wrap


@pytest.mark.parametrize("accident", ACCIDENTS)
def test_a_kernel_whose_build_is_cut_short_is_built_at_once(accident, compiler):
    compiler(f"if mkdir once 2>/dev/null; then {accident}; fi")
    with notices() as said:
        assert native.library("repeat")
    assert said == []


@pytest.mark.parametrize(("failure", "passes"), [(ACCIDENTS[3], True), ("exit 1", False)])
def test_a_lasting_failure_is_said_once_and_only_a_finished_one_is_kept(failure, passes, compiler):
    compiler(failure)
    with notices() as said:
        assert not (native.library("repeat") or native.library("hashing"))
    assert len(said) == 1 and "g++" in said[0]
    compiler("")
    fit(compiled(mlp()), *table())
    assert bool(native.library("repeat")) == passes


def test_a_full_temporary_folder_is_passed_over(compiler, tmp_path):
    compiler(f'case "$TMPDIR" in {tmp_path}/cache/*) ;; *) {ACCIDENTS[3]};; esac')
    assert native.library("repeat")


def test_so_is_one_that_runs_no_code(monkeypatch, tmp_path):
    monkeypatch.setattr(builds, "_suits", lambda place: str(place) != tempfile.gettempdir())
    assert builds.in_scratch_folder(lambda folder: folder.parent) == tmp_path / "cache"


@pytest.mark.parametrize("name", ["IPUKERAS_CACHE_DIR", "XDG_CACHE_HOME"])
@pytest.mark.parametrize("home", ["~", "$HOME"])
def test_the_caches_folder_is_expanded(name, home, tmp_path, monkeypatch, in_own_folder):
    monkeypatch.delenv("IPUKERAS_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(name, f"{home}/code")
    cache.Entry(b"key").write(b"code")
    assert os.listdir(tmp_path) == ["code"]


@pytest.mark.parametrize(
    ("cause", "is_final"),
    [
        (subprocess.CalledProcessError(-2, "g++", b""), False),
        (OSError(errno.ENOSPC, "full"), False),
        (MemoryError(), False),
        (subprocess.CalledProcessError(1, "g++", b"error: 'signal' was not declared"), True),
        (NotImplementedError("no lowering for scipy.signal"), True),
    ],
    ids=repr,
)
def test_only_a_finished_build_keeps_the_step_eager(cause, is_final, captures, always_pays):
    def fail(build):
        raise CompileError("the build failed") from cause

    model = compiled(mlp(), jit_compile="auto")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Build, "finish", fail)
        fit(model, *table(), epochs=9)
    fit(model, *table(), epochs=9)
    assert bool(captures) != is_final


@pytest.mark.slow
def test_inductor_starts_again_after_a_signal(compiler, monkeypatch, tmp_path):
    compiler('case "$*" in *main.cpp*) mkdir once 2>/dev/null && kill -TERM $$;; esac')
    (tmp_path / "g++").write_text(f'#!/bin/sh\nexec {os.environ["CXX"]} "$@"\n')
    (tmp_path / "g++").chmod(0o755)
    with (
        torch_private.tracing_alone(),
        torch._inductor.config.patch({"cpp.cxx": (None, str(tmp_path / "g++"))}),
    ):
        module, rows = mlp(), table()
        models = [compiled(copy.deepcopy(module), jit_compile=jit) for jit in (True, False)]
        for model in models:
            fit(model, *rows)
    assert (tmp_path / "once").exists()
    assert_same(models[0].module, models[1].module, 1e-4)


def test_a_torch_that_was_built_from_source_compiles(monkeypatch, captures):
    release = ".".join(torch.__version__.split(".")[:2])
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(f"{release}.0a0+1a2b.nv26"))
    fit(compiled(mlp(), jit_compile=True), *table())
    assert captures
