"""Picks submodules by glob, by class, or as the repeated blocks of a network."""

import collections
import fnmatch
from collections.abc import Iterable, Sequence

from torch import nn

from ipukeras.compiler_core.errors import suggestion

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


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


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def repeated_blocks(module: nn.Module) -> list[str]:
    """The outermost submodules whose class recurs, or failing that the nearest thing to them."""
    inner = {name: sub for name, sub in module.named_modules() if name and _has_weights(sub)}
    counts = collections.Counter(type(sub) for sub in inner.values())
    composite = {name: sub for name, sub in inner.items() if any(True for _ in sub.children())}
    repeated = {name: sub for name, sub in composite.items() if counts[type(sub)] > 1}
    choices = (
        [name for name, sub in repeated.items() if not isinstance(sub, _CONTAINERS)],
        [name for name, sub in repeated.items() if isinstance(sub, nn.Sequential)],
        list(inner),
    )
    return outermost(next((names for names in choices if names), []))


def _called(name: str, module: nn.Module) -> list[str]:
    """A list or dict of modules is never called itself, so it stands for its members."""
    if not isinstance(module, (nn.ModuleList, nn.ModuleDict)):
        return [name]
    children = module.named_children()
    return [found for key, child in children for found in _called(f"{name}.{key}", child)]


def select(module: nn.Module, chosen: Sequence[str | type] | bool | None) -> list[str]:
    """The names of the submodules that `recompute=chosen` stands for."""
    if not chosen:
        return []
    submodules = dict(module.named_modules())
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
    return outermost(found for name in names for found in _called(name, submodules[name]))
