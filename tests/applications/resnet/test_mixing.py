import pytest
import torch
from torch.nn.functional import cross_entropy

from ipukeras.applications.image.data.mixing import Mixing


def one_channel_each(rows, size=20):
    """Image n is lit in channel n alone, so a mixed image shows what it was made of."""
    return torch.eye(rows)[..., None, None].repeat(1, 1, size, size), torch.arange(rows)


@pytest.mark.parametrize("seed", range(20))
def test_labels_are_mixed_in_the_proportions_of_the_pixels(seed):
    torch.manual_seed(seed)
    rows = 1 + seed % 9
    images, labels = one_channel_each(rows, size=7 + seed)
    cutmix = tuple(sorted(torch.rand(2).tolist())) if seed % 3 else (0, 0)
    mixing = Mixing(0.4 if seed % 3 != 1 else 0, cutmix, 4 if seed % 2 else None)
    mixed, targets = mixing(images, labels, rows)
    torch.testing.assert_close(mixed.mean((2, 3)), targets)
    assert torch.equal(images, one_channel_each(rows, size=7 + seed)[0])


@pytest.mark.parametrize("alpha", [1.0, 4.0])
def test_mixup_takes_the_smaller_share_from_the_row_before(alpha):
    images, labels = one_channel_each(8)
    _, targets = Mixing(mixup_alpha=alpha)(images, labels, 8)
    own, logits = targets.diagonal(), torch.randn(8, 8)
    assert (own >= 0.5).all() and len(own.unique()) == 8
    losses = [
        cross_entropy(logits, labels.roll(n), label_smoothing=0.1, reduction="none") for n in (0, 1)
    ]
    expected = (own * losses[0] + (1 - own) * losses[1]).mean()
    torch.testing.assert_close(cross_entropy(logits, targets, label_smoothing=0.1), expected)


def test_cutmix_pastes_one_whole_box_from_two_rows_before():
    mixed, targets = Mixing(cutmix=(0.75, 0.75))(*one_channel_each(5), 5)
    box = mixed[2, 0]
    assert box.any(0).sum() == box.any(1).sum() == 10 and box.sum() == 100
    assert torch.equal(targets, 0.75 * torch.eye(5) + 0.25 * torch.eye(5).roll(2, 0))


def test_both_give_four_labels_within_a_micro_batch():
    _, targets = Mixing(1.0, (0.5, 0.5), group_size=4)(*one_channel_each(8), 8)
    assert torch.equal(targets > 0, torch.block_diag(torch.ones(4, 4), torch.ones(4, 4)) > 0)


@pytest.mark.parametrize("cutmix", [(0, 0), (1, 1)])
def test_switched_off_it_changes_nothing(cutmix):
    images, labels = one_channel_each(3)
    mixed, targets = Mixing(0, cutmix, group_size=1)(images, labels, 3)
    assert mixed is images and targets is labels


@pytest.mark.parametrize(
    ("alpha", "cutmix", "fewest"), [(0.1, (0, 0), 2), (0, (0.2, 0.8), 3), (0.1, (0.2, 0.8), 4)]
)
def test_the_smallest_micro_batch(alpha, cutmix, fewest):
    Mixing(alpha, cutmix, fewest)
    with pytest.raises(ValueError, match="too small to mix"):
        Mixing(alpha, cutmix, fewest - 1)
