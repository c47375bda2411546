"""Times a plain loop on a CUDA device with each technique alone, to rank them.

A technique's rounds take turns with the plain loop's, after a first pass over the batches. The time
of that pass, which compiles or captures, is given apart. A bound is no technique: it changes the
result, and shows the most that one could gain.
"""

import argparse
import contextlib
import copy
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import gpu_workloads as workloads
from benchmarks.timing import interleave, ratios, spread


class Plain:
    """Each technique changes one of its methods."""

    def __init__(self, module: nn.Module, batches: list[Any], is_half: bool) -> None:
        self.module, self.batches, self.is_half = module.cuda().train(), batches, is_half
        self.optimizer = torch.optim.AdamW(module.parameters(), workloads.RATE)
        self.prepare()

    def prepare(self) -> None:
        pass

    @staticmethod
    def applies(module: nn.Module, batch: Any) -> bool:
        return True

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.cuda()

    def passes(self, batch: Any) -> Tensor:
        self.optimizer.zero_grad()
        loss = workloads.loss_of(self.module, batch, self.is_half)
        loss.backward()
        return loss.detach()

    def read(self, loss: Tensor) -> Any:
        return loss.item()

    def run(self) -> None:
        for batch in self.batches:
            loss = self.passes(workloads.each_tensor(self.upload, batch))
            self.optimizer.step()
            self.read(loss)


class NoWaits(Plain):
    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.pin_memory().cuda(non_blocking=True)

    def read(self, loss: Tensor) -> Any:
        return loss


class UploadStream(NoWaits):
    """It can gain only where the host does not wait, so compare it with that row."""

    def prepare(self) -> None:
        self._side = torch.cuda.Stream()

    def upload(self, tensor: Tensor) -> Tensor:
        with torch.cuda.stream(self._side):
            result = super().upload(tensor)
        torch.cuda.current_stream().wait_stream(self._side)
        result.record_stream(torch.cuda.current_stream())
        return result


class FusedAdam(Plain):
    def prepare(self) -> None:
        self.optimizer = torch.optim.AdamW(self.module.parameters(), workloads.RATE, fused=True)


class Graphs(Plain):
    """Has one graph of both passes for each shape, with no guards."""

    def prepare(self) -> None:
        self._graphs: dict[Any, Any] = {}
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def passes(self, batch: Any) -> Tensor:
        tensors = list(batch.values() if isinstance(batch, dict) else batch)
        if (shapes := tuple(each.shape for each in tensors)) not in self._graphs:
            super().passes(batch)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, self._pool, self._stream):
                loss = super().passes(batch)
            gradients = [weight.grad for weight in self.module.parameters()]
            self._graphs[shapes] = graph, tensors, loss, gradients
        graph, inputs, loss, gradients = self._graphs[shapes]
        for kept, new in zip(inputs, tensors, strict=True):
            kept.copy_(new)
        graph.replay()
        for weight, gradient in zip(self.module.parameters(), gradients, strict=True):
            weight.grad = gradient
        return loss


class ChannelsLast(Plain):
    @staticmethod
    def applies(module: nn.Module, batch: Any) -> bool:
        return any(isinstance(layer, nn.Conv2d) for layer in module.modules())

    def prepare(self) -> None:
        self.module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def upload(self, tensor: Tensor) -> Tensor:
        return workloads.channels_last(tensor.cuda())


class FusedGelu(Plain):
    @staticmethod
    def _layers(module: nn.Module) -> list[nn.Module]:
        from transformers.activations import NewGELUActivation

        return [layer for layer in module.modules() if isinstance(layer, NewGELUActivation)]

    @staticmethod
    def applies(module: nn.Module, batch: Any) -> bool:
        return bool(FusedGelu._layers(module))

    def prepare(self) -> None:
        for layer in self._layers(self.module):
            layer.forward = functools.partial(nn.functional.gelu, approximate="tanh")


