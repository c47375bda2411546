"""All that ipukeras knows of other libraries. Each stands behind one adapter."""

from torch import nn

from ipukeras.compiler_core import LIBRARIES
from ipukeras.integrations import bitsandbytes, diffusers, keras, peft, transformers
from ipukeras.integrations.base import Adapter
from ipukeras.integrations.bitsandbytes import (
    load_state,
    quantised_digest,
    scales_in,
    unharmed,
    weight_of,
)
from ipukeras.integrations.chat import ChatTemplate, shared_length
from ipukeras.integrations.containers import LazyRows, Table, categories_of, is_container, opened
from ipukeras.integrations.datasets import (
    class_label_names,
    in_rows,
    is_dict_of_splits,
    number_columns,
    stored_columns,
    text_labels,
)
from ipukeras.integrations.folders import write_model
from ipukeras.integrations.generation import (
    Generator,
    Prompt,
    generation_options,
    is_processor,
    overridden,
    require_generation,
    require_processor,
    tokenizer_of,
)
from ipukeras.integrations.hub import is_in_folder, weights_files
from ipukeras.integrations.keras import takes_target_first
from ipukeras.integrations.peft import (
    adapter_files,
    load_adapter,
    lone_adapter,
    require_same_adapter,
)
from ipukeras.integrations.processors import (
    processor_files,
    processor_in,
    rebuilt_processor,
    safe_settings,
    stored_processor,
    unpacked,
)
from ipukeras.integrations.schedulers import (
    Scheduler,
    as_scheduler,
    bare_optimizer,
    chooses_own_rate,
)
from ipukeras.integrations.text_scores import TEXT_SCORES, TextScore
from ipukeras.integrations.timm import rate_scales
from ipukeras.integrations.torchmetrics import MetricObject, is_metric_object
from ipukeras.integrations.transformers import (
    as_collator,
    names_a_download,
    rebuilt_module,
)

# A stored module may have its reader import these, which only define layers.
LAYER_MODULES = ("torchvision.models.", "transformers.models.", "transformers.activations")
_ADAPTERS = (
    peft.PeftAdapter,
    transformers.TransformersAdapter,
    diffusers.DiffusersAdapter,
    keras.KerasAdapter,
    Adapter,
)
LIBRARIES.extend([transformers.TransformersLayers(), peft.PeftLayers()])
LIBRARIES.append(bitsandbytes.BitsAndBytesLayers())


def adapter_for(module: nn.Module) -> Adapter:
    """Returns the adapter of the library that `module` belongs to."""
    return next(kind(module) for kind in _ADAPTERS if kind.claims(module))


def inner_adapter(module: nn.Module) -> Adapter:
    """Returns the adapter of the model itself, under any library's wrappers."""
    adapter = adapter_for(module)
    return adapter if adapter.wrapped is None else inner_adapter(adapter.wrapped)


def main_part(module: nn.Module) -> Adapter:
    """Returns the adapter of the first pretrained model in `module`, or else its own."""
    return next(iter(pretrained_parts(module).values()), None) or inner_adapter(module)


def pretrained_parts(module: nn.Module) -> dict[str, Adapter]:
    """Returns the adapters of the pretrained models in `module`, outermost first, by name."""
    return {
        name: transformers.TransformersAdapter(part)
        for name, part in module.named_modules()
        if transformers.TransformersAdapter.claims(part)
    }
