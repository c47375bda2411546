"""Picks submodules by glob, by class or as a network's repeated blocks, and sets their modes."""

import collections
import contextlib
import fnmatch
import math
from collections.abc import Container, Iterable, Iterator, Sequence

from torch import nn

from ipukeras.compiler_core.utils.errors import suggestion

Flags = dict[nn.Module, bool]
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_MOST_MATRICES_IN_A_BLOCK = 3


def matching(argument: str, glob: str, names: Iterable[str]) -> list[str]:
    """The names that `glob` matches. Matching none is an error."""
    known = [name for name in names if name]
    found = [name for name in known if fnmatch.fnmatchcase(name, glob)]
    if not found:
        raise ValueError(f"{argument}: {glob!r} matches nothing. {suggestion(glob, known)}")
    return found


def outermost(names: Iterable[str]) -> list[str]:
    chosen = dict.fromkeys(names)
    parents = {name: [name[:at] for at, c in enumerate(name) if c == "."] for name in chosen}
    return [name for name in chosen if not any(parent in chosen for parent in parents[name])]


def within(name: str, outer: str) -> bool:
    """Whether `name` is the module `outer` or lies inside it. "" is the root."""
    return not outer or name == outer or name.startswith(f"{outer}.")


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def is_layer(module: nn.Module) -> bool:
    return next(module.children(), None) is None


def _is_chain(module: nn.Module) -> bool:
    return type(module).forward is nn.Sequential.forward and "forward" not in vars(module)


def _is_simple(layer: nn.Module) -> bool:
    """A user's own layer with weights may be a whole block in one class."""
    is_torchs = type(layer).forward.__module__.startswith("torch.")
    return is_layer(layer) and (is_torchs or not _has_weights(layer))


def _has_matrix(layer: nn.Module) -> bool:
    return any(nn.parameter.is_lazy(w) or w.ndim > 1 for w in layer.parameters())


def _longest_repeat(module: nn.Module) -> int:
    """The most blocks of one class that a container inside `module` holds."""
    longest = 0
    for container in (sub for sub in module.modules() if isinstance(sub, _CONTAINERS)):
        members = [m for m in container.children() if not (is_layer(m) or _is_chain(m))]
        longest = max([longest, *collections.Counter(map(type, members)).values()])
    return longest


def _is_long_chain(module: nn.Module) -> bool:
    layers = [layer for layer in module.children() if is_layer(layer)]
    return _is_chain(module) and sum(map(_has_matrix, layers)) > _MOST_MATRICES_IN_A_BLOCK


def _members(name: str, module: nn.Module) -> list[str]:
    """The children of `module`, with long chains of layers opened up."""
    names = []
    for key, child in positions(module):
        inner = _joined(name, key)
        is_opened = _is_long_chain(child) or isinstance(child, (nn.ModuleList, nn.ModuleDict))
        names += _members(inner, child) if is_opened else [inner]
    return names


def repeated_blocks(module: nn.Module) -> list[str]:
    """The outermost submodules whose class recurs, or failing that the nearest thing to them."""
    inner = {name: sub for name, sub in module.named_modules() if name and _has_weights(sub)}
    counts = collections.Counter(type(sub) for sub in inner.values())
    repeated = {n: sub for n, sub in inner.items() if counts[type(sub)] > 1 and not is_layer(sub)}
    # An encoder and a decoder of one class are not the blocks: their layers are.
    blocks = [
        name
        for name, sub in repeated.items()
        if not isinstance(sub, _CONTAINERS) and _longest_repeat(sub) <= counts[type(sub)]
    ]
    if blocks:
        return outermost(blocks)
    chains = [name for name, sub in repeated.items() if _is_chain(sub)]
    innermost = [c for c in chains if not any(o != c and within(o, c) for o in chains)]
    if innermost:
        opened = [_members(c, inner[c]) if _is_long_chain(inner[c]) else [c] for c in innermost]
        return [name for names in opened for name in names]
    if _is_chain(module):
        return _members("", module)
    names = []
    for name in _members("", module):
        sub = module.get_submodule(name)
        in_chain = _is_chain(module.get_submodule(name.rpartition(".")[0]))
        names += [name] if _has_weights(sub) or in_chain else []
    return names


