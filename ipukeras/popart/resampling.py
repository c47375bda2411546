"""`Resize` and `Upsample` work along one axis at a time, with fixed weights."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_ROUNDINGS: dict[str, Callable[..., Any]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _sources(how: str, size: int, count: int, scale: float, roi: Sequence[float]) -> np.ndarray:
    """Returns where each of `count` outputs lies among the `size` inputs."""
    at, exact = np.arange(count, dtype=np.float64), size * scale
    if how == "tf_crop_and_resize":
        fraction = at / (exact - 1) if count > 1 else at + 0.5
        return (roi[0] + fraction * (roi[1] - roi[0])) * (size - 1)
    centred = (at + 0.5) / scale - 0.5
    known = {
        "half_pixel": centred,
        "half_pixel_symmetric": centred + size / 2 * (1 - count / exact),
        "pytorch_half_pixel": centred if count > 1 else at,
        "tf_half_pixel_for_nn": centred + 0.5,
        "align_corners": at * (size - 1) / (count - 1) if count > 1 else at,
        "asymmetric": at / scale,
    }
    if how not in known:
        raise ValueError(f"coordinate_transformation_mode={how!r} is not one of ONNX's")
    return known[how]


def _cubic(x: np.ndarray, a: float) -> np.ndarray:
    near, far = ((a + 2) * x - (a + 3)) * x**2 + 1, a * (((x - 5) * x + 8) * x - 4)
    return np.where(x <= 1, near, np.where(x < 2, far, 0))


def _taps(
    sources: np.ndarray, size: int, mode: str, stretch: float, a: float, excludes: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the positions that each output reads, and their weights."""
    reach = math.ceil((2 if mode == "cubic" else 1) / stretch)
    places = np.floor(sources)[:, None] + np.arange(1 - reach, reach + 1)
    distances = np.abs(places - sources[:, None]) * stretch
    weights = _cubic(distances, a) if mode == "cubic" else np.maximum(1 - distances, 0)
    weights = weights * ((places >= 0) & (places < size)) if excludes else weights
    return places.clip(0, size - 1), weights / np.maximum(weights.sum(1, keepdims=True), 1e-30)


def resize(
    x: Tensor,
    *,
    opset: int,
    roi: Sequence[float] = (),
    scales: Sequence[float] = (),
    sizes: Sequence[int] = (),
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    how, axes = coordinate_transformation_mode, list(axes or range(x.ndim))
    if opset < 11:
        how, nearest_mode = "asymmetric", "floor"
    old = [x.shape[axis] for axis in axes]
    if sizes:
        scales = [new / size for new, size in zip(sizes, old, strict=True)]
    if sizes and keep_aspect_ratio_policy != "stretch":
        scales = [(min if keep_aspect_ratio_policy == "not_larger" else max)(scales)] * len(axes)
        sizes = [int(scale * size + 0.5) for scale, size in zip(scales, old, strict=True)]
    # As in the runtimes, a scale is float32.
    sizes = sizes or [int(np.float32(s) * np.float32(n)) for s, n in zip(scales, old, strict=True)]
    tensor, outside = functools.partial(torch.tensor, device=x.device), None
    for number, (axis, size, count) in enumerate(zip(axes, old, sizes, strict=True)):
        sources = _sources(how, size, count, scales[number], roi[number :: len(axes)])
        if count == size and np.array_equal(sources, np.arange(size)):
            continue
        shape = [-1 if each == axis % x.ndim else 1 for each in range(x.ndim)]
        if mode == "nearest":
            places = _ROUNDINGS[nearest_mode](sources.round(9)).clip(0, size - 1)
            x = x.index_select(axis, tensor(places.astype(np.int64).tolist()))
        else:
            stretch = min(scales[number], 1) if antialias else 1
            places, weights = _taps(sources, size, mode, stretch, cubic_coeff_a, exclude_outside)
            x = sum(  # type: ignore[assignment]
                x.index_select(axis, tensor(at.astype(np.int64).tolist()))
                * tensor(weight.tolist(), dtype=x.dtype).view(shape)
                for at, weight in zip(places.T, weights.T, strict=True)
            )
        if how == "tf_crop_and_resize":
            beyond = tensor(((sources < 0) | (sources > size - 1)).tolist()).view(shape)
            outside = beyond if outside is None else outside | beyond
    return x if outside is None else x.masked_fill(outside, extrapolation_value)


def upsample(x: Tensor, *, scales: Sequence[float], mode: str = "nearest") -> Tensor:
    return resize(x, opset=10, scales=scales, mode=mode)
