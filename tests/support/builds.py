"""Inductor takes many seconds for each graph, so most tests interpret the graph instead."""

import contextlib

import pytest
import torch

from ipukeras.compiler_core.introspection import rng
from ipukeras.compiler_core.jit import cost, passes
from ipukeras.compiler_core.jit.build import _OPTIONS, Build, Program
from ipukeras.compiler_core.jit.executables import Code
from ipukeras.compiler_core.kernels import (
    activations,
    attention,
    channels_last,
    convolutions,
    eager,
    fused,
    products,
    recurrent,
    selection,
)
from ipukeras.compiler_core.padding import attempt, row_attention
from ipukeras.compiler_core.utils import torch_private


class Interpreted(Code):
    def __init__(self, graph, runs):
        self.graph, self.runs = graph, runs

    def __call__(self, inputs):
        self.runs.append(self.graph)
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
            _OPTIONS,
            passes.decompositions(build.device),
        )
    return stop.value.args[0]


def interpret(monkeypatch, graph_of, runs=None):
    """Returns a list that gets each graph as it is built. `runs` gets it at each call."""
    graphs, runs = [], [] if runs is None else runs

    def finish(build):
        graphs.append(graph_of(build))
        return Program(Interpreted(graphs[-1], runs), build.captured, build.device)

    monkeypatch.setattr(Build, "finish", finish)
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
    """Takes one of our kernels wherever it applies, however small the tensors are."""

    def ours(geometry, images, filters, dtype, is_backward):
        if dtype is torch.float32:
            has_tiles = convolutions.suits_tiles(geometry, filters) and max(images[1:3]) > 1
            return 4 if has_tiles else convolutions._DIRECT
        suits = dtype is torch.bfloat16 and not geometry.is_transposed
        unfolds = suits and convolutions.unfolded.applies(images, filters, geometry.pairs)
        return convolutions._UNFOLDED if unfolds else convolutions._TORCH

    monkeypatch.setattr(convolutions, "choose", ours)
    monkeypatch.setattr(fused, "layout_of", fused.layout_of.__wrapped__)
    monkeypatch.setattr(convolutions, "native_layout", convolutions.native_layout.__wrapped__)
    monkeypatch.setattr(convolutions, "_LEAST_CHANNELS", 0)
    monkeypatch.setattr(products, "_LEAST_PRODUCTS", 0)
    traits = selection._traits() | {"slow BLAS": True}
    monkeypatch.setattr(selection, "_traits", lambda: traits)


def make_compiling_pay(monkeypatch):
    """Under "auto", a step is compiled or captured as soon as its work has been counted."""
    monkeypatch.setattr(cost, "seconds_to_capture", lambda layers: 0)
    monkeypatch.setattr(cost, "seconds_to_build", lambda size: 0)
    monkeypatch.setattr(cost, "seconds_to_guard", lambda layers: 0)
    monkeypatch.setattr(cost, "seconds_to_record", lambda host_seconds: 0)


@pytest.fixture
def always_pays(monkeypatch):
    make_compiling_pay(monkeypatch)


@pytest.fixture
def torchs_dropout(monkeypatch):
    """Runs that version 1 recorded drew their eager masks from torch's generator."""
    monkeypatch.setattr(rng, "_eager_kernels", lambda: [contextlib.nullcontext])


@pytest.fixture
def every_shortcut(monkeypatch, unusual_kernels):
    """However small the model is."""
    monkeypatch.setattr(eager, "_LEAST_WEIGHTS", 0)
    monkeypatch.setattr(eager.eager_images, "_LEAST_IN_TABLE", 0)
    monkeypatch.setattr(channels_last, "_LEAST_PRODUCTS", 0)
    monkeypatch.setattr(attempt, "_LEAST_PRODUCTS", 0)
    monkeypatch.setattr(row_attention, "_LEAST_PRODUCTS", 0)
    monkeypatch.setattr(activations, "_LEAST_VALUES", 1)
    monkeypatch.setattr(attention, "_LEAST_PRODUCTS", 0)
    monkeypatch.setattr(recurrent, "_LEAST_PRODUCTS", 0)
    monkeypatch.setattr(recurrent, "_PRODUCTS_A_THREAD", 1)
    monkeypatch.setattr(products, "_LARGE", 2000)
