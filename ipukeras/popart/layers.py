"""These operators are the layers of networks: convolution, pooling, norms, dropout and losses.

See `operators.py` for how a function's signature maps to an ONNX node.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Ints = Sequence[int]


def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = a.T if transA else a, b.T if transB else b
    return a @ b * alpha if c is None else torch.addmm(c, a, b, alpha=alpha, beta=beta)


def padded(x: Tensor, before: Ints, after: Ints, value: float = 0.0) -> Tensor:
    """Pads the last axes; torch lists them from the last one backwards."""
    sides = [side for pair in zip(before[::-1], after[::-1], strict=True) for side in pair]
    return F.pad(x, sides, value=value) if any(sides) else x


class Window:
    """Describes a sliding window, with ONNX's defaults and automatic padding worked out.

    An operator's `**sliding` stands for these keywords.
    """

    def __init__(
        self,
        x: Tensor,
        *,
        kernel_shape: Ints,
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
        dilations: Ints = (),
        pads: Ints = (),
        strides: Ints = (),
    ) -> None:
        self.rank = rank = x.ndim - 2
        if rank not in (1, 2, 3):
            raise ValueError(f"it takes 1 to 3 spatial axes, not {rank}")
        self.sizes, self.kernel, self._ceil_mode = x.shape[2:], list(kernel_shape), ceil_mode
        self.strides, self.dilations = list(strides or [1] * rank), list(dilations or [1] * rank)
        self.spans = [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]
        pads = list(pads or [0] * 2 * rank)
        self.before, self.after = pads[:rank], pads[rank:]
        if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
            totals = [
                max(0, (math.ceil(size / stride) - 1) * stride + span - size)
                for size, stride, span in zip(self.sizes, self.strides, self.spans, strict=True)
            ]
            halves = [total // 2 for total in totals], [total - total // 2 for total in totals]
            self.before, self.after = halves if auto_pad == "SAME_UPPER" else halves[::-1]
        elif auto_pad not in ("NOTSET", "VALID"):
            raise ValueError(f"auto_pad={auto_pad!r} is not one of ONNX's")

    def overhang(self) -> list[int]:
        """Returns how far past the padding the last window reaches, if it starts before that."""
        result = []
        for axis, (size, stride) in enumerate(zip(self.sizes, self.strides, strict=True)):
            room = self.before[axis] + size + self.after[axis] - self.spans[axis]
            last_start = math.ceil(room / stride) * stride
            counts = self._ceil_mode and last_start < self.before[axis] + size
            result.append(last_start - room if counts else 0)
        return result


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints = (),
    **sliding: Any,
) -> Tensor:
    if kernel_shape and list(kernel_shape) != list(weight.shape[2:]):
        raise ValueError(f"kernel_shape={kernel_shape} is not the weight's")
    window = Window(x, kernel_shape=weight.shape[2:], **sliding)
    padding = window.before
    if window.before != window.after:
        x, padding = padded(x, window.before, window.after), [0] * window.rank
    convolve = getattr(F, f"conv{window.rank}d")
    return convolve(x, weight, bias, window.strides, padding, window.dilations, group)


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    kernel_shape: Ints = (),  # The weight tells.
    output_padding: Ints = (),
    output_shape: Ints = (),
    **sliding: Any,
) -> Tensor:
    window = Window(x, kernel_shape=weight.shape[2:], **sliding)
    convolve = getattr(F, f"conv_transpose{window.rank}d")
    y = convolve(x, weight, None, window.strides, 0, 0, group, window.dilations)
    extra, before, after = list(output_padding or [0] * window.rank), window.before, window.after
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-window.rank :] or np.multiply(window.sizes, window.strides).tolist()
        totals = [n + more - size for n, more, size in zip(y.shape[2:], extra, wanted, strict=True)]
        halves = [max(total, 0) // 2 for total in totals]
        before, after = halves, [total - half for total, half in zip(totals, halves, strict=True)]
        if auto_pad != "SAME_UPPER" and min(totals) >= 0:
            before, after = after, before
    y = padded(y, [-n for n in before], [more - n for more, n in zip(extra, after, strict=True)])
    return y if bias is None else y + bias.view(-1, *[1] * window.rank)


def max_pool(x: Tensor, *, outputs: int, storage_order: int = 0, **sliding: Any) -> Any:
    window = Window(x, **sliding)
    after = [a + b for a, b in zip(window.after, window.overhang(), strict=True)]
    padding, wide = window.before, x
    is_wide = any(2 * p > k for p, k in zip(padding, window.kernel, strict=True))
    if padding != after or is_wide or outputs > 1:
        wide, padding = padded(x, window.before, after, -math.inf), [0] * window.rank
    pool = getattr(F, f"max_pool{window.rank}d")
    found = pool(wide, window.kernel, window.strides, padding, window.dilations, False, outputs > 1)
    if outputs == 1:
        return found
    axes = list(range(2, x.ndim))[:: -1 if storage_order else 1]
    places = torch.arange(x.numel(), device=x.device).view(x.permute(0, 1, *axes).shape)
    places = padded(places.permute(0, 1, *axes), window.before, after).flatten(2)
    return found[0], places.gather(2, found[1].flatten(2)).view_as(found[1])


def max_unpool(x: Tensor, places: Tensor, *, output_shape: Ints = (), **sliding: Any) -> Tensor:
    window = Window(x, **sliding)
    full = (np.subtract(window.sizes, 1) * window.strides + window.kernel).tolist()
    shape = [*x.shape[:2], *(np.subtract(full, window.before) - window.after).tolist()]
    y = x.new_zeros(math.prod(shape)).scatter(0, places.flatten(), x.flatten()).view(shape)
    return padded(y, [0] * x.ndim, np.subtract(output_shape or shape, shape).tolist())


def _window_means(x: Tensor, window: Window, fill: float) -> Tensor:
    x = padded(x, window.before, window.after, fill)
    x = padded(x, [0] * window.rank, window.overhang())
    if set(window.dilations) == {1}:
        return getattr(F, f"avg_pool{window.rank}d")(x, window.kernel, window.strides)
    weight = x.new_full((x.shape[1], 1, *window.kernel), 1 / math.prod(window.kernel))
    convolve = getattr(F, f"conv{window.rank}d")
    return convolve(x, weight, None, window.strides, 0, window.dilations, x.shape[1])


def average_pool(x: Tensor, *, count_include_pad: int = 0, **sliding: Any) -> Tensor:
    window = Window(x, **sliding)
    means = _window_means(x, window, 0)
    if not any([*window.before, *window.after, *window.overhang()]):
        return means
    return means / _window_means(torch.ones_like(x[:1, :1]), window, count_include_pad)


def lp_pool(x: Tensor, *, p: int = 2, **sliding: Any) -> Tensor:
    window = Window(x, **sliding)
    return (_window_means(x.abs() ** p, window, 0) * math.prod(window.kernel)) ** (1 / p)


def local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    # A window of an even size leans the other way in ONNX.
    return F.local_response_norm(x.flip(1), size, alpha, beta, bias).flip(1)


def mean_variance_norm(x: Tensor, *, axes: Ints = (0, 2, 3)) -> Tensor:
    deviation, mean = torch.std_mean(x, list(axes), correction=0, keepdim=True)
    return (x - mean) / (deviation + 1e-9)


def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    training: bool,
    outputs: int,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> tuple[Tensor, ...]:
    """Returns the result, the new running mean and variance, then the batch's own."""
    if not spatial:
        raise ValueError("spatial=0 is not supported")
    scale, bias = scale.to(mean.dtype), bias.to(mean.dtype)
    if not (training and (training_mode or outputs > 1)):
        y = F.batch_norm(x, mean, variance, scale, bias, eps=epsilon)
        return y, mean, variance, mean, variance
    y = F.batch_norm(x, None, None, scale, bias, training=True, eps=epsilon)
    # ONNX tracks the population variance, where torch tracks the sample variance.
    axes = [0, *range(2, x.ndim)]
    batch_variance, batch_mean = torch.var_mean(x.detach().to(mean.dtype), axes, correction=0)
    running = batch_mean.lerp(mean, momentum), batch_variance.lerp(variance, momentum)
    return y, *running, batch_mean, batch_variance


