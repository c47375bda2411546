"""Reads what timm leaves in an optimizer."""

from torch.optim import Optimizer


def rate_scales(optimizer: Optimizer) -> list[float]:
    """Returns each group's factor from timm's `layer_decay`, which only its schedulers apply."""
    return [group.get("lr_scale", 1.0) for group in optimizer.param_groups]
