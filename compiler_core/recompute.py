"""Drops the activations inside chosen blocks, and computes them again in the backward pass."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ipukeras.compiler_core import trees
from ipukeras.compiler_core.randomness import Bookmark
from ipukeras.compiler_core.slots import Slots, filled

Context = Callable[[], contextlib.AbstractContextManager[Any]]


def _overwrites_its_input(block: nn.Module) -> bool:
    while isinstance(block, nn.Sequential) and len(block):
        block = block[0]
    return getattr(block, "inplace", False) is True


def _recomputed(block: nn.Module, context: Context) -> Callable[..., Any]:
    forward = block.forward

    def first_or_again(*args: Any, **kwargs: Any) -> Any:
        if _overwrites_its_input(block):
            args = trees.map_tensors(torch.clone, args)
        return forward(*args, **kwargs)

    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        # The second run sees the buffers as the first did, and its changes to them are dropped.
        slots = Slots(block)
        buffers = slots.copy_buffers()
        bookmark = Bookmark()
        has_run = False

        def run(*args: Any) -> Any:
            nonlocal has_run
            if not has_run:
                has_run = True
                return first_or_again(*args, **kwargs)
            copies = [buffers[slot.position].clone() for slot in slots.buffer_slots]
            with filled(slots.buffer_slots, copies), bookmark.rewound(), context():
                return first_or_again(*args, **kwargs)

        return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=not bookmark.is_keyed)

    return checkpointed


@contextlib.contextmanager
def recomputing(blocks: Sequence[nn.Module], context: Context) -> Iterator[None]:
    """Must span the backward pass. `context` is entered around each second run."""
    own_forwards = [vars(block).get("forward") for block in blocks]
    try:
        for block in blocks:
            vars(block)["forward"] = _recomputed(block, context)
        yield
    finally:
        for block, forward in zip(blocks, own_forwards, strict=True):
            vars(block).pop("forward", None)
            if forward is not None:
                vars(block)["forward"] = forward
