"""Where packing starts: an embedding of a batch's ids returns a packed tensor."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ipukeras.compiler_core.padding.guesses import Padded
from ipukeras.compiler_core.padding.packed import Packed
from ipukeras.compiler_core.padding.tokens import Packing, Tokens
from ipukeras.compiler_core.utils import threads, torch_private
from ipukeras.compiler_core.utils.attributes import assigned


class Packer:
    """Packs the results of `embeddings` for the ids that were `found`."""

    def __init__(
        self, embeddings: list[nn.Embedding], found: list[Padded], packing: Packing
    ) -> None:
        self._embeddings, self._found, self._packing = embeddings, found, packing

    @contextlib.contextmanager
    def at_work(self) -> Iterator[None]:
        with assigned(current, packer=self), contextlib.ExitStack() as hooks:
            for layer in self._embeddings:
                hooks.enter_context(layer.register_forward_hook(threads.in_this_thread(self._pack)))
            yield

    def _pack(self, layer: nn.Module, args: Any, output: Any) -> Tensor | None:
        if torch.is_grad_enabled() != self._packing.has_gradients:  # as in a reference model's call
            return None
        is_plain = args and type(args[0]) is type(output) is Tensor
        for table in self._found if is_plain and output.shape[:-1] == args[0].shape else ():
            if (axes := table.axes_in(args[0])) is None:
                continue
            # The module's own checkpoint would run the embedding again without this hook.
            if torch_private.is_autograd_customised() and not current.is_in_block:
                self._packing.has_failed = True
            is_padding = ~table.kept.permute(axes)
            is_uniform = self._packing.keeps_all and _is_alike(layer, output, args[0], is_padding)
            tokens = self._tokens(table.kept, is_uniform)
            return Packed(tokens.rows_of(output, axes), tokens, axes)
        return None

    def _tokens(self, kept: Tensor, is_uniform: bool) -> Tokens:
        """The first padded position gets the spare row."""
        if kept.all():
            return Tokens(kept, self._packing)
        spare, kept = int(kept.flatten().int().argmin()), kept.contiguous().clone()
        kept.view(-1)[spare] = True
        return Tokens(kept, self._packing, spare, is_uniform)


def _is_alike(layer: nn.Module, output: Tensor, ids: Tensor, is_padding: Tensor) -> bool:
    """Whether all the padding is one row of the table, which no hook has changed."""
    is_stock = getattr(layer.forward, "__func__", None) is nn.Embedding.forward
    if not is_stock or (output.grad_fn and not output.grad_fn.name().startswith("Embedding")):
        return False
    paddings = ids[is_padding], output.detach()[is_padding]
    return all((each == each[:1]).all() for each in paddings)


class _Current(threading.local):
    packer: Packer | None = None
    is_in_block = False


current = _Current()


@contextlib.contextmanager
def in_block(packer: Packer | None) -> Iterator[None]:
    """Spans each run of a recomputed block. `packer` is the one that its first run had."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(assigned(current, is_in_block=True))
        if packer is not None and packer is not current.packer:
            stack.enter_context(packer.at_work())
        yield
