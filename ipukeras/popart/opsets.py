"""`builder.aiOnnx` and `builder.aiGraphcore` have one method for each operator."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.defs import OpSchema

from ipukeras.popart.dataflow import element_type
from ipukeras.popart.errors import did_you_mean, popart_exception, positive_count
from ipukeras.popart.files import to_proto
from ipukeras.popart.operators import GRAPHCORE, ONNX_OPERATORS
from ipukeras.popart.options import ReductionType

METHOD_NAMES = {name.lower(): name for name in ONNX_OPERATORS} | {
    f"logical_{name.lower()}": name for name in ("And", "Not", "Or")
}
REDUCTIONS = {
    ReductionType.Sum: "Sum",
    ReductionType.Mean: "Mean",
    ReductionType.NoReduction: "None",
}
AddNode = Callable[..., list[str]]  # the builder's `_add_node`


class OnnxOpset:
    """Offers ONNX's operators in lower case, such as `conv([x, w], pads=[1, 1, 1, 1])`.

    After the list of ids come, by position or name: `num_outputs`, where the operator can have
    several (it then returns a list); the required attributes; the others, in alphabetical order;
    and `debugContext`.
    """

    def __init__(self, add_node: AddNode, version: int) -> None:
        self._add_node, self._version = add_node, version

    def __dir__(self) -> list[str]:
        return sorted(METHOD_NAMES)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method not in METHOD_NAMES:
            raise AttributeError(
                f"aiOnnx.{method} is not a supported operator. {did_you_mean(method, METHOD_NAMES)}"
            )
        if not onnx.defs.has(METHOD_NAMES[method], self._version):
            raise AttributeError(
                f"aiOnnx.{method} is newer than this builder's opset {self._version}; use "
                "Builder(opsets={'ai.onnx': 20})."
            )
        return functools.partial(
            self._add, onnx.defs.get_schema(METHOD_NAMES[method], self._version)
        )

    def constant(self, value: np.ndarray, debugContext: str = "") -> str:
        attributes = {"value": to_proto("", np.asarray(value))}
        return self._add_node("", "Constant", [], attributes, debugContext)[0]

    def _add(self, schema: OpSchema, args: Sequence[str], *positional: Any, **named: Any) -> Any:
        required = sorted(name for name, spec in schema.attributes.items() if spec.required)
        optional = sorted(schema.attributes.keys() - {*required, "auto_pad", "num_outputs"})
        several = schema.max_output > 1
        order = [*["num_outputs"] * several, *required, *optional, "debugContext"]
        if len(positional) > len(order) or named.keys() & order[: len(positional)]:
            raise TypeError(f"{schema.name.lower()} takes a list of ids, then {order}, once each.")
        given = dict(zip(order, positional, strict=False)) | named
        context = given.pop("debugContext", "")
        outputs = positive_count("num_outputs", given.pop("num_outputs", 1)) if several else 1
        if "num_outputs" in schema.attributes and len(args) == 1:
            given["num_outputs"] = outputs
        if isinstance(given.get("to"), str):
            given["to"] = element_type(given["to"])[0]
        attributes = {}
        for name, value in given.items():
            if name not in schema.attributes:
                raise TypeError(
                    f"{schema.name.lower()} has no attribute {name!r} in opset {self._version}. "
                    f"{did_you_mean(name, order)}"
                )
            if value is not None and (converted := _attribute(schema, name, value)) != []:
                attributes[name] = converted
        ids = self._add_node("", schema.name, args, attributes, context, outputs)
        return ids if several else ids[0]


def _attribute(schema: OpSchema, name: str, value: Any) -> Any:
    kind = schema.attributes[name].type
    if kind == OpSchema.AttrType.TENSOR:
        return to_proto("", np.asarray(value))
    if kind == OpSchema.AttrType.FLOAT and isinstance(value, int):
        return float(value)
    return np.asarray(value).tolist()


class GraphcoreOpset:
    """Offers Graphcore's own operators. Each takes a list of ids first."""

    def __init__(self, add_node: AddNode) -> None:
        self._add_node = add_node

    def _add(self, operator: str, args: Sequence[str], context: str, **attributes: Any) -> str:
        if "reduction" in attributes:
            if attributes["reduction"] not in REDUCTIONS:
                raise popart_exception(
                    f"reduction={attributes['reduction']!r} must be a popart.ReductionType."
                )
            attributes["reduction"] = REDUCTIONS[attributes["reduction"]]
        return self._add_node(GRAPHCORE, operator, args, attributes, context)[0]

    def identityloss(
        self,
        args: Sequence[str],
        reduction: ReductionType = ReductionType.Mean,
        debugContext: str = "",
    ) -> str:
        return self._add("IdentityLoss", args, debugContext, reduction=reduction)

    def l1loss(
        self,
        args: Sequence[str],
        lambda_: float,
        reduction: ReductionType = ReductionType.Mean,
        debugContext: str = "",
    ) -> str:
        scale = {"lambda": float(lambda_)}
        return self._add("L1", args, debugContext, reduction=reduction, **scale)

    def nllloss(
        self,
        args: Sequence[str],
        reduction: ReductionType = ReductionType.Mean,
        ignoreIndex: int | None = None,
        inputIsLogProbability: bool = False,
        debugContext: str = "",
    ) -> str:
        """Takes [probabilities, labels], with the classes on the last axis."""
        return self._add(
            "Nll",
            args,
            debugContext,
            reduction=reduction,
            ignoreIndex=ignoreIndex,
            inputIsLogProbability=int(inputIsLogProbability),
        )

    def detach(self, args: Sequence[str], debugContext: str = "") -> str:
        return self._add("Detach", args, debugContext)

    def gelu(self, args: Sequence[str], debugContext: str = "") -> str:
        """Adds a GELU in the tanh approximation."""
        return self._add("Gelu", args, debugContext)

    def scale(self, args: Sequence[str], scale: float, debugContext: str = "") -> str:
        return self._add("Scale", args, debugContext, scale=float(scale))

    def groupnormalization(
        self, args: Sequence[str], num_groups: int, epsilon: float = 1e-5, debugContext: str = ""
    ) -> list[str]:
        """Returns the result, the groups' means and their inverse standard deviations."""
        attributes = {"num_groups": num_groups, "epsilon": float(epsilon)}
        return self._add_node(
            GRAPHCORE, "GroupNormalization", args, attributes, debugContext, outputs=3
        )
