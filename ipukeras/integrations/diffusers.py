"""Reads the weights of a diffusers model as its own loader does."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ipukeras.integrations.base import Adapter, is_instance


class DiffusersAdapter(Adapter):
    @staticmethod
    def claims(module: nn.Module) -> bool:
        return is_instance(module, "diffusers.models.modeling_utils", "ModelMixin")

    def converted(self, stored: Mapping[str, Any]) -> Mapping[str, Any]:
        """Many published autoencoders have older names in their attention."""
        self.module._fix_state_dict_keys_on_load(state := dict(stored))
        return state
