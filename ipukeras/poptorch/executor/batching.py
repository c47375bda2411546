"""One call's rows are divided into micro-batches here, and their results are joined again."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import torch

from ipukeras.poptorch._errors import Error, require
from ipukeras.poptorch.enums import CommGroupType, OutputMode
from ipukeras.poptorch.options import Options


def group_of(replica: int, replicas: int, size: int, kind: CommGroupType) -> int:
    """Returns the group of `size` replicas that holds this one."""
    return replica % (replicas // size) if kind == CommGroupType.Orthogonal else replica // size


def stored_type(tensor: torch.Tensor) -> torch.dtype:
    """An IPU has no 64-bit types. Integers stay wide until they return, since indices must."""
    return torch.float32 if tensor.dtype is torch.float64 else tensor.dtype


def narrowed(output: torch.Tensor) -> torch.Tensor:
    result = output.int() if output.dtype is torch.int64 else output.to(stored_type(output))
    if output.dtype is torch.int64 and not torch.equal(result.long(), output):
        raise Error("An output holds an integer that does not fit in the device's 32 bits.")
    return result


def on_device(tensor: torch.Tensor, device: torch.device, copy: bool) -> torch.Tensor:
    """Returns an input as `forward` sees it. An IPU has no strides, so any `view` must work."""
    moved = tensor.to(device, stored_type(tensor), copy=copy)
    return moved.contiguous() if moved.layout is torch.strided else moved


def is_expanded(tensor: torch.Tensor) -> bool:
    """Says whether elements share memory, so that there is no room for differing values."""
    return any(
        size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )


@dataclasses.dataclass(frozen=True)
class Layout:
    """Dimension 0 of an argument is [iterations, accumulation, input groups, micro-batch]."""

    iterations: int
    accumulation: int
    replicas: int
    input_group_size: int
    input_group_type: CommGroupType

    @classmethod
    def of(cls, options: Options) -> Self:
        if options.replication_factor % options.input_group_size:
            raise ValueError(
                f"input_group_size={options.input_group_size} must divide "
                f"replication_factor={options.replication_factor}."
            )
        return cls(
            options.device_iterations,
            options.Training.gradient_accumulation,
            options.replication_factor,
            options.input_group_size,
            options.input_cgt,
        )

    @property
    def input_groups(self) -> int:
        return self.replicas // self.input_group_size

    @property
    def input_chunks(self) -> int:
        return self.iterations * self.accumulation * self.input_groups

    def check(self, tensor: torch.Tensor) -> None:
        rows = len(tensor) if tensor.dim() else 1
        require(
            rows % self.input_chunks == 0,
            f"Invalid batch dimension: In the input {tensor.shape}, the batch dimension ({rows}) "
            f"must be a multiple of Options.deviceIterations({self.iterations}) * "
            f"(Options.replicationFactor({self.replicas}) / "
            f"Options.inputReplicaGrouping.input_group_size({self.input_group_size})) * "
            f"Options.Training.gradientAccumulation({self.accumulation}) = {self.input_chunks} "
            "because it is used to calculate the batch size which will be executed on the device "
            "in any given iteration. poptorch.DataLoader makes such batches.",
        )

    def split(self, tensors: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
        """Returns each micro-batch's views, in order of iteration, accumulation and replica."""
        count = self.input_chunks
        chunks = [tensor.tensor_split(count) if count > 1 else (tensor,) for tensor in tensors]
        groups = [
            group_of(replica, self.replicas, self.input_group_size, self.input_group_type)
            for replica in range(self.replicas)
        ]
        return [
            [pieces[start + group] for pieces in chunks]
            for start in range(0, count, self.input_groups)
            for group in groups
        ]


class Collector:
    """Keeps what an output mode returns of one tensor, given each micro-batch's value in turn."""

    def __init__(self, mode: OutputMode, period: int, replicas: int) -> None:
        self._mode, self._period, self._replicas = mode, period, replicas
        self._pieces: list[torch.Tensor] = []
        self._seen = 0

    def add(self, value: torch.Tensor) -> None:
        step, replica = divmod(self._seen, self._replicas)
        self._seen += 1
        if self._mode == OutputMode.EveryN:
            if (step + 1) % self._period == 0:
                self._pieces.append(value)
        elif self._mode == OutputMode.All or step == 0:
            self._pieces.append(value)
        elif self._mode == OutputMode.Sum:
            self._pieces[replica] = self._pieces[replica] + value
        else:
            self._pieces[replica] = value

    def result(self, is_constant: bool = False) -> torch.Tensor:
        first, *others = self._pieces
        if not others or (is_constant and all(torch.equal(first, other) for other in others)):
            return first.cpu()
        return (torch.cat if first.dim() else torch.stack)(self._pieces).cpu()


class OutputTensor(torch.Tensor):
    """An output explains why `backward` is not for it. Whatever is made of it is a plain tensor."""

    __torch_function__ = torch.nn.Parameter.__torch_function__

    def backward(self, *args: Any, **kwargs: Any) -> None:
        raise Error(
            "backward() cannot be called explicitly on outputs of a PopTorch model. If you're "
            "using a trainingModel, the backwards pass is performed automatically when invoking "
            "the model. An inferenceModel has no gradients."
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.detach())

    def __format__(self, format_spec: str) -> str:
        return format(self.detach(), format_spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.detach().clone()
