"""Watches a loss's rival reductions where each rank has read only its own rows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ipukeras.compiler_core import trees
from ipukeras.data import Batch
from ipukeras.scoring import losses, reductions
from ipukeras.scoring.objectives import Scoring
from ipukeras.scoring.reductions import Reduction

Counts = list[list[float]]  # for each loss, the denominator that each rival finds in a micro-batch


class RivalCheck(NamedTuple):
    """While the rivals weigh the micro-batches alike, it does not matter which is the true one."""

    rivals: list[list[Reduction]]
    tolerance: float
    keeps_targets: bool

    def counts(self, objective: Scoring, part: Batch) -> Counts:
        found = []
        for (_, loss, y), rivals in zip(objective.opaque_heads(part), self.rivals, strict=False):
            possible = reductions.candidates(part.x, y, losses.ignored_label(loss.function))
            found.append(
                [float(r.denominator(part.x, y)) if r in possible else math.nan for r in rivals]
            )
        return found

    def holds(self, counts: Sequence[Counts]) -> bool:
        for of_loss in zip(*counts, strict=True):
            table = torch.tensor(of_loss, dtype=torch.float64, device="cpu")
            shares = (table / table.sum(0)).nan_to_num(0, 0, 0)
            gaps = (shares - shares[:, :1]).abs().sum(0)[~table.sum(0).isnan()]
            if table[:, 0].isnan().any() or gaps.max() > self.tolerance:
                return False
        return True

    def kept(self, part: Batch) -> Batch | None:
        def without_bulk(tensor: Tensor) -> Tensor:
            return torch.empty(len(tensor), 0) if tensor.ndim else tensor

        if not self.keeps_targets:
            return None
        x = trees.map_tensors(without_bulk, part.x)
        if isinstance(x, dict):
            x |= {name: part.x[name] for name in ("labels", "label") if name in x}
        return part._replace(x=x)