def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,  # Statistics are always taken in float32 or wider.
) -> Tensor:
    shape = x.shape[axis:]
    if scale.shape == shape and (bias is None or bias.shape == shape):
        return F.layer_norm(x, shape, scale, bias, epsilon)
    y = F.layer_norm(x, shape, eps=epsilon) * scale
    return y if bias is None else y + bias


def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return F.group_norm(x, x.shape[1], scale, bias, epsilon)


def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5
) -> tuple[Tensor, ...]:
    """Returns the result, then each group's mean and inverse standard deviation."""
    variance, mean = torch.var_mean(x.reshape(x.shape[0] * num_groups, -1), 1, correction=0)
    return F.group_norm(x, num_groups, scale, bias, epsilon), mean, (variance + epsilon).rsqrt()


def dropout(
    x: Tensor, *, training: bool, opset: int, ratio: float = 0.5, training_mode: bool = False
) -> tuple[Tensor, Tensor]:
    # Before opset 12 the session alone decides; from then on the node must ask as well.
    if training and (training_mode or opset < 12):
        factor = F.dropout(torch.ones_like(x), ratio)
        return x * factor, (factor != 0).to(torch.bool if opset >= 10 else x.dtype)
    return x, torch.ones_like(x, dtype=torch.bool if opset >= 10 else x.dtype)


