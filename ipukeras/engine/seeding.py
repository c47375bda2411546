"""`set_random_seed`."""

import torch

from ipukeras.compiler_core import require_count, rng


def set_random_seed(seed: int) -> None:
    """Seeds torch, NumPy and Python. Call it before making the module, to fix its weights too.

    Args:
        seed: A whole number from 0.

    Example:
        ik.set_random_seed(0)
    """
    require_count("seed", seed, least=0)
    with rng.exclusive():
        rng.seed_all(int(seed) % 2**32, torch.device("cpu"))
        torch.manual_seed(seed)