class CompiledBlocks(Plain):
    @staticmethod
    def _blocks(module: nn.Module) -> Iterator[nn.Module]:
        """Yields the members of each list of like blocks."""
        children = list(module.children())
        is_list = isinstance(module, nn.ModuleList | nn.Sequential) and len(children) > 1
        if is_list and len(set(map(type, children))) == 1:
            yield from children
        else:
            yield from (block for child in children for block in CompiledBlocks._blocks(child))

    @staticmethod
    def applies(module: nn.Module, batch: Any) -> bool:
        return any(True for _ in CompiledBlocks._blocks(module))

    def prepare(self) -> None:
        for block in self._blocks(self.module):
            block.compile()


class TensorCores(Plain):
    """TF32 keeps 10 bits. `gpu_products` times products that keep float32's accuracy."""

    def run(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(torch.set_float32_matmul_precision, "highest")
            torch.set_float32_matmul_precision("high")
            super().run()


class NoPadding(Plain):
    """Cuts each batch to its mean length, so that it has as many positions as real tokens."""

    @staticmethod
    def applies(module: nn.Module, batch: Any) -> bool:
        return isinstance(batch, dict) and "attention_mask" in batch

    def prepare(self) -> None:
        def cut(batch: dict[str, Tensor]) -> Any:
            length = round(batch["attention_mask"].sum(1).float().mean().item())
            return workloads.each_tensor(lambda t: t[:, :length] if t.ndim > 1 else t, batch)

        self.batches = list(map(cut, self.batches))


class EagerFit(Plain):
    def prepare(self) -> None:
        given = self.module, self.batches[0], self.is_half
        self._model = workloads.compiled_model(*given, jit_compile=False)

    def run(self) -> None:
        self._model.fit(workloads.loader_of(self.batches, len(self.batches)), verbose=0)


TECHNIQUES: dict[str, type[Plain]] = {
    "no waits": NoWaits,
    "no waits, and a stream for uploads": UploadStream,
    "fused Adam": FusedAdam,
    "CUDA graphs": Graphs,
    "fit without graphs": EagerFit,
    "channels last": ChannelsLast,
    "fused GELU": FusedGelu,
    "bound: products in TF32": TensorCores,
    "bound: no padding": NoPadding,
    "Inductor by repeated block": CompiledBlocks,
}


def _compare(options: argparse.Namespace, name: str) -> Callable[[], str]:
    module, batches = workloads.prepared(options)
    count = 2 if options.tiny else 500 if options.model == "mlp" else 30
    batches = list(workloads.loader_of(batches, count))

    def measure() -> str:
        if not TECHNIQUES[name].applies(module, batches[0]):
            return "does not apply | |"
        kinds = {"plain": Plain, name: TECHNIQUES[name]}
        loops = {
            key: kind(copy.deepcopy(module), batches, options.half) for key, kind in kinds.items()
        }
        runs = {key: functools.partial(workloads.timed, loop.run) for key, loop in loops.items()}
        first = {key: run()[0] for key, run in runs.items()}
        seconds = interleave(runs, 3, warm_up=False)
        gain, best = spread(ratios(seconds["plain"], seconds[name])), min(seconds[name])
        return f"{gain} | {1000 * best / count:.2f} | {first[name] - best:.1f}"

    return measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=workloads.CASES)
    parser.add_argument("--only", nargs="+", choices=TECHNIQUES, default=list(TECHNIQUES))
    workloads.add_options(parser)
    options, deadline = parser.parse_args(), time.perf_counter() + workloads.MOST_SECONDS
    print(workloads.heading(options))
    print("| Technique | Plain loop's time / this | ms an update | Seconds to start |")
    print("|---|---|---|---|")
    for name in options.only:
        cells = workloads.in_cold_process(deadline, _compare, options, name)
        print(f"| {name} | {cells or 'no result | |'} |", flush=True)


if __name__ == "__main__":
    main()
