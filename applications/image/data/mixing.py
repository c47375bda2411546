"""Mixes images, and their labels in the same proportions, by mixup and cutmix."""

import dataclasses
import math

import torch


@dataclasses.dataclass(frozen=True)
class Mixing:
    """`cutmix` is the range of the fraction of an image that stays its own.

    Rows are mixed within runs of `group_size`, or of the whole batch.
    """

    mixup_alpha: float = 0.0
    cutmix: tuple[float, float] = (0.0, 0.0)
    group_size: int | None = None

    def __post_init__(self) -> None:
        if not self.mixup_alpha >= 0:
            raise ValueError(f"mixup_alpha={self.mixup_alpha} must be at least 0.")
        low, high = self.cutmix
        if not 0 <= low <= high <= 1:
            raise ValueError(f"The cutmix range {self.cutmix} needs 0 <= low <= high <= 1.")
        if self.group_size is not None and self.group_size < self.fewest_rows:
            raise ValueError(
                f"A micro-batch of {self.group_size} is too small to mix: mixup needs 2 rows, "
                "cutmix 3, and both together 4."
            )

    @property
    def uses_cutmix(self) -> bool:
        return tuple(self.cutmix) not in ((0, 0), (1, 1))

    @property
    def fewest_rows(self) -> int:
        return 1 + (self.mixup_alpha > 0) + 2 * self.uses_cutmix

    def __call__(
        self, images: torch.Tensor, labels: torch.Tensor, classes: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns mixed images and class probabilities, or the arguments if mixing is off."""
        if self.fewest_rows == 1:
            return images, labels
        targets = torch.nn.functional.one_hot(labels, classes).to(images)
        size = self.group_size or len(images)
        groups = map(self._mix, images.split(size), targets.split(size))
        mixed_images, mixed_targets = zip(*groups, strict=True)
        return torch.cat(mixed_images), torch.cat(mixed_targets)

    def _mix(self, images: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if self.mixup_alpha:
            beta = torch.distributions.Beta(float(self.mixup_alpha), float(self.mixup_alpha))
            fraction = beta.sample((len(images),)).to(images)
            own = torch.maximum(fraction, 1 - fraction)
            images = torch.lerp(images.roll(1, 0), images, own.view(-1, 1, 1, 1))
            targets = torch.lerp(targets.roll(1, 0), targets, own.view(-1, 1))
        if self.uses_cutmix:
            side = math.sqrt(1 - torch.empty(()).uniform_(*self.cutmix).item())
            rows, columns = (_random_span(length, side) for length in images.shape[2:])
            patch = images[:, :, rows, columns].roll(2, 0)
            images = images.clone()
            images[:, :, rows, columns] = patch
            targets = torch.lerp(targets, targets.roll(2, 0), patch.numel() / images.numel())
        return images, targets


def _random_span(length: int, fraction: float) -> slice:
    size = round(length * fraction)
    start = int(torch.randint(length - size + 1, ()))
    return slice(start, start + size)
