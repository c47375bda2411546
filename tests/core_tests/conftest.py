"""Inductor takes many seconds for each graph, so most tests interpret the graph instead."""

import pytest
import torch

from ipukeras.compiler_core import machine, passes, program, torch_private
from ipukeras.compiler_core.code import Code


class Interpreted(Code):
    def __init__(self, graph):
        self.graph = graph

    def __call__(self, inputs):
        with torch.no_grad():
            return torch.fx.Interpreter(self.graph).run(*inputs)


class Finished(BaseException):
    pass


def after_passes(build):
    def run_and_stop(graph):
        passes.run(graph, build._kernels)
        raise Finished(graph)

    captured = build.captured
    passes.aliases.relax_views(captured.graph)
    with pytest.raises(Finished) as stop:
        torch_private.generate_code(
            captured.graph,
            captured.examples,
            run_and_stop,
            program._OPTIONS,
            passes.decompositions(build.device),
        )
    return stop.value.args[0]


def interpret(monkeypatch, graph_of):
    graphs = []

    def finish(build):
        graphs.append(graph_of(build))
        return program.Program(Interpreted(graphs[-1]), build.captured, build.device)

    monkeypatch.setattr(program.Build, "finish", finish)
    return graphs


@pytest.fixture
def captures(monkeypatch):
    """Runs graphs as they were captured, and lists them."""
    return interpret(monkeypatch, lambda build: build.captured.graph)


@pytest.fixture
def rewrites(monkeypatch):
    """Runs graphs as our passes leave them, and lists them."""
    return interpret(monkeypatch, after_passes)


@pytest.fixture
def unusual_kernels(monkeypatch):
    """Tries the kernels however small the tensors are, and lets the last one win."""
    for chooser in (passes.convolutions, passes.products):
        monkeypatch.setattr(chooser, "_LEAST_PRODUCTS", 0)
    monkeypatch.setattr(
        machine, "_measured", lambda _, trials: len([run() for run in trials()]) - 1
    )
