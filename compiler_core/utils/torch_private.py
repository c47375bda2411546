"""Every private torch name that we use, each with the reason that no public one serves."""

import contextlib
import ctypes
import functools
import importlib.util
import logging
import os
import sys
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

# Only the dispatcher sees the operators of the backward pass.
from torch.utils._python_dispatch import TorchDispatchMode

from ipukeras.compiler_core.utils import threads
from ipukeras.compiler_core.utils.attributes import assigned
from ipukeras.compiler_core.utils.errors import CompileError

__all__ = ["TorchDispatchMode"]

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [f"_global{name}" for name in HOOKS]


@contextlib.contextmanager
def expecting_moved_names() -> Iterator[None]:
    """Compiling rests on private names, which any release of torch may change."""
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        raise CompileError(
            f"the compiler does not know torch {torch.__version__} ({error})"
        ) from error


def mps_generator() -> torch.Generator:
    return torch.mps._get_default_mps_generator()


# Where a module keeps its own tensors. `functional_call` would end its substitution before the
# backward pass, which recomputes.
TENSOR_TABLES = ("_parameters", "_buffers")
LAYER_TABLE = "_modules"  # a walk through `children()` takes as long as a small model's pass


def tensor_version(tensor: Tensor) -> int:
    """Rises with each change in place. It can be raised publicly, but not read."""
    return tensor._version


def written_arguments(operator: Any, undeclared: Sequence[str] = ()) -> dict[int, str]:
    """The positions and names of what an operator changes in place. Only its schema tells."""
    arguments = operator._schema.arguments if hasattr(operator, "_schema") else ()
    return {at: a.name for at, a in enumerate(arguments) if _is_written(a) or a.name in undeclared}


def returns_written(operator: Any) -> bool:
    results = operator._schema.returns if hasattr(operator, "_schema") else ()
    return any(map(_is_written, results))


def _is_written(argument: Any) -> bool:
    return argument.alias_info is not None and argument.alias_info.is_write


def has_hooks(owner: nn.Module | Tensor | torch.optim.Optimizer) -> bool:
    """Hooks can be registered publicly, but not listed."""
    if isinstance(owner, Tensor):
        return bool(owner._backward_hooks or owner._post_accumulate_grad_hooks)
    if isinstance(owner, torch.optim.Optimizer):
        # A wrapper, such as Lookahead, may skip the constructor that makes these.
        names = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"
        own = map(getattr, (owner, owner), names, (None, None))
        home = vars(sys.modules[torch.optim.Optimizer.__module__])  # if they move, assume some
        shared = ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks")
        return any(own) or any(map(home.get, shared, (1, 1)))
    return any(getattr(owner, name) for name in HOOKS)


def has_hooks_on_nodes(layers: Sequence[nn.Module]) -> bool:
    """Those of `register_backward_hook` see whichever operator a layer has called last."""
    home = nn.modules.module
    if home._global_backward_hooks and not home._global_is_full_backward_hook:
        return True
    return any(layer._backward_hooks and not layer._is_full_backward_hook for layer in layers)


def copy_gradient_hooks(source: Tensor, target: Tensor) -> None:
    for hook in (source._backward_hooks or {}).values() if target.requires_grad else ():
        target.register_hook(hook)
    for hook in (source._post_accumulate_grad_hooks or {}).values() if target.requires_grad else ():
        target.register_post_accumulate_grad_hook(hook)


def has_global_hooks() -> bool:
    return any(map(vars(nn.modules.module).__getitem__, _GLOBAL_HOOKS))


@contextlib.contextmanager
def leaving_no_buffer_hook() -> Iterator[None]:
    """A failed `torch.export` leaves one, which every later assignment of a buffer would run."""
    hooks = nn.modules.module._global_buffer_registration_hooks
    with tracing_alone():
        before = set(hooks)
        try:
            yield
        finally:
            for key in hooks.keys() - before:
                del hooks[key]


def collate_functions() -> dict[Any, Callable[..., Any]]:
    """The manual tells users to add their types to this table, but it has no public name."""
    return torch.utils.data._utils.collate.default_collate_fn_map