def positions(chain: nn.Module) -> list[tuple[str, nn.Module]]:
    """The children in order. Unlike `named_children`, it repeats one that is used twice."""
    every = chain.named_modules(remove_duplicate=False)
    return [(name, child) for name, child in every if name and "." not in name]


def _runs(chain: nn.Module) -> list[list[str]]:
    """Cuts the single layers of a chain with n weight matrices into runs that hold about √n."""
    members = positions(chain)
    per_run = math.isqrt(sum(_is_simple(m) and _has_matrix(m) for _, m in members)) or 1
    runs: list[list[str]] = [[]]
    matrices = 0
    for name, layer in members:
        if not _is_simple(layer) or (_has_matrix(layer) and matrices == per_run):
            runs.append([])
            matrices = 0
        if _is_simple(layer):
            runs[-1].append(name)
            matrices += _has_matrix(layer)
    return runs


def groups(module: nn.Module, names: Sequence[str]) -> list[list[str]]:
    """Which of `names` are recomputed together: neighbouring layers of an `nn.Sequential`.

    A single layer keeps little but its input, so recomputing it alone would save nothing.
    """
    chosen = set(names)
    together: dict[str, list[str]] = {}
    for parent in dict.fromkeys(name.rpartition(".")[0] for name in names):
        chain = module.get_submodule(parent)
        for run in _runs(chain) if _is_chain(chain) else ():
            group: list[str] = []
            for name in (_joined(parent, key) for key in run):
                if name in chosen:
                    group.append(name)
                    together[name] = group
                else:
                    group = []
    found = [together.get(name, [name]) for name in names]
    return list({group[0]: group for group in found}.values())


def called(name: str, module: nn.Module, opened: Container[str] = ()) -> list[str]:
    """Returns `name`, or else what is called within it, if it is among `opened`.

    A list or dict of modules is never called itself, so it always stands for its members.
    """
    if name not in opened and not isinstance(module, (nn.ModuleList, nn.ModuleDict)):
        return [name]
    children = module.named_children()
    return [found for key, child in children for found in called(_joined(name, key), child, opened)]


def select(module: nn.Module, chosen: Sequence[str | type] | bool | None) -> list[str]:
    """The names of the submodules that `recompute=chosen` stands for."""
    if not chosen:
        return []
    submodules = dict(module.named_modules(remove_duplicate=False))
    names = repeated_blocks(module) if chosen is True else []
    for entry in () if chosen is True else chosen:
        if isinstance(entry, str):
            names += matching("recompute", entry, submodules)
            continue
        instances = [name for name, sub in submodules.items() if isinstance(sub, entry)]
        if not instances:
            raise ValueError(f"recompute: the module holds no {entry.__name__}.")
        names += instances
    if not names:
        raise ValueError("recompute=True found no submodule with weights. Name the ones you mean.")
    return outermost(found for name in names for found in called(name, submodules[name]))


def flags_of(module: nn.Module) -> Flags:
    """Returns whether each layer is in train mode."""
    return {layer: layer.training for layer in module.modules()}


def set_flags(flags: Flags) -> None:
    """Goes through each layer's own `train`, from the outside in, since an override may do more."""
    for layer, flag in flags.items():
        if layer.training != flag:
            layer.train(flag)
            layer.training = flag


@contextlib.contextmanager
def in_eval_mode(*modules: nn.Module) -> Iterator[None]:
    before = {layer: layer.training for module in modules for layer in module.modules()}
    try:
        for module in modules:
            module.eval()
        yield
    finally:
        set_flags(before)
