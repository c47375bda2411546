"""Real models compile. `python -m benchmarks.families` has Inductor build them all."""

import pytest

from benchmarks import families
from tests.compiler_core.jit.test_inductor import needs_compiler


@needs_compiler
@pytest.mark.parametrize("name", ["constants", "llama-lora"])
def test_a_real_build_equals_eager(name):
    assert families.difference(name) < 1e-4


@pytest.mark.parametrize("name", ["bert", "t5", "gpt2", "timm-efficientnet"])
def test_the_captured_graph_equals_eager(name, captures):
    assert families.difference(name) < 1e-4
