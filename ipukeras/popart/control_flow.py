"""These functions run `If`, `Loop` and `Scan`. A body maps a list of tensors to another.

While a session is made, whatever depends on its inputs is on the meta device, and has no value.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Body = Callable[[Sequence[Tensor]], list[Tensor]]
# Exporters write a huge count for "no limit", and no shape may be built from that.
MOST_STACKED_TURNS = 2**20


def _unknown(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.to("meta") for tensor in tensors]


def branch(condition: Tensor, *, then_branch: Body, else_branch: Body) -> list[Tensor]:
    if not condition.is_meta:
        return (then_branch if condition else else_branch)([])
    first, second = then_branch([]), else_branch([])
    if [each.shape for each in first] != [each.shape for each in second]:
        raise ValueError("its branches give different shapes, and the data decides between them")
    return _unknown(first)


def loop(most: Tensor | None, goes_on: Tensor | None, *carried: Tensor, body: Body) -> list[Tensor]:
    """The count of turns may depend on the data, unless it is the length of an output."""
    state, turns = list(carried), list[list[Tensor]]()
    has_condition = goes_on is not None
    flag = torch.tensor(True, device="cpu") if goes_on is None else goes_on
    depends_on_data = most is not None and most.is_meta
    while depends_on_data or most is None or len(turns) < most:
        depends_on_data = depends_on_data or (has_condition and flag.is_meta)
        if has_condition and not (flag.is_meta or flag):
            break
        shapes = [each.shape for each in state]
        flag, *results = body([torch.tensor(len(turns), device="cpu"), flag, *state])
        state = results[: len(state)]
        turns.append(results[len(state) :])
        if depends_on_data:
            has_no_limit = most is None or most.is_meta or most > MOST_STACKED_TURNS
            if (turns[0] and has_no_limit) or [each.shape for each in state] != shapes:
                raise ValueError(
                    "the shapes that it gives depend on how often the data lets it turn"
                )
            stacks = [each.expand(int(most or 0), *each.shape) for each in turns[0]]
            return _unknown([*state, *stacks])
    return [*state, *map(_stacked, zip(*turns, strict=True))]


def _stacked(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    device = next((each.device for each in tensors if not each.is_cpu), "cpu")
    return torch.stack([each.to(device) for each in tensors], axis)


def _ways(count: int, axes: Sequence[int], directions: Sequence[int]) -> list[tuple[int, int]]:
    """Returns the axis of each scanned tensor, and its step: 1 forwards or -1 backwards."""
    steps = [-1 if backwards else 1 for backwards in directions or [0] * count]
    return list(zip(axes or [0] * count, steps, strict=True))


def scan(
    *tensors: Tensor,
    opset: int,
    body: Body,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Tensor]:
    def run(given: Sequence[Tensor]) -> list[Tensor]:
        state, scanned = list(given[:-num_scan_inputs]), given[-num_scan_inputs:]
        ways = _ways(len(scanned), scan_input_axes, directions or scan_input_directions)
        inputs = [x.unbind(axis)[::step] for x, (axis, step) in zip(scanned, ways, strict=True)]
        turns = []
        for items in zip(*inputs, strict=True):
            results = body([*state, *items])
            state = results[: len(state)]
            turns.append(results[len(state) :])
        ways = _ways(len(turns[0]), scan_output_axes, scan_output_directions)
        outputs = zip(zip(*turns, strict=True), ways, strict=True)
        return [*state, *(_stacked(found[::step], axis) for found, (axis, step) in outputs)]

    if opset >= 9:
        return run(tensors)
    if tensors[0] is not None:
        raise ValueError("sequence_lens is not supported")
    rows = map(run, zip(*tensors[1:], strict=True))  # opset 8 has a batch axis
    return list(map(_stacked, zip(*rows, strict=True)))


OPERATORS: dict[str, Callable[..., list[Tensor]]] = {"If": branch, "Loop": loop, "Scan": scan}
