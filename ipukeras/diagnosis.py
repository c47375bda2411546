"""Turns a failed batch into an error that names the likely cause."""

import contextlib
import math
import re
import traceback
from collections.abc import Callable
from typing import NoReturn

from torch import Tensor, nn

from ipukeras.compiler_core import Report, Rows, trees
from ipukeras.data import Batch

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_ADVICE = {
    r"^Target \d+ is out of bounds": (
        "There are more classes than outputs. In from_pretrained, num_labels sets those."
    ),
    "no padding token is defined": (
        "Set the module's config.pad_token_id, for example to the tokenizer's eos_token_id."
    ),
    r"specify (exactly one of|either) (decoder_)?input_ids": (
        "To predict, an encoder-decoder model needs each row's completion too. For text from a "
        "prompt alone, call generate."
    ),
}


class NonFiniteError(FloatingPointError, RuntimeError):
    """An update's loss or gradients were NaN or infinite. It was not applied."""


def _bad_row(batch: Batch) -> tuple[int, str] | None:
    """Returns the first row that is not finite, and a sentence's end that says how."""
    for name, part in zip(("x", "y", "sample_weight"), batch, strict=True):
        for tensor in map(Tensor.to_dense, trees.flatten(part)[0]):
            if tensor.is_floating_point() and tensor.ndim and not tensor.isfinite().all():
                place = (~tensor.isfinite()).nonzero()[0].tolist()
                value = str(tensor[tuple(place)].item()).replace("nan", "NaN")
                return place[0], f"holds {value} in {name}; fill or drop it."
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
        row, fault = found
        origin = locate(row)
        where = f"Row {row} of this batch" if origin is None else f"Row {origin} of the data"
        cause = f"{where} {fault}"
    else:
        cause = "The batch has no NaN or infinity. Try a lower learning rate, or clip_norm."
        if report.loss_scale != 1 and not skips:
            cause += " If the fixed loss scale overflows, use loss_scaling='auto'."
    return NonFiniteError(
        f"Non-finite update in {place}: {what}. {cause} "
        "The weights are those of the last good update."
    )


def require_finite_rows(place: str, loss: float, batch: Batch) -> None:
    """Where a score is NaN because of the data, no later epoch could mend it."""
    if not math.isfinite(loss) and (found := _bad_row(batch)):
        row, fault = found
        raise NonFiniteError(f"The loss of {place} is {loss}: its row {row} {fault}")


def _layout_hint(module: nn.Module, inputs: list[Tensor], message: str) -> str | None:
    layer = next((m for m in module.modules() if isinstance(m, _CONVOLUTIONS)), None)
    for tensor in inputs if layer is not None and "channels" in message else ():
        assert layer is not None
        shape, wanted, axes = tuple(tensor.shape), layer.in_channels, len(layer.kernel_size) + 2
        if tensor.ndim == axes and shape[-1] == wanted != shape[1]:
            return (
                f"x has shape {shape}, which looks channels-last. PyTorch wants channels first: "
                f"use x.transpose{(0, axes - 1, *range(1, axes - 1))}, or x.permute for a tensor."
            )
        if tensor.ndim == axes - 1 and wanted == 1:
            return f"x has shape {shape}, with no channel axis. Add one: x[:, None]."
    if "shapes cannot be multiplied" in message and [tensor.ndim for tensor in inputs] == [1]:
        return "x has no axis of features. For a single feature, add one: x[:, None]."
    return None


def _type_hint(inputs: list[Tensor], message: str) -> str | None:
    if not inputs:
        return None
    if "'indices'" in message and "scalar types" in message:
        found = ", ".join(sorted({str(tensor.dtype) for tensor in inputs}))
        return f"An embedding needs int64 or int32 ids, but x is {found}. Convert it."
    if "type" in message and not any(t.is_floating_point() or t.is_complex() for t in inputs):
        return f"x is {inputs[0].dtype}, and is passed on as such. If it is not ids, make it float."
    return None


def _rows_hint(rows: Rows) -> str:
    first = rows[0]
    if isinstance(first, str):
        return f"x holds text such as {first[:40]!r}. Tokenise it, or drop that column."
    if hasattr(first, "getbands"):
        return "x holds PIL images. Give the data set a transform, such as ToTensor()."
    if not isinstance(first, Tensor):
        return f"x holds {type(first).__name__} objects, which are passed on as a list."
    if len({getattr(row, "shape", None) for row in rows}) > 1:
        return (
            "The rows of x differ in shape, so they are passed on as a list. Pad or resize them, "
            "or pass collate_fn."
        )
    return "x is a list of rows, and is passed on as one. Join them with np.stack or torch.stack."


def _call_hint(batch: Batch) -> str:
    if isinstance(batch.x, dict):
        return (
            f"A dict x is passed as keywords, here {list(batch.x)}. Drop the keys that forward "
            "does not take, or pass (x,) to hand it the dict itself."
        )
    count = len(batch.x) if type(batch.x) in (tuple, list) else 1
    return (
        f"x is passed as {count} argument{'s' * (count != 1)}: one for each item of a tuple or "
        "list, so rows must be stacked. With loss=None, y is passed too."
    )


def _note(module: nn.Module, batch: Batch, error: Exception) -> str | None:
    message = str(error)
    if "more than 1 value per channel" in message:
        return (
            f"Batch norm cannot train on a single row, and this batch has {batch.rows}. Choose a "
            "batch_size and micro_batch_size that leave none alone, or give a loader drop_last."
        )
    sizes = sorted({m.num_embeddings for m in module.modules() if isinstance(m, nn.Embedding)})
    if sizes and message == "index out of range in self":
        return (
            f"An id or position is negative or too large: the embeddings have {sizes} rows. "
            "Check the vocabulary, and the length of the sequences."
        )
    if advice := next((each for sign, each in _ADVICE.items() if re.search(sign, message)), None):
        return advice
    if isinstance(error, TypeError) and "forward()" in message:
        return _call_hint(batch)
    lists = [leaf for leaf in trees.leaves(batch.x) if isinstance(leaf, Rows) and leaf]
    is_about_list = "Rows" in message or "list indices" in message
    return _rows_hint(lists[0]) if lists and is_about_list else None


def explain(error: Exception, module: nn.Module, place: str, batch: Batch) -> NoReturn:
    """Raises `error` with its place, and with its cause if that is a wrong kind of input."""
    if type(error) is RuntimeError:  # torch's
        given = trees.flatten(batch.x)[0], str(error)
        if hint := _layout_hint(module, *given) or _type_hint(*given):
            raise ValueError(f"{hint} ({str(error).splitlines()[0]})") from error
    if not isinstance(error, NonFiniteError):  # which names its place itself
        if note := _note(module, batch, error):
            error.add_note(note)
        error.add_note(f"Raised in {place}.")
    raise error


def cut_cycles(error: BaseException) -> None:
    """Empties the finished frames that hold `error` itself, as those that raise it again do.

    Its traceback would else be a cycle, and keep the data, its workers and the model alive.
    """
    for frame, _ in list(traceback.walk_tb(error.__traceback__))[1:]:
        if any(value is error for value in frame.f_locals.values()):
            with contextlib.suppress(RuntimeError):  # it is still running, in another thread
                frame.clear()
                _ = frame.f_locals  # before Python 3.13 a copy, which this renews
