"""Matches the tensors in a file to a module's, by name."""

import collections
import contextlib
import dataclasses
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ipukeras import integrations
from ipukeras.compiler_core import disposable
from ipukeras.engine.frozen import SCALES, Digests, digest
from ipukeras.saving import plain

_WRAPPER_KEYS = ("model_state_dict", "state_dict", "model")
_NAMES_SHOWN = 12


def bare_name(name: str, module: nn.Module) -> str:
    """Without what `torch.compile` and data-parallel wrappers add."""
    parts = []
    owner: Any = module
    for part in name.split("."):
        is_parallel = isinstance(owner, (nn.DataParallel, nn.parallel.DistributedDataParallel))
        if part != "_orig_mod" and not (is_parallel and part == "module"):
            parts.append(part)
        owner = getattr(owner, part, None)
    return ".".join(parts)


def bare_state(module: nn.Module, left_out: Container[str] = ()) -> dict[str, Any]:
    state = module.state_dict()
    if lazy := [name for name, value in state.items() if nn.parameter.is_lazy(value)]:
        raise ValueError(f"{lazy[0]} has no shape yet. Run the module on a batch before saving.")
    bare: Any = collections.OrderedDict(
        (bare_name(name, module), plain.storable(value, name))
        for name, value in state.items()
        if name not in left_out
    )
    versions = getattr(state, "_metadata", {})  # some layers read theirs as they load
    bare._metadata = {bare_name(name, module): dict(each) for name, each in versions.items()}
    return bare


def bare_digests(module: nn.Module, base: Digests) -> Digests:
    return {bare_name(n, module): each for n, each in base.items() if not each.startswith(SCALES)}


def state_in(content: Any, path: Path) -> Mapping[str, Any]:
    """The state dict in a file, which may be all of it or a part of a training checkpoint."""
    if isinstance(content, Mapping):
        keys = [key for key in _WRAPPER_KEYS if isinstance(content.get(key), Mapping)]
        state = content[keys[0]] if keys else content
        has_tensors = any(isinstance(value, Tensor) for value in state.values())
        if (has_tensors or not state) and all(isinstance(name, str) for name in state):
            return state
    held = list(content)[:5] if isinstance(content, Mapping) else f"a {type(content).__name__}"
    raise ValueError(f"{path} holds no state dict, but {held}.")


def unwrapped(content: Any, path: Path) -> dict[str, Tensor]:
    """The tensors of `state_in`, without the prefixes of `torch.compile` and data parallelism."""
    state = state_in(content, path)
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    if not tensors:
        raise ValueError(f"{path} holds no weights.")
    for prefix in ("_orig_mod.", "module.", "_orig_mod."):
        if all(name.startswith(prefix) for name in tensors):
            tensors = {name.removeprefix(prefix): value for name, value in tensors.items()}
    return tensors


