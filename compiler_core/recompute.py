"""Drops the activations inside chosen blocks, and computes them again in the backward pass."""

import collections
import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ipukeras.compiler_core.introspection import reach, submodules
from ipukeras.compiler_core.introspection.forwards import Forward, forwards_replaced
from ipukeras.compiler_core.introspection.rng import Bookmark
from ipukeras.compiler_core.introspection.tensors import ModuleTensors, filled
from ipukeras.compiler_core.padding import embeddings
from ipukeras.compiler_core.utils.torch_private import tensor_version

Context = Callable[[], contextlib.AbstractContextManager[Any]]


class OverwrittenInput(RuntimeError):
    """The block `name` cannot be computed again, because its input is gone."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.name = name

    def __str__(self) -> str:
        return (
            f"recompute: the input of {self.name!r} was later changed by an inplace operation, so "
            "the block cannot be computed again. Write `x = x + y` for `x += y`, or leave the "
            "block out of recompute."
        )


class Block:
    """A submodule, or neighbouring layers of the `nn.Sequential` that is `owner`."""

    def __init__(self, module: nn.Module, names: Sequence[str]) -> None:
        self.name = names[0]
        self.keys = [name.rpartition(".")[2] for name in names] if len(names) > 1 else []
        self.owner = module.get_submodule(self.name.rpartition(".")[0] if self.keys else self.name)
        self.scope = nn.Sequential(*map(module.get_submodule, names))
        self.may_overwrite = True  # its inputs, until a call has shown otherwise


def blocks(module: nn.Module, chosen: Sequence[str | type] | bool | None) -> list[Block]:
    """What `recompute=chosen` stands for."""
    groups = submodules.groups(module, submodules.select(module, chosen))
    return [Block(module, names) for names in groups]


def _rebuilt(tree: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Copies plain containers. Any other object reaches the block as it is."""
    if isinstance(tree, Tensor):
        return function(tree)
    if type(tree) in (dict, collections.OrderedDict):
        return type(tree)((key, _rebuilt(item, function)) for key, item in tree.items())
    if type(tree) in (tuple, list):
        return type(tree)(_rebuilt(item, function) for item in tree)
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return type(tree)(*(_rebuilt(item, function) for item in tree))
    return tree


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor_version(tensor)


class _Inputs:
    """A call's arguments as they were, though the block or its caller goes on to change them."""

    def __init__(self, block: Block, arguments: Any) -> None:
        self._block = block
        self.tensors: dict[int, Tensor] = {}
        self._arguments = _rebuilt(arguments, lambda t: self.tensors.setdefault(id(t), t))
        self._versions = {key: _version(tensor) for key, tensor in self.tensors.items()}
        spared = self.tensors if block.may_overwrite else {}
        self._spares = {key: tensor.clone() for key, tensor in spared.items()}

    def _changed(self) -> set[int]:
        return {key for key, t in self.tensors.items() if _version(t) != self._versions[key]}

    def note_first_run(self) -> None:
        changed = self._changed()
        self._spares = {key: spare for key, spare in self._spares.items() if key in changed}
        self._block.may_overwrite = bool(changed)

    def again(self) -> Any:
        if self._changed() - self._spares.keys():
            raise OverwrittenInput(self._block.name)
        fresh = {key: spare.clone() for key, spare in self._spares.items()}
        return _rebuilt(self._arguments, lambda tensor: fresh.get(id(tensor), tensor))


def _is_object(value: Any) -> bool:
    is_code_or_tensor = callable(value) or isinstance(value, Tensor | types.ModuleType)
    return hasattr(value, "__dict__") and not is_code_or_tensor


def _values(container: Any) -> list[Any]:
    return list(container.values() if type(container) is dict else container)


class _Objects:
    """The attributes of the other objects among a call's arguments, such as a cache that grows."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self._before: dict[int, tuple[Any, Any]] = {}
        pending = list(filter(_is_object, arguments))
        while pending:
            value = vars(value) if _is_object(value := pending.pop()) else value
            if isinstance(value, tuple):
                pending += value[: reach.MOST_MEMBERS]
            is_new = type(value) in (dict, list) and id(value) not in self._before
            if is_new and len(value) <= reach.MOST_MEMBERS:
                self._before[id(value)] = value, value.copy()
                pending += _values(value)

    @contextlib.contextmanager
    def as_before(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for container, before in self._before.values():
                if list(map(id, _values(container))) != list(map(id, _values(before))):
                    stack.callback(reach.set_members, container, reach.members_of(container))
                    reach.set_members(container, reach.members_of(before))
            yield


def _checkpointed(
    block: Block, forward: Forward, context: Context, /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    slots = ModuleTensors(block.scope)
    buffers = slots.copy_buffers()
    bookmark = Bookmark(block.scope)
    first_call = [(args, kwargs)]
    inputs = _Inputs(block, first_call[0])
    objects = _Objects((*args, *kwargs.values()))
    packer = embeddings.current.packer

    def run(_: Tensor) -> Any:
        with embeddings.in_block(packer):
            return run_first() if first_call else run_again()

    def run_first() -> Any:
        positional, keywords = first_call.pop()
        return forward(*positional, **keywords)

    def run_again() -> Any:
        # The second run sees the buffers as the first did, and its changes to them are dropped.
        positional, keywords = inputs.again()
        copies = [buffer.clone() for buffer in buffers]
        with objects.as_before(), filled(slots.buffer_slots, copies), bookmark.rewound(), context():
            return forward(*positional, **keywords)

    # Its arguments tell `checkpoint` whose generator and autocast state to restore.
    devices = [tensor.device for tensor in (*inputs.tensors.values(), *slots.parameters[:1])]
    hint = torch.empty(0, device=next((d for d in devices if d.type != "cpu"), "cpu"))
    result = checkpoint(run, hint, use_reentrant=False, preserve_rng_state=not bookmark.is_keyed)
    inputs.note_first_run()
    return result


def _chain_forward(chain: nn.Module, runs: Sequence[Block], context: Context) -> Forward:
    steps: dict[str, Forward] = dict(submodules.positions(chain))
    for run in runs:
        steps[run.keys[0]] = functools.partial(_checkpointed, run, run.scope.forward, context)
        for key in run.keys[1:]:
            del steps[key]
    return lambda input: functools.reduce(lambda value, step: step(value), steps.values(), input)


def recomputing(
    chosen: Sequence[Block], context: Context
) -> contextlib.AbstractContextManager[None]:
    """Must span the backward pass. `context` is entered around each second run."""
    forwards: dict[nn.Module, Forward] = {
        block.owner: functools.partial(_checkpointed, block, block.owner.forward, context)
        for block in chosen
        if not block.keys
    }
    for chain in {block.owner for block in chosen if block.keys}:
        runs = {block.keys[0]: block for block in chosen if block.keys and block.owner is chain}
        forwards[chain] = _chain_forward(chain, list(runs.values()), context)
    return forwards_replaced(forwards)
