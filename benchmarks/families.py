"""Builds the training step of each family of models with Inductor, and compares it with eager.

python -m benchmarks.families [NAME ...]
"""

import argparse
import copy
import functools
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

import ipukeras as ik

ROWS, TOKENS, WORDS = 3, 7, 37
TOLERANCE = 1e-3  # of the distance that training has moved the weights and buffers


class Case(NamedTuple):
    module: nn.Module
    x: Any
    y: Any = None
    loss: Any = None


class _Constants(nn.Linear):
    def __init__(self) -> None:
        super().__init__(5, 4)
        self.offset = torch.rand(4)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = (super().forward(x) + self.offset) * torch.tensor(2.0)
        hidden[:, 3] = 0
        return hidden[:, [2, 0, 1]]


def _constants() -> Case:
    loss = nn.CrossEntropyLoss(torch.tensor([0.2, 1.0, 3.0]))
    return Case(_Constants(), torch.randn(ROWS, 5), torch.arange(ROWS), loss)


_BERT = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
_BERT |= {"num_hidden_layers": 2}
# The class, its sizes, and the layers that get adapters.
_TRANSFORMERS: dict[str, tuple[str, dict[str, Any], list[str]]] = {
    "bert": ("BertForSequenceClassification", _BERT, ["query"]),
    "distilbert": (
        "DistilBertForSequenceClassification",
        {"dim": 16, "hidden_dim": 24, "n_heads": 2, "n_layers": 2},
        ["q_lin"],
    ),
    "roberta": ("RobertaForSequenceClassification", _BERT, ["query"]),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "decoder_start_token_id": 0},
        ["q"],
    ),
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 16, "n_head": 2, "n_layer": 2}, ["c_attn"]),
    "llama": ("LlamaForCausalLM", _BERT | {"num_key_value_heads": 1}, ["q_proj", "v_proj"]),
}


def _tokens() -> dict[str, torch.Tensor]:
    lengths = torch.tensor([TOKENS, 4, 2])[:, None]
    mask = (torch.arange(TOKENS) < lengths).long()
    return {"input_ids": torch.randint(3, WORDS, mask.shape), "attention_mask": mask}


def _transformer(name: str, has_adapters: bool) -> Case:
    import peft
    import transformers

    class_name, sizes, adapted = _TRANSFORMERS[name]
    kind, x = getattr(transformers, class_name), _tokens()
    special = {"bos_token_id": 1, "eos_token_id": 2}
    module = kind(kind.config_class(vocab_size=WORDS, **special, **sizes))
    x["labels"] = x["input_ids"].masked_fill(x["attention_mask"] == 0, -100)
    task = "SEQ_2_SEQ_LM" if name == "t5" else "CAUSAL_LM"
    if "Classification" in class_name:
        x["labels"], task = torch.tensor([0, 1, 1]), "SEQ_CLS"
    if has_adapters:
        options = {"r": 2, "lora_dropout": 0.1, "fan_in_fan_out": name == "gpt2"}
        lora = peft.LoraConfig(task_type=task, target_modules=adapted, **options)
        module = peft.get_peft_model(module, lora)
    return Case(module, x)


def _on_images(module: nn.Module, side: int = 64) -> Case:
    return Case(module, torch.randn(ROWS, 3, side, side), torch.arange(ROWS), "crossentropy")


def _vit() -> Case:
    import transformers

    config = transformers.ViTConfig(image_size=16, patch_size=8, num_labels=3, **_BERT)
    return _on_images(transformers.ViTForImageClassification(config), 16)


def _torchvision(name: str) -> Case:
    import torchvision

    return _on_images(torchvision.models.get_model(name, num_classes=3))


def _timm(name: str) -> Case:
    import timm

    return _on_images(timm.create_model(name, num_classes=3, drop_path_rate=0.1))


def _bert_application() -> Case:
    import transformers

    shape = transformers.BertConfig(vocab_size=WORDS, **_BERT)
    module = ik.applications.Bert(architecture=shape, classes=3).module
    return Case(module, _tokens(), torch.arange(ROWS), "crossentropy")


def _yolo_application() -> Case:
    module = ik.applications.YOLOv4P5(classes=2, variant="nano", image_size=128).module
    corners = torch.rand(ROWS, 2, 2) * 60
    boxes = torch.cat([corners, corners + 8 + torch.rand(ROWS, 2, 2) * 50], 2)
    targets = {"boxes": boxes, "labels": torch.tensor([[0, 1], [1, -1], [0, 0]])}
    return Case(module, torch.randint(255, (ROWS, 3, 128, 128), dtype=torch.uint8), targets)


FAMILIES: dict[str, Callable[[], Case]] = {
    "constants": _constants,
    **{name: functools.partial(_transformer, name, False) for name in _TRANSFORMERS},
    **{f"{name}-lora": functools.partial(_transformer, name, True) for name in _TRANSFORMERS},
    "vit": _vit,
    "torchvision-resnet": functools.partial(_torchvision, "resnet18"),
    "torchvision-mobilenet": functools.partial(_torchvision, "mobilenet_v3_small"),
    "timm-convnext": functools.partial(_timm, "test_convnext"),
    "timm-efficientnet": functools.partial(_timm, "test_efficientnet"),
    "application-resnet": lambda: _on_images(ik.applications.ResNet(classes=3).module),
    "application-bert": _bert_application,
    "application-yolo": _yolo_application,
}


def difference(name: str) -> float:
    """Between the tiers after two updates with dropout, as a share of what those have changed."""
    torch.manual_seed(0)
    case, states = FAMILIES[name](), []
    for jit_compile in (True, False):
        model = ik.Model(copy.deepcopy(case.module))
        options = {"jit_compile": jit_compile, "device": "cpu", "seed": 0, "clip_norm": 1.0}
        model.compile("sgd", case.loss, learning_rate=0.01, **options)  # type: ignore[arg-type]
        model.fit(case.x, case.y, ROWS, epochs=2, verbose=0)
        runner = model._state.compiled("comparing").runner
        assert len(runner.jit.compilations) == jit_compile
        states.append(model.module)

    def distance(first: nn.Module, second: nn.Module, tensors: str) -> float:
        pairs = zip(getattr(first, tensors)(), getattr(second, tensors)(), strict=True)
        return (
            sum(float((a.detach() - b.detach()).double().square().sum()) for a, b in pairs) ** 0.5
        )

    ours, eager = states
    return max(
        distance(ours, eager, tensors) / (distance(case.module, eager, tensors) or 1e-9)
        for tensors in ("parameters", "buffers")
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(FAMILIES))
    differences = []
    for name in parser.parse_args().names or FAMILIES:
        began = time.perf_counter()
        differences.append(difference(name))
        print(f"{name}: {differences[-1]:.1e} in {time.perf_counter() - began:.0f} s", flush=True)
    return int(not all(each < TOLERANCE for each in differences))


if __name__ == "__main__":
    sys.exit(main())
