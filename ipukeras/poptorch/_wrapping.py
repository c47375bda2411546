"""These functions make executors, and answer questions about hardware."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ipukeras.compiler_core import PathLike
from ipukeras.poptorch._errors import require, require_int
from ipukeras.poptorch.enums import ConnectionType
from ipukeras.poptorch.executor.poplar_executor import PoplarExecutor
from ipukeras.poptorch.forward.forward_pass import mark_loss
from ipukeras.poptorch.options import Options
from ipukeras.poptorch.saving import archive


def _module_of(model: nn.Module | PoplarExecutor) -> nn.Module:
    return model._user_model if isinstance(model, PoplarExecutor) else model


def trainingModel(
    model: nn.Module | PoplarExecutor,
    options: Options | None = None,
    optimizer: torch.optim.Optimizer | None = None,
) -> PoplarExecutor:
    """Returns an executor that trains on the loss in `forward`, by default with SGD(lr=0.01)."""
    return PoplarExecutor(_module_of(model), options, training=True, optimizer=optimizer)


def inferenceModel(
    model: nn.Module | PoplarExecutor, options: Options | None = None
) -> PoplarExecutor:
    """Returns an executor whose calls run `forward`. It does not call `eval()`."""
    return PoplarExecutor(_module_of(model), options, training=False)


class _ModelWithLoss(nn.Module):
    def __init__(self, model: nn.Module, loss: Callable[[Any, Any], torch.Tensor]) -> None:
        super().__init__()
        self.model = model
        self.loss = loss

    def forward(self, input: Any, target: Any) -> tuple[Any, torch.Tensor]:
        output = self.model(input)
        return output, mark_loss(self.loss(output, target))


def trainingModelWithLoss(
    model: nn.Module,
    loss: Callable[[Any, Any], torch.Tensor],
    options: Options | None = None,
    optimizer: torch.optim.Optimizer | None = None,
) -> PoplarExecutor:
    """Returns an executor that takes (input, target) and returns (output, loss)."""
    model = _module_of(model)
    return PoplarExecutor(_ModelWithLoss(model, loss), options, True, optimizer, user_model=model)


def load(
    filename: PathLike,
    edit_opts_fn: Callable[[Options], Any] | None = None,
    *,
    model: nn.Module | None = None,
    loss: Callable[[Any, Any], torch.Tensor] | None = None,
) -> PoplarExecutor:
    """Returns the compiled executor in a file. No code in the file is run.

    `model` receives the stored weights, and takes the stored module's place. `loss` takes the
    place of the one that `trainingModelWithLoss` was given.
    """
    contents = archive.read(filename)
    require(
        "model" in contents,
        f"{filename} is a valid PopTorch file but was created with 'export_model=False': wrap the "
        "model yourself and call its loadExecutable().",
    )
    options = contents["options"].clone()
    if options.connection_type == ConnectionType.Never:
        options.connectionType(ConnectionType.Always)
    if edit_opts_fn is not None:
        edit_opts_fn(options)
    stored, stored_inner, optimizer = contents["model"]
    require(
        loss is None or stored is not stored_inner,
        f"loss= has no use: {filename} is not from trainingModelWithLoss.",
    )
    module = user_model = stored_inner if model is None else model
    needed = [optimizer, stored_inner] if model is None else [optimizer]
    if isinstance(stored, _ModelWithLoss):
        if loss is None:
            loss = stored.loss
            needed.append(loss)
        module = _ModelWithLoss(user_model, loss)
    advice = "Import it before loading, or pass your own: poptorch.load(file, model=..., loss=...)."
    archive.require_known(filename, needed, advice)
    archive.move_weights(stored, module, optimizer)
    executor = PoplarExecutor(module, options, contents["training"], optimizer, user_model)
    executor._restore(contents).optimizer.write(contents["optimizer_state"])
    return executor


def ipuHardwareIsAvailable(num_ipus: int = 1) -> bool:
    """Returns False, unless `IPUKERAS_PRETEND_IPU=1` is set for a script that needs hardware."""
    require_int("num_ipus", num_ipus)
    return os.environ.get("IPUKERAS_PRETEND_IPU") == "1"


def ipuHardwareVersion() -> int:
    """Returns 0, which means no IPU, or 2 under `IPUKERAS_PRETEND_IPU=1`."""
    return 2 if ipuHardwareIsAvailable() else 0
