"""Which kernels suit this processor. Its features decide, never a clock, so every run agrees."""

import functools
from collections.abc import Mapping

import torch

_NATIVE_HALVES = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}


@functools.cache
def _traits() -> dict[str, bool]:
    features = torch.cpu.get_capabilities()
    traits = {
        f"native {dtype}": any(features.get(name) for name in names)
        for dtype, names in _NATIVE_HALVES.items()
    }
    # MKL uses AVX-512 only on Intel's processors, and is half as fast as oneDNN on others.
    is_slighted = torch.backends.mkl.is_available() and "AMD" in str(features.get("cpu_name"))
    return traits | {"slow BLAS": is_slighted and bool(features.get("avx512_f"))}


class Kernels:
    """One run's choices. They affect rounding, so a backup stores `choices` and restores them."""

    def __init__(self) -> None:
        self.choices: dict[str, int] = {}

    def has(self, trait: str) -> bool:
        if trait not in self.choices:
            self.choices[trait] = int(_traits()[trait])
        return bool(self.choices[trait])

    def traits(self) -> Mapping[str, bool]:
        return {trait: self.has(trait) for trait in _traits()}

    def widens(self, dtype: torch.dtype, device: torch.device) -> bool:
        """Whether products of `dtype` are better computed in float32."""
        return device.type == "cpu" and not self.has(f"native {dtype}")
