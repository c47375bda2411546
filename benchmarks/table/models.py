"""Each kind of model at two sizes, with random weights, so that nothing is downloaded."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from benchmarks.table import networks
from benchmarks.table.data import PADDING, Workload, classes, rows_of, texts

SIZES = ("small", "large")
IMAGES = 256


def transformer(name: str, **settings: Any) -> Any:
    import transformers

    kind = getattr(transformers, name)
    return kind(kind.config_class(**settings))


def with_statistics(module: Any, x: torch.Tensor) -> Any:
    """Without statistics in its batch norms, a deep network's values vanish or explode."""
    torch.optim.swa_utils.update_bn([x], module)
    return module


def shape(layers: int, width: int, heads: int, inner: int) -> dict[str, int]:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": heads}
    return sizes | {"intermediate_size": inner}


MINILM = shape(6, 384, 12, 1536)
_SPECIAL_TOKENS = {"pad_token_id": PADDING, "bos_token_id": 1, "eos_token_id": 2}


def _encoder(name: str, batch_size: int, **settings: Any) -> Workload:
    module = transformer(name, num_labels=10, **settings)
    return Workload(module, batch_size, texts("classes", module.config.vocab_size), None)


def _language_model(name: str, words: int, task: str = "tokens", **settings: Any) -> Workload:
    module = transformer(name, vocab_size=words, **_SPECIAL_TOKENS, **settings)
    return Workload(module, 8, texts(task, words), None, most_predicted=8)


def _lora(name: str, words: int, **settings: Any) -> Workload:
    import peft

    workload = _language_model(name, words, **settings)
    options = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")
    workload.module = peft.get_peft_model(workload.module, options)
    return workload


def _embeddings(entries: int, width: int) -> Workload:
    rows = rows_of(torch.randint(entries, (2**20, 2)), classes(2**20))
    return Workload(networks.Recommender(entries, width), 1024, rows)


def _torchvision(name: str, side: int, batch_size: int) -> Workload:
    from torchvision.models import get_model

    images = torch.randn(IMAGES, 3, side, side)
    module = with_statistics(get_model(name, num_classes=10), images[:8])
    return Workload(module, batch_size, rows_of(images, classes(IMAGES)))


def _frozen(name: str, side: int, batch_size: int) -> Workload:
    workload = _torchvision(name, side, batch_size)
    workload.module.requires_grad_(False).get_submodule("fc").requires_grad_(True)
    return workload


def _detector(variant: str, side: int, batch_size: int) -> Workload:
    import ipukeras as ik

    module = ik.applications.YOLOv4P5(classes=10, variant=variant, image_size=side).module
    corners = torch.rand(IMAGES, 4, 2) * side / 2
    boxes = torch.cat([corners, corners + 8 + torch.rand(IMAGES, 4, 2) * side / 3], 2)
    targets = {"boxes": boxes, "labels": torch.randint(10, (IMAGES, 4))}
    images = torch.randint(256, (IMAGES, 3, side, side), dtype=torch.uint8)
    return Workload(
        with_statistics(module, images[:8]),
        batch_size,
        rows_of(images, targets),
        None,
        most_predicted=64,
    )


def _vit(side: int, batch_size: int, **settings: Any) -> Workload:
    module = transformer("ViTForImageClassification", image_size=side, num_labels=10, **settings)
    columns = torch.randn(IMAGES, 3, side, side), classes(IMAGES)
    return Workload(module, batch_size, rows_of(*columns, names=("pixel_values", "labels")), None)


def _recurrent(kind: type, steps: int, *sizes: int) -> Workload:
    rows = rows_of(torch.randint(10_000, (2**15, steps)), classes(2**15))
    return Workload(networks.Recurrent(kind, 10_000, *sizes), 32, rows)


def _unet(widths: list[int], side: int, batch_size: int) -> Workload:
    rows = rows_of(torch.randn(IMAGES, 3, side, side), torch.randint(3, (IMAGES, side, side)))
    return Workload(networks.UNet(widths), batch_size, rows, most_predicted=64)


def _transposed(widths: list[int]) -> Workload:
    side = 4 * 2 ** len(widths)
    rows = rows_of(torch.randn(1024, 100, 1, 1), torch.rand(1024, 3, side, side) * 2 - 1)
    return Workload(networks.generator(widths), 64, rows, "mse", most_predicted=64)


def _signals(widths: list[int], length: int) -> Workload:
    rows = rows_of(torch.randn(2048, 12, length), classes(2048))
    return Workload(networks.signal_classifier(widths), 32, rows)


