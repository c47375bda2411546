"""Turns a failed batch into an error that names the likely cause."""

import math
from collections.abc import Callable
from typing import NoReturn

from torch import nn

from ipukeras.compiler_core import Report, trees
from ipukeras.data import Batch


class NonFiniteError(FloatingPointError, RuntimeError):
    """An update's loss or gradients were NaN or infinite. It was not applied."""


def _bad_row(batch: Batch) -> tuple[str, int, float] | None:
    for name, part in zip(("x", "y", "sample_weight"), batch, strict=True):
        for tensor in trees.flatten(part)[0]:
            if tensor.is_floating_point() and tensor.ndim and not tensor.isfinite().all():
                place = (~tensor.isfinite()).nonzero()[0].tolist()
                return name, place[0], tensor[tuple(place)].item()
    return None


def non_finite_error(
    place: str, report: Report, batch: Batch, locate: Callable[[int], int | None], skips: int = 0
) -> NonFiniteError:
    what = (
        "the gradients are not finite"
        if math.isfinite(report.loss)
        else f"the loss is {report.loss}"
    )
    if skips:
        what += (
            f", and {skips} updates in a row were skipped, down to loss scale {report.loss_scale:g}"
        )
    if found := _bad_row(batch):
        name, row, value = found
        origin = locate(row)
        where = f"Row {row} of this batch" if origin is None else f"Row {origin} of the data"
        cause = f"{where} holds {'NaN' if math.isnan(value) else value} in {name}; fill or drop it."
    else:
        cause = "The batch has no NaN or infinity. Try a lower learning rate, or clip_norm."
        if report.loss_scale != 1 and not skips:
            cause += " If the fixed loss scale overflows, use loss_scaling='auto'."
    return NonFiniteError(
        f"Non-finite update in {place}: {what}. {cause} "
        "The weights are those of the last good update."
    )


def _input_hint(module: nn.Module, batch: Batch, error: Exception) -> str | None:
    inputs = trees.flatten(batch.x)[0]
    convolution = next((m for m in module.modules() if isinstance(m, nn.Conv2d)), None)
    for tensor in inputs if convolution is not None and "channels" in str(error) else ():
        assert convolution is not None
        shape, wanted = tuple(tensor.shape), convolution.in_channels
        if tensor.ndim == 4 and shape[3] == wanted != shape[1]:
            return (
                f"The images have shape {shape}, which looks channels-last (NHWC). PyTorch wants "
                "channels first (NCHW): use x.transpose(0, 3, 1, 2), or x.permute for a tensor."
            )
        if tensor.ndim == 3 and wanted == 1:
            return f"The images have shape {shape}, with no channel axis. Add one: x[:, None]."
    if "type" in str(error) and inputs and not any(t.is_floating_point() for t in inputs):
        return f"x is {inputs[0].dtype}, and is passed on as such. If it is not ids, make it float."
    return None


def explain(error: Exception, module: nn.Module, place: str, batch: Batch) -> NoReturn:
    """Raises `error` with its place, or with its cause if that is a wrong kind of input."""
    is_from_torch = type(error) is RuntimeError
    if is_from_torch and (hint := _input_hint(module, batch, error)):
        raise ValueError(f"{hint} ({str(error).splitlines()[0]})") from error
    error.add_note(f"Raised in {place}.")
    raise error
