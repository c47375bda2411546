"""The node tests that come with the onnx package."""

import functools
import warnings

import onnx
import pytest

from ipukeras.popart import files

OLD = {
    s.name
    for s in onnx.defs.get_all_schemas_with_history()
    if not s.domain and s.since_version <= 11
}
FLOAT, PLAIN = onnx.TensorProto.FLOAT, {1, 6, 7, 9}  # float32, with integers and flags beside it


@functools.cache
def node_tests():
    """Those on float32 tensors whose operators all exist in opset 11."""
    from onnx.backend.test import loader

    pytest.importorskip("onnx", minversion="1.24")  # older suites expect some wrong results
    with warnings.catch_warnings(action="ignore"):
        cases = loader.load_model_tests(kind="node")
    found = []
    for case in cases:
        graph = case.model.graph
        types = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
        is_old = all(not node.domain and node.op_type in OLD for node in files.all_nodes(graph))
        if is_old and FLOAT in types and types <= PLAIN and "_expanded" not in case.name:
            found.append(case)
    return found