def first_greatest(x: Tensor, axis: int) -> Tensor:
    return torch.zeros_like(x).scatter(axis, x.argmax(axis, keepdim=True), 1)


def normalising(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def normalise(x: Tensor, *, opset: int, axis: int | None = None) -> Tensor:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        # Older opsets normalise over `axis` and all later axes together.
        return function(x.flatten(1 if axis is None else axis), -1).reshape(x.shape)

    return normalise


def likelihood_loss(
    to_logs: Callable[[Tensor], Tensor],
    scores: Tensor,
    labels: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> tuple[Tensor, Tensor]:
    """Returns the loss, and the log-probabilities that `to_logs` makes of the scores."""
    logs = to_logs(scores)
    loss = F.nll_loss(logs, labels.long(), weight, ignore_index=ignore_index, reduction=reduction)
    return loss, logs


def identity_loss(x: Tensor, *, reduction: str = "Mean") -> Tensor:
    if reduction not in ("Sum", "Mean", "None"):
        raise ValueError(f"reduction={reduction!r} must be 'Sum', 'Mean' or 'None'")
    if reduction == "None":
        return x
    return x.sum() if reduction == "Sum" else x.mean()


def l1_loss(x: Tensor, *, lambda_: float, reduction: str = "Mean") -> Tensor:
    return identity_loss(lambda_ * x.abs(), reduction=reduction)


def nll_loss(
    probabilities: Tensor,
    labels: Tensor,
    *,
    ignoreIndex: int | None = None,
    inputIsLogProbability: int = 0,
    reduction: str = "Mean",
) -> Tensor:
    """Computes Graphcore's loss, which has the classes on the last axis and normalises nothing."""
    if labels.is_floating_point() or labels.shape != probabilities.shape[:-1]:
        raise ValueError(f"the labels must be integers of shape {list(probabilities.shape[:-1])}")
    labels = labels.long()
    counted = torch.ones_like(labels).bool() if ignoreIndex is None else labels != ignoreIndex
    chosen = probabilities.gather(-1, (labels * counted).unsqueeze(-1)).squeeze(-1)
    if not inputIsLogProbability:
        floor = 6.104e-5 if chosen.dtype == torch.float16 else 1e-7
        # The gradient passes through the floor, or a confidently wrong row would never learn.
        chosen = (chosen.detach().clamp(min=floor) + (chosen - chosen.detach())).log()
    losses = torch.where(counted, -chosen, 0)
    if reduction == "Mean":
        return (losses / counted.sum().clamp(min=1)).sum()
    return identity_loss(losses, reduction=reduction)
