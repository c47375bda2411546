"""The models that the benchmarks share, each with random data of its shape."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from examples import fashion_mnist


@dataclasses.dataclass(frozen=True)
class Workload:
    make: Callable[[], nn.Module]
    batch_size: int
    inputs: Callable[[int], Tensor]  # for a count of rows
    classes: int = 10
    batches: int = 5  # for a timed run of a second or two

    def module(self) -> nn.Module:
        """The same weights every time."""
        torch.manual_seed(0)
        return self.make()

    def data(self, batches: int) -> tuple[Tensor, Tensor]:
        torch.manual_seed(1)
        rows = batches * self.batch_size
        return self.inputs(rows), torch.randint(self.classes, (rows,))


def logits(output: Any) -> Tensor:
    return getattr(output, "logits", output)


def _mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def _resnet() -> nn.Module:
    from torchvision.models import resnet18

    return resnet18(num_classes=10)


def _bert() -> nn.Module:
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 1024}
    return BertForSequenceClassification(BertConfig(num_hidden_layers=4, **sizes))


WORKLOADS = {
    "mlp": Workload(_mlp, 32, lambda rows: torch.rand(rows, 784), batches=1000),
    "cnn": Workload(
        fashion_mnist.network, 128, lambda rows: torch.rand(rows, 1, 28, 28), batches=25
    ),
    "resnet": Workload(_resnet, 16, lambda rows: torch.randn(rows, 3, 128, 128)),
    "bert": Workload(_bert, 16, lambda rows: torch.randint(1000, 30000, (rows, 128)), classes=2),
}


def _vgg() -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in ((3, 64), (64, 128), (128, 256)):
        for width in (before, after):
            layers += [nn.Conv2d(width, after, 3, padding=1), nn.GroupNorm(8, after), nn.SiLU()]
        layers.append(nn.AvgPool2d(2))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(256 * 4 * 4, 10))


def _vit() -> nn.Module:
    from torchvision.models import VisionTransformer

    sizes = {"num_layers": 4, "num_heads": 4, "hidden_dim": 192, "mlp_dim": 768}
    return VisionTransformer(image_size=64, patch_size=8, dropout=0.1, num_classes=10, **sizes)


def _convnext() -> nn.Module:
    from torchvision.models.convnext import CNBlockConfig, ConvNeXt

    stages = [CNBlockConfig(64, 128, 2), CNBlockConfig(128, 256, 2), CNBlockConfig(256, None, 2)]
    return ConvNeXt(stages, num_classes=10)


def _gpt() -> nn.Module:
    from transformers import GPT2Config, GPT2ForSequenceClassification

    tokens = {"vocab_size": 8000, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    config = GPT2Config(n_layer=4, n_embd=256, n_head=4, n_positions=128, use_cache=False, **tokens)
    return GPT2ForSequenceClassification(config)


# These show whether the gains carry over to other models.
OTHERS = {
    "convnext": Workload(_convnext, 16, lambda rows: torch.randn(rows, 3, 128, 128)),
    "gpt": Workload(_gpt, 16, lambda rows: torch.randint(2, 8000, (rows, 128)), classes=2),
    "vgg": Workload(_vgg, 32, lambda rows: torch.randn(rows, 3, 32, 32)),
    "vit": Workload(_vit, 32, lambda rows: torch.randn(rows, 3, 64, 64)),
}