def _listed(title: str, names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return f"\n  {title} ({len(names)}): {', '.join(names[:_NAMES_SHOWN])}{more}" if names else ""


def _without_module(name: str, count: int) -> str:
    for _ in range(count):
        name = name.removeprefix("module.")
    return name


def _pair_names(stored: Mapping[str, Any], own: Mapping[str, str]) -> dict[str, str]:
    """Maps names in the file to the module's. `own` maps bare names to the module's."""
    plain_names = {name: name.replace("_orig_mod.", "") for name in stored}
    pairings = []
    # "module" may be a wrapper's prefix or a layer's real name, so the best fit decides.
    for in_file, in_module in ((0, 0), (1, 0), (2, 0), (0, 1)):
        targets = {_without_module(bare, in_module): name for bare, name in own.items()}
        wanted = {name: _without_module(bare, in_file) for name, bare in plain_names.items()}
        pairings.append({name: targets[bare] for name, bare in wanted.items() if bare in targets})
    return max(pairings, key=len)


@dataclasses.dataclass
class Match:
    module: nn.Module
    fitting: dict[str, Any]  # by the module's names
    problems: str  # a line for each kind; empty if all fits
    grown: list[str]  # the buffers that take the stored shape

    def load(self) -> None:
        for name in self.grown:
            buffer = self.module.get_buffer(name)  # a move to a GPU may have replaced it
            buffer.data = buffer.new_empty(self.fitting[name].shape)
        integrations.load_state(self.module, self.fitting, strict=False)


def _shape(value: Any) -> tuple[int, ...] | None:
    return tuple(value.shape) if isinstance(value, Tensor) else None


def _require_range(name: str, value: Any, dtype: torch.dtype) -> None:
    is_narrowed = isinstance(value, Tensor) and value.is_floating_point() and value.dtype != dtype
    if is_narrowed and dtype.is_floating_point and (value.to(dtype).isinf() != value.isinf()).any():
        raise ValueError(
            f"The module's {dtype} cannot hold the stored {name}, which reaches "
            f"{float(value.abs().max()):g}. Use a wider precision, such as 'mixed_float16'."
        )


def _resized_on_loading(
    module: nn.Module, fitting: Mapping[str, Any], misfits: Mapping[str, Any]
) -> list[str]:
    """Those of `misfits` whose shape torch's loader takes over, as it does an observer's."""
    with disposable(module) as copies:
        trial = copies.of(module)
        with contextlib.suppress(RuntimeError, KeyError):  # the shapes below tell what loaded
            trial.load_state_dict({**fitting, **misfits}, strict=False, assign=True)
        loaded = trial.state_dict()
        return [name for name in misfits if _shape(loaded.get(name)) == _shape(misfits[name])]


def _stored_scales(stored: Mapping[str, Any], pairs: Mapping[str, str]) -> dict[str, Any]:
    """Returns the scales of each weight that the file holds quantised, by the module's names."""
    found: dict[str, Any] = collections.defaultdict(dict)
    for name, value in stored.items():
        if name not in pairs and (weight := integrations.weight_of(name)) in pairs:
            last = name.removeprefix(weight.removesuffix("weight"))
            found[weight][pairs[weight].removesuffix("weight") + last] = value
    return found


def match(
    module: nn.Module, stored: Mapping[str, Any], base: Digests | None = None, is_run: bool = False
) -> Match:
    """`base` describes the weights that the file leaves out, and which the module must have.

    With `is_run` they are the state of a run, in which a buffer may have grown, as a queue does.
    """
    own, base = module.state_dict(keep_vars=True), base or {}
    own_scales = integrations.scales_in(own)  # a file may have other kinds of them
    names = {bare_name(name, module): name for name in own if name not in own_scales}
    pairs, held = _pair_names(stored, names), _pair_names(base, names)
    is_same = {n: digest(own, held[n], base[n]) == base[n] for n in held}
    others = [name for name in base if not is_same.get(name)]
    fitting: Any = collections.OrderedDict()
    misfits, unlike = {}, []
    scales, scaled = _stored_scales(stored, pairs), set(own_scales.values())
    for name, target in pairs.items():
        value, present = stored[name], own[target]
        if (target in scaled) != (name in scales):
            unlike.append(target)
        elif not isinstance(present, Tensor):
            fitting[target] = plain.restored(value)
        elif nn.parameter.is_lazy(present) or _shape(value) == _shape(present):
            _require_range(target, value, present.dtype)
            fitting[target] = value
            fitting.update(scales.get(name, {}))
        else:
            misfits[target] = value
    for name in _resized_on_loading(module, fitting, misfits) if misfits else ():
        fitting[name] = misfits.pop(name)
    buffers = dict(module.named_buffers(remove_duplicate=False))
    has_grown = is_run and all(n in buffers and isinstance(v, Tensor) for n, v in misfits.items())
    grown = list(misfits) if has_grown else []
    fitting.update({name: misfits.pop(name) for name in grown})
    misshapen = [
        f"{name} is {_shape(value)} in the file and {_shape(own[name])} here"
        for name, value in misfits.items()
    ]
    # Without versions, some layers would take the values for old ones, and reset them.
    has_versions = hasattr(stored, "_metadata") and all(a == b for a, b in pairs.items())
    fitting._metadata = getattr(stored if has_versions else own, "_metadata", None)
    # A tied weight needs only one of its names, and old files have no counters in their norms.
    found = {id(own[target]) for target in (*pairs.values(), *held.values())}
    needed = [n for n in own if n not in own_scales and not n.endswith("num_batches_tracked")]
    missing = [name for name in needed if id(own[name]) not in found]
    unexpected = [n for n in stored if n not in pairs and integrations.weight_of(n) not in scales]
    kinds = {"missing": missing, "unexpected": unexpected, "misshapen": misshapen}
    kinds["quantised only in the file, or only here"] = unlike
    kinds["of another base than the file was trained on"] = others
    return Match(module, fitting, "".join(_listed(*kind) for kind in kinds.items()), grown)


def as_separate_tensors(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """Safetensors holds no ties. Each name gets a copy, so that a strict load finds them all."""
    tensors, seen = {}, set()
    for name, value in state.items():
        if not isinstance(value, Tensor) or value.is_sparse or value.is_quantized:
            raise TypeError(
                f"{name} is not a dense tensor, so safetensors cannot hold it. Use model.save."
            )
        if value.is_complex() and value.dtype is not torch.complex64:
            raise TypeError(f"safetensors cannot hold {name}, a {value.dtype}. Use model.save.")
        storage = value.untyped_storage()
        is_own = storage.data_ptr() not in seen and storage.nbytes() == value.nbytes
        tensors[name] = (value if is_own else value.clone()).contiguous()
        seen.add(storage.data_ptr())
    return tensors
