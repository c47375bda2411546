"""This runner adds PopTorch's seed, and its ways of accumulating gradients, to the core's."""

import torch

from ipukeras.compiler_core import Gradients, LocalRunner, rng, summed, widen


class SerialRunner(LocalRunner):
    """Runs a process's replicas and stages in turn."""

    device_seed = 0
    processes = 1
    is_running_mean = accumulates_in_half = False

    def seed(self, *position: int) -> int:
        # The process's id must not reach the update, or stochastic rounding would part the copies.
        is_update = len(position) == 2 and position[1] < 0
        is_same_on_all = self.processes == 1 or is_update
        return rng.mix(
            self.device_seed, 0 if is_same_on_all else torch.distributed.get_rank(), *position
        )

    def combine(
        self, total: Gradients | None, gradients: Gradients, done: int, count: int
    ) -> Gradients:
        is_last = done == count - 1
        if count > 1 and (self.is_running_mean or self.accumulates_in_half):
            pairs = zip(total or [None] * len(gradients), gradients, strict=True)
            total = [self._add(so_far, gradient, done) for so_far, gradient in pairs]
            if is_last:  # the core expects a sum
                factor = count if self.is_running_mean else 1
                total = [None if so_far is None else widen(so_far) * factor for so_far in total]
        else:
            total = summed(total, gradients, done, count)
        if is_last and self.processes > 1:
            self._reduce_over_processes([gradient for gradient in total if gradient is not None])
        return total

    def _add(
        self, so_far: torch.Tensor | None, gradient: torch.Tensor | None, done: int
    ) -> torch.Tensor | None:
        intake = 1 / (done + 1) if self.is_running_mean else 1
        retention = 1 - intake if self.is_running_mean else 1
        terms = [widen(so_far) * retention] if so_far is not None else []
        terms += [gradient * intake] if gradient is not None else []
        if not terms:
            return None
        result = sum(terms[1:], terms[0])
        return result.half() if self.accumulates_in_half else result

    def _reduce_over_processes(self, gradients: list[torch.Tensor]) -> None:
        if not gradients:
            return
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        torch.distributed.all_reduce(flat)
        if self.plan.reduction == "mean":
            flat /= self.processes
        pieces = flat.split([gradient.numel() for gradient in gradients])
        for gradient, piece in zip(gradients, pieces, strict=True):
            gradient.copy_(piece.view(gradient.shape))
