"""The models that are timed on a GPU, with random weights and data, and their loops."""

import argparse
import contextlib
import functools
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from benchmarks.processes import Setup, Worker
from benchmarks.workloads import WORKLOADS

RATE = 2e-5
MOST_SECONDS = 450  # of one command
Case = tuple[nn.Module, list[Any]]  # a module and its batches


def _mlp(is_tiny: bool) -> Case:
    batches = [(torch.rand(32, 784), torch.randint(10, (32,))) for _ in range(500)]
    return WORKLOADS["mlp"].module(), batches


def _images(name: str, is_tiny: bool) -> Case:
    from torchvision.models import get_model

    rows, size = (2, 32) if is_tiny else (64, 224)
    batches = [(torch.randn(rows, 3, size, size), torch.randint(10, (rows,))) for _ in range(8)]
    return get_model(name, num_classes=10), batches


def _classifier(is_tiny: bool) -> Case:
    """Of all-MiniLM-L6-v2's size, on short rows that are padded to the longest of each batch."""
    from transformers import BertConfig, BertForSequenceClassification

    width, layers, count = (24, 2, 3) if is_tiny else (384, 6, 300)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    batches = []
    for _ in range(count):
        lengths = torch.empty(32, 1).log_normal_(2.6, 0.5).long().clamp(3, 128)
        mask = (torch.arange(int(lengths.max())) < lengths).long()
        ids, labels = torch.randint(1000, 30000, mask.shape) * mask, torch.randint(77, (32,))
        batches.append({"input_ids": ids, "attention_mask": mask, "labels": labels})
    return BertForSequenceClassification(BertConfig(num_labels=77, **sizes)), batches


def _full_rows(words: int, rows: int, is_tiny: bool) -> list[Any]:
    ids = torch.randint(words, (15, 2, 16) if is_tiny else (15, rows, 256))
    return [{"input_ids": each, "labels": each} for each in ids]


def _language_model(is_tiny: bool) -> Case:
    """Of distilgpt2's size."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=2, n_embd=24) if is_tiny else GPT2Config(n_layer=6)
    return GPT2LMHeadModel(config), _full_rows(config.vocab_size, 16, is_tiny)


def _llama_with_adapter(is_tiny: bool) -> Case:
    """Of SmolLM2-135M's size, with LoRA of rank 8."""
    import peft
    from transformers import LlamaConfig, LlamaForCausalLM

    width, layers = (36, 2) if is_tiny else (576, 30)
    sizes = {"hidden_size": width, "intermediate_size": width * 8 // 3, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    config = LlamaConfig(vocab_size=49152, tie_word_embeddings=True, **sizes, **heads)
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")
    module = peft.get_peft_model(LlamaForCausalLM(config), adapter)
    return module, _full_rows(config.vocab_size, 8, is_tiny)


CASES: dict[str, Callable[[bool], Case]] = {
    "mlp": _mlp,
    "minilm": _classifier,
    "resnet18": functools.partial(_images, "resnet18"),
    "resnet50": functools.partial(_images, "resnet50"),
    "distilgpt2": _language_model,
    "llama-lora": _llama_with_adapter,
}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--half", action="store_true", help="mixed_bfloat16, against autocast")
    parser.add_argument("--tiny", action="store_true", help="small sizes, to try the script")


def prepared(options: argparse.Namespace) -> Case:
    """Makes the model on the host, and starts CUDA. Neither is timed."""
    torch.manual_seed(0)
    torch.set_num_threads(2)
    torch.zeros(1, device="cuda")
    return CASES[options.model](options.tiny)


def loader_of(batches: list[Any], updates: int) -> Iterable[Any]:
    return DataLoader(list(itertools.islice(itertools.cycle(batches), updates)), None)  # type: ignore[arg-type]


def each_tensor(function: Callable[[Tensor], Tensor], batch: Any) -> Any:
    if isinstance(batch, dict):
        return {name: function(tensor) for name, tensor in batch.items()}
    return [function(tensor) for tensor in batch]


def channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def loss_of(forward: Callable[..., Any], batch: Any, is_half: bool) -> Tensor:
    with torch.autocast("cuda", torch.bfloat16, enabled=is_half):
        if isinstance(batch, dict):
            return forward(**batch).loss
        return cross_entropy(forward(batch[0]), batch[1])


def own_loop(module: nn.Module, loader: Any, is_half: bool, is_tuned: bool = False) -> float:
    """A tuned loop has `torch.compile` with CUDA graphs, fused Adam, channels last and no wait."""
    forward: Any = module.cuda().train()
    if is_tuned:
        forward = torch.compile(
            forward.to(memory_format=torch.channels_last), mode="reduce-overhead"
        )
    optimizer = torch.optim.AdamW(module.parameters(), RATE, fused=is_tuned or None)
    total: Any = 0.0
    for batch in loader:
        optimizer.zero_grad()
        moved = each_tensor(_without_waiting if is_tuned else Tensor.cuda, batch)
        loss = loss_of(forward, moved, is_half)
        loss.backward()
        optimizer.step()
        total = total + (loss.detach() if is_tuned else loss.item())
    return float(total) / len(loader)


def _without_waiting(tensor: Tensor) -> Tensor:
    return channels_last(tensor.pin_memory().cuda(non_blocking=True))


def compiled_model(module: nn.Module, batch: Any, is_half: bool, **options: Any) -> Any:
    import ipukeras as ik

    model, loss = ik.Model(module), None if isinstance(batch, dict) else "crossentropy"
    precision = "mixed_bfloat16" if is_half else "float32"
    model.compile("adamw", loss, learning_rate=RATE, precision=precision, **options)
    return model


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    torch.cuda.synchronize()
    began = time.perf_counter()
    result = work()
    torch.cuda.synchronize()
    return time.perf_counter() - began, result


def in_cold_process(deadline: float, setup: Setup, *arguments: Any) -> Any:
    """Returns the result of one run with empty caches, or None if it fails or is too late."""
    if time.perf_counter() > deadline:
        return None
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "IPUKERAS_CACHE_DIR"):
            os.environ[name] = os.path.join(folder, name)
        try:
            with contextlib.closing(Worker(setup, *arguments)) as worker:
                worker.start()
                if worker.finish_or_kill(deadline - time.perf_counter()):
                    return worker.result
                print("A run was stopped, since the command's time is up.", file=sys.stderr)
        except EOFError:  # it has printed why, and the others are still worth timing
            pass
    return None


def heading(options: argparse.Namespace) -> str:
    precision = "mixed_bfloat16" if options.half else "float32"
    return (
        f"{options.model}, {precision}, {torch.cuda.get_device_name()}, torch {torch.__version__}"
    )