def _speech(layers: int, width: int) -> Workload:
    sizes = {"encoder_layers": layers, "d_model": width, "encoder_ffn_dim": 4 * width}
    sizes |= {"encoder_attention_heads": width // 64, "num_labels": 10}
    rows = rows_of(torch.randn(64, 80, 3000), classes(64), names=("input_features", "labels"))
    return Workload(transformer("WhisperForAudioClassification", **sizes), 1, rows, None)


def _tabular(widths: list[int], batch_size: int) -> Workload:
    rows = rows_of(torch.randn(2**17, widths[0]), classes(2**17))
    return Workload(networks.tabular(widths), batch_size, rows)


_SMALL_BART = {"d_model": 256, "encoder_layers": 2, "decoder_layers": 2}
_SMALL_BART |= {"encoder_ffn_dim": 1024, "encoder_attention_heads": 4}
_SMALL_BART |= {"decoder_ffn_dim": 1024, "decoder_attention_heads": 4}

KINDS: dict[str, tuple[Callable[[], Workload], Callable[[], Workload]]] = {
    "encoder": (
        partial(
            _encoder,
            "DistilBertForSequenceClassification",
            16,
            n_layers=4,
            dim=256,
            n_heads=4,
            hidden_dim=1024,
        ),
        partial(_encoder, "BertForSequenceClassification", 16, **MINILM),
    ),
    "decoder": (
        partial(_language_model, "GPT2LMHeadModel", 8000, n_layer=4, n_embd=256, n_head=4),
        partial(_language_model, "LlamaForCausalLM", 32_000, **shape(6, 512, 8, 1376)),
    ),
    "encoder-decoder": (
        partial(_language_model, "BartForConditionalGeneration", 8000, "summaries", **_SMALL_BART),
        partial(_language_model, "T5ForConditionalGeneration", 32_128, "summaries"),
    ),
    "lora": (
        partial(_lora, "LlamaForCausalLM", 8000, **shape(4, 256, 4, 688)),
        partial(_lora, "Qwen2ForCausalLM", 32_000, **shape(8, 576, 9, 1536), num_key_value_heads=3),
    ),
    "embeddings": (partial(_embeddings, 50_000, 32), partial(_embeddings, 300_000, 64)),
    "frozen": (partial(_frozen, "resnet18", 128, 16), partial(_frozen, "resnet50", 160, 16)),
    "depthwise": (
        partial(_torchvision, "mobilenet_v3_small", 128, 16),
        partial(_torchvision, "efficientnet_b0", 160, 16),
    ),
    "detector": (partial(_detector, "nano", 160, 4), partial(_detector, "small", 256, 4)),
    "vit": (
        partial(_vit, 128, 8, **shape(6, 192, 3, 768)),
        partial(_vit, 224, 4, **shape(12, 384, 6, 1536)),
    ),
    "lstm": (
        partial(_recurrent, nn.LSTM, 64, 128, 1, 1),
        partial(_recurrent, nn.LSTM, 128, 256, 2, 2),
    ),
    "gru": (
        partial(_recurrent, nn.GRU, 64, 128, 1, 1),
        partial(_recurrent, nn.GRU, 128, 256, 2, 2),
    ),
    "residual": (
        partial(_torchvision, "resnet18", 96, 16),
        partial(_torchvision, "resnet50", 160, 8),
    ),
    "grouped": (
        partial(_torchvision, "regnet_x_400mf", 96, 16),
        partial(_torchvision, "resnext50_32x4d", 160, 8),
    ),
    "u-shaped": (
        partial(_unet, [16, 32, 64, 128], 64, 8),
        partial(_unet, [32, 64, 128, 256, 512], 128, 4),
    ),
    "transposed": (partial(_transposed, [256, 128, 64]), partial(_transposed, [512, 256, 128, 64])),
    "conv1d": (partial(_signals, [32, 64, 128], 500), partial(_signals, [64, 128, 256, 512], 1000)),
    "speech": (partial(_speech, 2, 192), partial(_speech, 4, 384)),
    "tabular": (
        partial(_tabular, [54, 256, 128], 256),
        partial(_tabular, [200, 1024, 512, 256], 1024),
    ),
}

# These are compared with onnxruntime.
SERVED: dict[str, Callable[[], Workload]] = {
    "resnet50": partial(_torchvision, "resnet50", 224, 8),
    "minilm": partial(_encoder, "BertForSequenceClassification", 32, **MINILM),
}


def converged() -> tuple[Workload, Workload]:
    """An MLP that is so sure of every row that its gradients are denormal, and a fresh one.

    Its last layer is solved for a margin of 95 between logits, and exp(-95) is denormal.
    """

    def mlp() -> nn.Sequential:
        hidden = nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU()
        return nn.Sequential(*hidden, nn.Linear(512, 10))

    sure, centres, labels = mlp(), torch.randn(10, 784), classes(2**15)
    with torch.no_grad():
        sure[-1].weight.copy_(95 * torch.linalg.pinv(sure[:-1](centres)).T)
    x = centres[labels] + 0.01 * torch.randn(len(labels), 784)
    # Labels that have nothing to do with the rows keep the fresh one from converging.
    return Workload(sure, 128, rows_of(x, labels)), Workload(
        mlp(), 128, rows_of(x, classes(len(x)))
    )
