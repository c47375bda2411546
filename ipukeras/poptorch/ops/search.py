"""These operations search: for CTC labellings, for farthest points and for nearest points."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch

from ipukeras.poptorch._errors import Error, require, require_int
from ipukeras.poptorch.ops import stay_eager

Tensor = torch.Tensor


def _beam_search(steps: np.ndarray, blank: int, width: int) -> list[tuple[float, tuple]]:
    """Returns the likeliest labellings, best first, with log-probabilities over all alignments."""
    prefixes: list[tuple[int, ...]] = [()]
    # For each prefix: the log-probabilities of ending in a blank, and in its last label.
    in_blank, in_label = np.zeros(1), np.full(1, -math.inf)
    for step in steps:
        count, either = len(prefixes), np.logaddexp(in_blank, in_label)
        last = np.array([prefix[-1] if prefix else blank for prefix in prefixes])
        longer = either[:, None] + step
        longer[np.arange(count), last] = in_blank + step[last]  # a repeat needs a blank between
        longer[:, blank] = -math.inf
        in_blank, in_label = either + step[blank], in_label + step[last]
        places = {prefix: place for place, prefix in enumerate(prefixes)}
        for place, prefix in enumerate(prefixes):
            if prefix and (parent := places.get(prefix[:-1])) is not None:
                in_label[place] = np.logaddexp(in_label[place], longer[parent, prefix[-1]])
                longer[parent, prefix[-1]] = -math.inf
        in_blank = np.concatenate([in_blank, np.full(longer.size, -math.inf)])
        in_label = np.concatenate([in_label, longer.ravel()])
        totals = np.logaddexp(in_blank, in_label)
        kept = [at for at in np.argsort(-totals)[:width].tolist() if totals[at] > -math.inf]
        if not kept:
            return []
        prefixes = [
            prefixes[at] if at < count else (*prefixes[parent], label)
            for at in kept
            for parent, label in [divmod(at - count, len(step))]
        ]
        in_blank, in_label = in_blank[kept], in_label[kept]
    return list(zip(np.logaddexp(in_blank, in_label).tolist(), prefixes, strict=True))


def ctc_beam_search_decoder(
    probs: Tensor, lengths: Tensor, blank: int = 0, beam_width: int = 100, top_paths: int = 1
) -> list[Tensor]:
    """Decodes [T, N, C] log-probabilities to scores [N, P], lengths [N, P] and paths [N, P, T]."""
    if not (isinstance(probs, Tensor) and isinstance(lengths, Tensor) and probs.dim() == 3):
        raise Error("ctc_beam_search_decoder needs probs of shape [T, N, C] and lengths of [N].")
    require(
        require_int("top_paths", top_paths) <= require_int("beam_width", beam_width),
        f"top_paths={top_paths} must not exceed beam_width={beam_width}.",
    )
    stay_eager("ctc_beam_search_decoder searches on the host")
    steps, count, _ = probs.shape
    scores = torch.full((count, top_paths), -math.inf, dtype=probs.dtype)
    sizes = torch.zeros((count, top_paths), dtype=torch.int32)
    paths = torch.zeros((count, top_paths, steps), dtype=torch.int32)
    for row, length in enumerate(lengths.tolist()):
        found = _beam_search(probs[:length, row].detach().cpu().double().numpy(), blank, beam_width)
        for rank, (score, path) in enumerate(found[:top_paths]):
            scores[row, rank], sizes[row, rank] = score, len(path)
            paths[row, rank, : len(path)] = torch.tensor(path, dtype=torch.int32)
    return [result.to(probs.device) for result in (scores, sizes, paths)]


def fps(src: Tensor, ptr: Sequence[int], ratio: float = 0.5, random_start: bool = False) -> Tensor:
    """Returns the indices of a `ratio` of each cloud's points, each farthest from those before.

    `src` is [points, features], and cloud i has the points from `ptr[i]` to `ptr[i + 1]`.
    """
    if not isinstance(src, Tensor) or not isinstance(ptr, list | tuple):
        raise Error("fps needs `src` to be a tensor and `ptr` a list of integers.")
    if len(ptr) < 2 or ptr[0] != 0 or ptr[-1] != len(src) or list(ptr) != sorted(ptr):
        raise Error(f"fps needs `ptr` to rise from 0 to the {len(src)} points, got {ptr}.")
    if not 0 < ratio <= 1:
        raise Error(f"fps needs a `ratio` above 0 and at most 1, got {ratio}.")
    chosen = []
    for start, end in itertools.pairwise(ptr):
        cloud = src[start:end].detach().flatten(1) if src.dim() > 1 else src[start:end, None]
        distances = torch.full((len(cloud),), math.inf, device=src.device)
        index = torch.zeros(1, dtype=torch.long, device=src.device)
        if random_start and len(cloud):
            index = torch.randint(len(cloud), (1,), device=src.device)
        for _ in range(math.ceil(np.float32(len(cloud)) * np.float32(ratio))):
            chosen.append(index + start)
            distances = torch.minimum(distances, (cloud - cloud[index]).float().square().sum(1))
            index = distances.argmax(0, keepdim=True)
    return torch.cat(chosen)


def nearest(
    x: Tensor,
    y: Tensor,
    batch_x: Sequence[int] | Tensor | None = None,
    batch_y: Sequence[int] | Tensor | None = None,
) -> Tensor:
    """Returns, for each point of `x`, the index of the nearest point of `y` in its example."""
    if not (isinstance(x, Tensor) and isinstance(y, Tensor)):
        raise Error(f"nearest needs two tensors, got {type(x)} and {type(y)}.")
    x, y = (points.detach().reshape(len(points), -1).float() for points in (x, y))
    examples_x, examples_y = (
        torch.as_tensor([0] * len(points) if batch is None else batch, device=x.device)
        for points, batch in ((x, batch_x), (y, batch_y))
    )
    is_same_example = examples_x[:, None] == examples_y
    if batch_x is not None or batch_y is not None:
        stay_eager("nearest checks its examples on the host")
        for name, examples in (("batch_x", examples_x), ("batch_y", examples_y)):
            if (examples.diff() < 0).any():
                raise ValueError(f"'{name}' is not sorted")
        if not (is_same_example.any(0).all() and is_same_example.any(1).all()):
            raise ValueError("Some batch indices occur in only one of 'batch_x' and 'batch_y'.")
    distances = torch.cdist(x, y, compute_mode="donot_use_mm_for_euclid_dist")
    return distances.masked_fill(~is_same_example, math.inf).argmin(1)