def spectral_norm_step(layer: nn.Module) -> Callable[[], Any] | None:
    """One step of the layer's power iteration, if it has either kind of spectral norm."""
    from torch.nn.utils.parametrizations import _SpectralNorm
    from torch.nn.utils.spectral_norm import SpectralNorm

    for hook in layer._forward_pre_hooks.values():
        if isinstance(hook, SpectralNorm):
            return lambda: hook.compute_weight(layer, do_power_iteration=True)
    if isinstance(layer, nn.utils.parametrize.ParametrizationList):
        first, weight = layer[0], getattr(layer, "original", None)
        if isinstance(first, _SpectralNorm) and weight is not None and weight.ndim > 1:
            return lambda: first._power_method(first._reshape_weight_to_matrix(weight), 1)
    return None


def is_step_watched(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a hook or a wrapper would miss a call of `step()`. A scheduler's would not."""
    step = vars(optimizer).get("step")
    inner = getattr(step, "__wrapped__", None) if hasattr(step, "_wrapped_by_lr_sched") else step
    return inner not in (None, type(optimizer).step) or has_hooks(optimizer)


is_profiling = torch.autograd._profiler_enabled


def backward(loss: Tensor, inputs: list[Tensor] | None) -> None:
    """`loss.backward(inputs=inputs)`, whose checks take a tenth of a small model's step."""
    is_usual = is_plain(loss) and loss.is_floating_point() and not loss.ndim
    if not is_usual or torch.overrides.has_torch_function_unary(loss):
        loss.backward(inputs=inputs)
        return
    given = (loss,), (torch.ones_like(loss),), False, False, tuple(inputs or ())
    torch.autograd.graph._engine_run_backward(*given, allow_unreachable=True, accumulate_grad=True)


def note_optimizer_step(optimizer: torch.optim.Optimizer) -> None:
    """Schedulers warn unless this flag, set by `step()`, shows that an update came first."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def awaits_first_scheduled_step(optimizer: Any) -> bool:
    """Whether a scheduler has wrapped `step()`, and that has not been called since."""
    is_wrapped = hasattr(vars(optimizer).get("step"), "_wrapped_by_lr_sched")
    return is_wrapped and not getattr(optimizer, "_opt_called", False)


# One call for a whole list: the public wrappers regroup the tensors every time.
def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


def clone_each(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Makes one launch for each usual type. With mixed types, torch makes one for each tensor."""
    copies: dict[int, Tensor] = {}
    with torch.no_grad():
        for dtype in (torch.float32, torch.int64):
            found = [t for t in tensors if t.dtype is dtype and t.layout is torch.strided]
            products = torch._foreach_mul(found, 1) if found else ()
            copies.update(zip(map(id, found), products, strict=True))
        return [copies[id(t)] if id(t) in copies else t.clone() for t in tensors]


def add_to_each(targets: list[Tensor], amounts: list[Tensor] | int) -> None:
    if targets:
        torch._foreach_add_(targets, amounts)


def scale_each(targets: list[Tensor], factor: float | Tensor) -> None:
    if targets:
        torch._foreach_mul_(targets, factor)


def norm_of_each(tensors: list[Tensor]) -> Sequence[Tensor]:
    return torch._foreach_norm(tensors)


_ONE = torch.ones((), device="cpu", dtype=torch.float32)


def fused_step(
    group: dict[str, Any], gradients: list[Tensor], columns: list[list[Any]], unless: Tensor | None
) -> list[Tensor]:
    """The kernel of Adam or SGD with `fused=True`. For a small model, `step()` is a burden.

    The columns are the step counters or None, the weights, and each part of their state. Nothing
    but the counters, which are returned, changes if `unless` is 1.
    """
    counters, weights, *state = columns
    if not group.get("fused"):  # whose own `step()` would do so
        torch.autograd.graph.increment_version(weights)
    rate = group["lr"]
    options: dict[str, Any] = {
        "lr": rate.float() if isinstance(rate, Tensor) and rate.is_cuda else float(rate),
        "weight_decay": float(group["weight_decay"]),
        "maximize": group["maximize"],
        "found_inf": unless,
    }
    if len(state) < 2:  # SGD has a velocity at most
        options |= {name: group[name] for name in ("momentum", "dampening", "nesterov")}
        torch._fused_sgd_(weights, gradients, *state or [[]], is_first_step=False, **options)
        return []
    # A CPU would make a tensor of the number anew for each counter.
    torch._foreach_add_(steps := counters, [_ONE] * len(counters) if weights[0].is_cpu else 1)
    if weights[0].is_cuda:  # an optimizer that is not fused counts on the host
        on_device = functools.cache(functools.partial(weights[0].new_full, ()))
        steps = [each if each.is_cuda else on_device(each.item()) for each in counters]
    kernel: Any = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    beta1, beta2 = map(float, group["betas"])
    options.update(beta1=beta1, beta2=beta2, eps=group["eps"], amsgrad=group["amsgrad"])
    kernel(weights, gradients, *(*state, [])[:3], steps, **options)
    return counters


@functools.cache
def _keep_fake_device_guard() -> None:
    """Without a GPU, torch 2.11 keeps it in the first thread to trace, which must not end."""
    if threading.current_thread() is threading.main_thread() or torch.cuda.is_available():
        return
    is_set = threading.Event()

    def hold() -> None:
        try:
            getattr(torch._C, "_ensureCUDADeviceGuardSet", lambda: None)()
        finally:
            is_set.set()
        threading.Event().wait()

    threading.Thread(target=hold, daemon=True).start()
    is_set.wait()


@contextlib.contextmanager
def tracing_alone() -> Iterator[None]:
    """torch's tracers and Inductor patch the whole process, so threads must take turns at them.

    They also rewind the generators. The second lock is that of the user's own `torch.compile`.
    """
    from torch._dynamo.convert_frame import compile_lock

    with threads.lender.lock, compile_lock:
        _keep_fake_device_guard()
        yield


@contextlib.contextmanager
def fake_mode() -> Iterator[Any]:
    """Tensors with shapes and no values. Without a shape environment, reading a value raises."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    with tracing_alone(), FakeTensorMode(allow_non_fake_inputs=True) as mode:
        yield mode


def with_values() -> contextlib.AbstractContextManager[Any]:
    """Leaves `fake_mode`, and any other dispatch mode, for a while."""
    return torch.utils._python_dispatch._disable_current_modes()


def has_values(tensor: Tensor) -> bool:
    """False while a step is being traced."""
    if torch.compiler.is_dynamo_compiling():
        return False
    is_fake = isinstance(tensor, torch._subclasses.FakeTensor)
    return not (is_fake or getattr(tensor, "is_stand_in", False) or tensor.is_meta)


def depends_on_values(error: Exception) -> bool:
    from torch._subclasses import fake_tensor

    kinds = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
    return isinstance(error, kinds)


# Only the first comes after autograd.
_SPARE_KEYS = {
    "kernels": "Fake",
    "random": "DeferredInit",
    "indices": "TESTING_ONLY_GenericMode",
    "transfers": "TESTING_ONLY_GenericWrapper",
}
_overrides: dict[str, Any] = {}
_overrides_lock = threading.Lock()


def override_operators(
    kernels: dict[str, Callable[..., Any]], purpose: str = "random"
) -> tuple[Callable[[], Any], Any]:
    """Gives aten operators other kernels, within the contexts that the returned function makes.

    A dispatch mode would send every operator through Python. These dispatch keys cost the others
    nothing, and torch only reserves them. Each purpose takes the kernels of its first call.

    The operators that a kernel calls are torch's own. If it returns `NotImplemented`, torch's own
    runs in its place, and any others that this one calls still have their other kernels.
    """
    if (name := _SPARE_KEYS[purpose]) in _overrides:
        return _overrides[name]
    with _overrides_lock:
        try:
            if name not in _overrides:
                _overrides[name] = _override_operators(kernels, name)
        except (AttributeError, RuntimeError, TypeError):  # torch's own kernels are only slower
            _overrides[name] = contextlib.nullcontext, None
    return _overrides[name]


def _override_operators(kernels: dict[str, Callable[..., Any]], name: str) -> Any:
    key, core = torch._C._dispatch_key_parse(name), torch._C
    others, own = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL", name)
    others.fallback(torch.library.fallthrough_kernel, name)
    # Such as `torch.cond`, which dispatch in Python, and know nothing of that fallback.
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)
    for higher_order in torch._ops._higher_order_ops.values():
        higher_order.fallthrough(key)
    keys, including = core.DispatchKeySet(key), core._IncludeDispatchKeyGuard
    below = core._dispatch_keyset_full_after(key)

    def outside(operator: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
        packet, _, overload = operator.removeprefix("aten::").partition(".")
        theirs = getattr(getattr(torch.ops.aten, packet), overload or "default")

        def call(remaining: Any, *args: Any, **kwargs: Any) -> Any:
            with core.DisableTorchFunctionSubclass():
                with core._ExcludeDispatchKeyGuard(keys):
                    result = kernel(*args, **kwargs)
                if result is NotImplemented:
                    return theirs.redispatch(remaining & below, *args, **kwargs)
                return result

        return call

    for operator, kernel in kernels.items():
        own.impl(operator, outside(operator, kernel), with_keyset=True)
    return lambda: including(key), (others, own)


_FLOAT = torch.float32
_ORDINARY_KEYS = {
    torch._C._dispatch_keys(torch.empty(0)).raw_repr(),
    torch._C._dispatch_keys(torch.inference_mode()(torch.empty)(0)).raw_repr(),
}


def is_ordinary(tensor: Any) -> bool:
    """Plain memory of the CPU: not sparse, lazily negated, a stand-in, or under `torch.vmap`."""
    is_plain = torch._C._dispatch_keys(tensor).raw_repr() in _ORDINARY_KEYS
    return is_plain and not torch._C._are_functorch_transforms_active()


def are_ordinary_floats(*tensors: Tensor) -> bool:
    """Whether all are ordinary and float32, and no dispatch mode wants to see them."""
    core = torch._C
    for each in tensors:
        if each.dtype is not _FLOAT or core._dispatch_keys(each).raw_repr() not in _ORDINARY_KEYS:
            return False
    return not (core._are_functorch_transforms_active() or core._len_torch_dispatch_stack())


def has_plain_autograd() -> bool:
    """Whether a custom `Function` can stand in for operators: none is cast, traced or dual."""
    is_transformed = torch._C._are_functorch_transforms_active() or torch.jit.is_tracing()
    has_duals = torch.autograd.forward_ad._current_level >= 0
    return not (is_transformed or has_duals or torch.is_autocast_enabled("cpu"))


# What `scaled_dot_product_attention` calls on a CPU, where it does not write attention out.
fused_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
fused_attention_backward = (
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
)
# Where it does, this gives zeros to a row that is all minus infinity.
safe_softmax = torch.ops.aten._safe_softmax.default


def is_plain(tensor: Tensor) -> bool:
    """Whether it has values of its own, as it has not in a trace or under `torch.vmap`."""
    return (
        type(tensor) in (Tensor, nn.Parameter) and not torch._C._are_functorch_transforms_active()
    )


def has_own_kernel(operator: Any) -> bool:
    """False for TorchScript's functions, and for those that only call other operators."""
    name, core = operator.name(), torch._C
    if not core._dispatch_has_kernel(name):
        return False
    return not core._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd")


def has_saving_hooks() -> bool:
    """Whether something, such as a recomputation, takes the tensors that autograd saves."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def may_save_other_tensors() -> bool:
    """Whether a shortcut may have autograd save other tensors than the module's own code would.

    A recomputation must save the same ones, though layouts and hooks may differ by then.
    """
    return has_plain_autograd() and not has_saving_hooks()


def has_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def without_overrides(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls it as if no argument had a `__torch_function__`."""
    with torch._C.DisableTorchFunctionSubclass():
        return function(*args, **kwargs)


def take_place(stand_in: Tensor, real: Tensor) -> bool:
    """Gives `stand_in` the insides of `real`, unless C++ holds either of them."""
    if stand_in._use_count() != 1 or real._use_count() != 1:  # type: ignore[attr-defined]
        return False
    torch._C._swap_tensor_impl(stand_in, real)
    return True


def layers_in(module: nn.Module) -> list[nn.Module]:
    """All that `modules` yields, level by level. That one makes a name for each on its way."""
    layers, seen = [module], {id(module), id(None)}
    for layer in layers:
        for child in layer._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                layers.append(child)  # type: ignore[arg-type]
    return layers


def own_buffers(layers: Sequence[nn.Module]) -> list[Tensor]:
    """`buffers` would walk through the layers again, and make a name for each."""
    return [each for layer in layers for _, each in layer._buffers.items() if each is not None]


def untracked_view(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Autograd takes it for a tensor of its own, so nothing else may need `tensor`'s values."""
    return torch.ops.aten._unsafe_view.default(tensor, shape)


def without_memory(kind: Any, shape: Sequence[int], like: Tensor, **options: Any) -> Any:
    """An instance of a subclass of `Tensor` that only describes one."""
    options.setdefault("dtype", like.dtype)
    options.setdefault("requires_grad", like.requires_grad)
    return Tensor._make_wrapper_subclass(kind, shape, device=like.device, **options)


def has_cpp_compiler() -> bool:
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except RuntimeError:
        return False
    return True


def _is_not_about_cuda(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith("No CUDA runtime")


@contextlib.contextmanager
def building_in(folder: Path) -> Iterator[None]:
    """Has Inductor and its compiler write there. Its own folder has no limit and no checksums."""
    from torch._inductor.runtime.cache_dir_utils import temporary_cache_dir

    with tracing_alone(), temporary_cache_dir(str(folder)):
        before = os.environ.get("TMPDIR")
        os.environ["TMPDIR"] = str(folder.parent)  # which lasts, should another thread see it
        try:
            yield
        finally:
            del os.environ["TMPDIR"]
            os.environ.update({} if before is None else {"TMPDIR": before})


def generate_code(
    graph: torch.fx.GraphModule,
    inputs: list[Tensor],
    passes: Callable[[torch.fx.GraphModule], None],
    options: dict[str, Any],
    decompositions: dict[Any, Callable[..., Any] | None],
) -> tuple[bytes | str, dict[str, Tensor]]:
    """Inductor's code for `graph`, and the constants that it refers to.

    The code is a native library under the option `cpp_wrapper`, and else Python source.

    `torch.compile` would trace again and put guards and wrappers around every call, and it has no
    place for `passes`, which need the graph once it is free of mutation. `decompositions` replace
    Inductor's own, and None keeps an operator whole.
    """
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner
    from torch._inductor.decomposition import select_decomp_table
    from torch._subclasses.fake_tensor import unset_fake_temporarily

    results = []
    output_count = len(graph.graph.output_node().args[0])  # type: ignore[arg-type]

    def inner(functional: torch.fx.GraphModule, examples: list[Tensor], **settings: Any) -> Any:
        returned = len(functional.graph.output_node().args[0])  # type: ignore[arg-type]
        if (len(examples), returned) != (len(inputs), output_count):
            raise RuntimeError("the step changes a tensor's shape or strides in place")
        with unset_fake_temporarily():
            passes(functional)
        results.append(compile_fx_inner(functional, examples, **settings))
        return results[0]

    table = {op: rule for op, rule in (select_decomp_table() | decompositions).items() if rule}
    # Our own cache is consulted earlier, and Inductor's would skip the passes.
    known = torch._inductor.config.get_config_copy()  # an older release lacks some that save time
    options = {n: value for n, value in options.items() if n in known} | {"fx_graph_cache": False}
    # It warns that there is no GPU when asked where torch's headers are.
    logging.getLogger("torch.utils.cpp_extension").addFilter(_is_not_about_cuda)
    uncached = torch._functorch.config.patch(enable_autograd_cache=False)
    with tracing_alone(), torch.no_grad(), uncached:
        compile_fx(graph, inputs, inner, config_patches=options, decompositions=table)
    compiled: Any = results[0]
    constants = dict(compiled.constants or {})
    if not options.get("cpp_wrapper"):
        return compiled.source_code, constants
    extension = compiled.current_callable.__globals__["inductor_entry"].__self__
    return Path(extension.__file__).read_bytes(), constants


def load_script(source: str, constants: dict[str, Tensor]) -> Any:
    """Builds the kernels in `source`, or finds them built. Its `call` empties its argument."""
    from torch._inductor.codecache import PyCodeCache

    key, path = PyCodeCache.write(source)
    return PyCodeCache.load_by_key_path(key, path, attrs=constants)


# The graph's own function, and those of torch's C interface that copy, read and free a handle.
_NATIVE_NAMES = (
    "_Z19inductor_entry_implPP16AtenTensorOpaqueS1_",
    *(f"aoti_torch_{n}" for n in ("new_tensor_handle", "get_data_ptr", "delete_tensor_object")),
)


def load_library(name: str, path: str) -> tuple[Callable[[list[Tensor]], Any], list[int]]:
    """A function that calls a generated library, and the addresses for calling it from C.

    Inductor's own loader takes seconds to import, and needs the compiler to find its file.
    """
    core: Any = torch._C
    address = core._dynamo.guards._torchinductor_pyobject_tensor_data_ptr
    os.environ["_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"] = str(address)
    spec = importlib.util.spec_from_file_location(f"{name}.inductor_entry_cpp", path)
    assert spec is not None
    entry = importlib.util.module_from_spec(spec).inductor_entry_cpp
    wrap = core._aoti.unsafe_alloc_void_ptrs_from_tensors
    unwrap = core._aoti.alloc_tensors_by_stealing_from_void_ptrs
    try:
        library = ctypes.PyDLL(path)
        addresses = [ctypes.cast(library[n], ctypes.c_void_p).value or 0 for n in _NATIVE_NAMES]
    except AttributeError:  # another platform's compiler spells the first name otherwise
        addresses = []
    return lambda inputs: unwrap(entry(wrap(inputs))), addresses


@contextlib.contextmanager
def handles(tensors: list[Tensor]) -> Iterator[list[int]]:
    """The tensors as torch's C interface refers to them."""
    core: Any = torch._C
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address_in = signature(("PyCapsule_GetPointer", ctypes.pythonapi))
    capsules = core._aoti.unsafe_alloc_void_ptrs_from_tensors(tensors)
    try:
        yield [address_in(capsule, None) for capsule in capsules]
    finally:
        core._aoti.alloc_tensors_by_stealing_from_void_ptrs(capsules)


def leave_to_torch(node: torch.fx.Node) -> None:
    """Makes Inductor call torch's own kernel for this node."""
    node.meta["should_fallback"] = True


def storing_operator() -> Any:
    """Of (tensor, strides): makes Inductor store a result that it would inline in its users."""
    from torch._inductor import inductor_prims

    return inductor_prims.force_stride_order


def is_compiled(layer: nn.Module) -> bool:
    """By TorchScript, or by the user's own `torch.compile`."""
    dynamo = sys.modules.get("torch._dynamo.eval_frame")  # which takes seconds to import
    kinds = torch.jit.ScriptModule, getattr(dynamo, "OptimizedModule", torch.jit.ScriptModule)
    return isinstance(layer, kinds) or layer._compiled_call_impl is not None


@contextlib.contextmanager
def _eager_stance() -> Iterator[None]:
    """`torch.cond` and its kin are left alone, since they work only by compiling their branches."""
    control_flow = torch._higher_order_ops.utils
    original = control_flow._set_compilation_env

    @contextlib.contextmanager
    def compiling() -> Iterator[None]:
        with torch.compiler.set_stance("default"), original():
            yield

    left_alone = assigned(control_flow, _set_compilation_env=compiling)
    with torch.compiler.set_stance("force_eager"), left_alone:
        yield


_stance_lock, _stance = threading.Lock(), contextlib.ExitStack()
_stance_holders = 0


@contextlib.contextmanager
def without_compiling() -> Iterator[None]:
    """Has what the user has compiled run as Python, where it can be watched and costs no build."""
    global _stance_holders
    if "torch._dynamo" not in sys.modules:  # so nothing is compiled
        yield
        return
    # The stance is the whole process's, and the passes of several threads end in any order.
    with _stance_lock:
        if not _stance_holders:
            _stance.enter_context(_eager_stance())
        _stance_holders += 1
    try:
        yield
    finally:
        with _stance_lock:
            _stance_holders -= 1
            if not _stance_holders:
                _stance.close()


def is_batch_norm(layer: nn.Module) -> bool:
    """The batch norms have no public base class."""
    return isinstance(layer, nn.modules.batchnorm._BatchNorm)


def unsaved_buffer_names(layer: nn.Module) -> set[str]:
    """Assigning to a buffer writes to this set too, though it leaves it as it was."""
    return layer._non_persistent_buffers_set


def has_lazy_hook(layer: nn.Module) -> bool:
    """Not every lazy layer changes its class at its first call, but each drops this."""
    return "_initialize_hook" in vars(layer)


def initialise_lazy_layer(layer: Any, args: Any, kwargs: Any) -> None:
    """Calls the hook with which a lazy layer makes its weights and takes on its final class."""
    if hasattr(layer, "_initialize_hook"):
        layer._infer_parameters(layer, args, kwargs)


def is_autograd_customised() -> bool:
    """Whether a custom `Function`, a transform or a checkpoint's hooks are at work.

    A custom `Function` turns off forward-mode gradients too, which `no_grad` does not.
    """
    core: Any = torch._C
    is_in_function = not (core._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    has_hooks = has_saving_hooks()
    return is_in_function or has_hooks or core._are_functorch_transforms_active()


@contextlib.contextmanager
def plain_autograd() -> Iterator[None]:
    """Within, autograd records in the plain way, wherever the call has come from."""
    with contextlib.ExitStack() as stack:
        below = torch._C.DispatchKeySet(torch._C.DispatchKey.AutogradFunctionality)
        included = torch._C._dispatch_tls_local_include_set()
        excluded = torch._C._dispatch_tls_local_exclude_set() - below
        if not torch.is_inference_mode_enabled():  # in `__torch_dispatch__` autograd is excluded
            stack.enter_context(torch._C._ForceDispatchKeyGuard(included, excluded))
        if has_saving_hooks():
            plain_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t)
            stack.enter_context(plain_hooks)
        yield


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def is_operator(value: Any) -> bool:
    """The members of `torch.ops` have no public type."""
    return isinstance(value, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))


def process_group(backend: Any, store: Any, device: torch.device) -> Any:
    """Around a connected backend. `new_group` would need a default group."""
    kind: Any = torch.distributed.ProcessGroup
    group, way = kind(store, backend.rank(), backend.size()), kind.BackendType
    way = way.NCCL if device.type == "cuda" else way.GLOO
    group._set_default_backend(way)
    group._register_backend(torch.device(device.type), way, backend)
    group._set_group_name(f"ipukeras {uuid.uuid4().hex}")
    return group


@contextlib.contextmanager
def as_default_group(group: Any, store: Any) -> Iterator[Any]:
    """FSDP needs a default process group, and `init_process_group` would make one for good.

    The script's other threads do not see it, or their metrics would wait for the other ranks.
    """
    c10d: Any = torch.distributed.distributed_c10d
    name, world = group.group_name, c10d._world
    entries = [
        (world.pg_map, (group.name().lower(), store)),
        (world.pg_names, name),
        (world.pg_group_ranks, {rank: rank for rank in range(group.size())}),
    ]
    owner, usual = threading.current_thread(), type(world).default_pg

    def default(world: Any) -> Any:
        thread = threading.current_thread()  # a GPU's backward pass runs in a foreign one
        is_ours = thread is owner or isinstance(thread, threading._DummyThread)
        return group if is_ours else usual.fget(world)

    kind = type("World", (type(world),), {"default_pg": property(default, usual.fset)})
    c10d._register_process_group(name, group)
    try:
        for table, entry in entries:
            table[group] = entry
        with assigned(world, __class__=kind):
            yield group
    finally:
        c10d._unregister_process_group(name)
        for table, _ in entries:
            del table[group]
