"""Sees through PEFT's wrapper, and loads its files."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from ipukeras.compiler_core import listed
from ipukeras.integrations.base import Adapter, is_instance

_SCALING = ("peft_type", "r", "lora_alpha", "use_rslora", "use_dora", "alpha_pattern")


class PeftAdapter(Adapter):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.wrapped = module.get_base_model()

    @staticmethod
    def claims(module: nn.Module) -> bool:
        return is_instance(module, "peft.peft_model", "PeftModel")

    def load_own_weights(self, stored: Mapping[str, Any], path: Path) -> bool:
        """PEFT leaves the adapter's name out of the names in its files."""
        import peft

        module, present = self.module, self.module.state_dict().keys()
        has_prefix = all(name.startswith(("base_model.", "prompt_")) for name in stored)
        if not has_prefix or stored.keys() <= present:
            return False
        has_embeddings = any(".base_layer." in name or name in present for name in stored)
        own = peft.get_peft_model_state_dict(
            module, adapter_name=module.active_adapter, save_embedding_layers=has_embeddings
        )
        shapes = [{(n, tuple(value.shape)) for n, value in each.items()} for each in (own, stored)]
        problems = sorted({".".join(name.split(".")[-3:]) for name, _ in shapes[0] ^ shapes[1]})
        if (file := path.with_name("adapter_config.json")).exists():
            theirs = json.loads(file.read_bytes())
            ours = module.peft_config[module.active_adapter].to_dict()
            problems += [n for n in _SCALING if n in theirs and theirs[n] != ours.get(n)]
        if problems:
            raise ValueError(
                f"The adapter in {path} differs from the module's in {listed(problems)}."
            )
        peft.set_peft_model_state_dict(module, dict(stored), module.active_adapter)
        return True
