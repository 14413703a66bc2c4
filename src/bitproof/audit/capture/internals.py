"""Every private name of torch and torchao that the audit uses, and a probe for each.

A test keeps such names out of all other modules of the audit. Those of another stack are in its
adapter. `require` is called for a part before
anything of that part is patched or read, and `bitproof doctor` shows `missing` for all parts.
"""

import importlib
import inspect
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial, reduce
from typing import Any, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from bitproof.errors import CannotRun

F = TypeVar("F", bound=Callable[..., Any])
Node = Any  # of autograd's graph
_FSDP = "torch.distributed.fsdp._fully_shard"
# For each part, its owners and their attributes.
NAMES: dict[str, dict[str, str]] = {
    "torch": {
        "torch": "_disable_dynamo _is_functional_tensor _make_dual _unpack_dual",
        "torch:_C": "DisableTorchFunction _DisableTorchDispatch _DisableAutocast "
        "_current_graph_task_id _current_autograd_node _is_fwd_grad_enabled _get_dispatch_mode "
        "_dispatch_keyset_full_after DispatchKey.BackendSelect _TorchDispatchModeKey.FAKE "
        "_AutoDispatchBelowADInplaceOrView _ImperativeEngine.run_backward "
        "_autograd._get_sequence_nr _functorch.peek_interpreter_stack "
        "_functorch.is_functorch_wrapped_tensor _parse_dispatch_key _ExcludeDispatchKeyGuard "
        "_SetExcludeDispatchKeyGuard _dispatch_tls_set_dispatch_key_included "
        "_set_fwd_grad_enabled _dispatch_get_all_op_names "
        "_dispatch_has_kernel_for_dispatch_key _dispatch_tls_is_dispatch_key_excluded "
        "_autograd._top_saved_tensors_default_hooks _autograd._get_current_graph_task_keep_graph",
        "torch:_C._functions.AccumulateGrad": "_sequence_nr _input_metadata",
        "torch:_C._functions.MseLossBackward0": "_saved_reduction",
        "torch:_C._functions.LogSoftmaxBackward0": "_saved_dim",
        "torch._guards": "TracingContext.try_get",
        "torch._library.custom_ops": "OPDEFS CustomOpDef._backend_fns CustomOpDef._init_fn",
        "torch._ops": "OpOverload._schema OpOverload.redispatch _OpNamespace.__getattr__",
        "torch:Tensor": "_base _is_view _version _backward_hooks",
        "torch.autograd": "Variable._execution_engine Function._backward_cls._forward_cls",
        "torch.autograd.function": "_SingleLevelFunction",
        "torch.library": "Library._destroy Library.fallback get_kernel",
        "torch.nn:Module": "_parameters _modules _forward_hooks _call_impl _buffers "
        "_non_persistent_buffers_set",
        "torch.nn.modules.module": "_global_forward_hooks_with_kwargs",
        "torch.nn.utils.clip_grad": "_clip_grads_with_norm_",
        "torch.optim:Optimizer": "_optimizer_step_pre_hooks _optimizer_step_post_hooks",
        "torch.serialization": "_load _legacy_load",
        "torch.utils.data.dataloader": "_BaseDataLoaderIter.__next__",
    },
    "torch.compile": {
        "torch._dynamo.utils": "counters",
        "torch._dynamo.output_graph": "OutputGraph.call_user_compiler",
    },
    "Inductor": {"torch._inductor.cudagraph_trees": "_use_cuda_memory_pool_manager"},
    "torch.distributed": {
        "torch.distributed.distributed_c10d": "_get_default_store _resolve_process_group"
    },
    "DTensor": {
        "torch.distributed.tensor": "DTensor._local_tensor Shard._split_tensor",
        "torch.distributed.tensor.placement_types": "_StridedShard._split_tensor",
    },
    "FSDP2": {
        "torch.distributed.fsdp:FSDPModule": "_get_fsdp_state",
        f"{_FSDP}._fsdp_state:FSDPState": "_fsdp_param_groups|_fsdp_param_group",
        f"{_FSDP}._fsdp_param_group:FSDPParamGroup": "fsdp_params gradient_divide_factor",
        f"{_FSDP}._fsdp_param:FSDPParam": "_module_info sharded_param _unsharded_param",
    },
    "torchao": {"torchao.float8.float8_training_tensor:Float8TrainingTensor": "_data _scale"},
}
# What is wrapped, as the owners that hold it and its name in each.
# Every backward pass ends up here, also one that Megatron starts by itself.
ENGINE = torch.autograd.Variable, "_execution_engine"
CLIPPING = [
    (nn.utils.clip_grad, "_clip_grads_with_norm_"),
    (nn.utils, "clip_grads_with_norm_"),
]
NAMESPACE: Any = getattr(torch._ops, "_OpNamespace", None)  # such as torch.ops.aten
LOADER: Any = getattr(torch.utils.data.dataloader, "_BaseDataLoaderIter", None)
COMPILER = "torch._dynamo.output_graph", "OutputGraph", "call_user_compiler"
GRAPH_POOL = "torch._inductor.cudagraph_trees", "_use_cuda_memory_pool_manager"
GENERATED = "GeneratedBackwardFor_"  # begins the name of a custom operator's Function
# `torch.load` calls one of these. It stays as it is, since scripts import it and pickle it.
LOADERS = [(torch.serialization, "_load")], [(torch.serialization, "_legacy_load")]


@cache
def missing(part: str) -> list[str]:
    """The names of this part that the installed version lacks."""
    lacking = []
    for path, names in NAMES[part].items():
        try:
            owner = pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            owner = None
        absent = (n for n in names.split() if not any(_has(owner, one) for one in n.split("|")))
        lacking += [f"{path.replace(':', '.')}.{name}" for name in absent]
    return lacking


def require(part: str) -> None:
    if lacking := missing(part):
        raise CannotRun(
            f"the audit needs {', '.join(lacking)}, which this version of {part} does not have. "
            "Run `bitproof doctor`"
        )


def _has(owner: Any, name: str) -> bool:
    *path, last = name.split(".")
    owner = reduce(lambda found, step: getattr(found, step, None), path, owner)
    if hasattr(owner, last) or last in getattr(owner, "__annotations__", ()):
        return True
    # An attribute of instances shows in the methods that set it.
    methods = filter(inspect.isfunction, vars(owner).values() if inspect.isclass(owner) else ())
    codes = [inspect.unwrap(method).__code__ for method in methods]
    return any(last in (*code.co_names, *code.co_consts) for code in codes)


# Staying out of the run's sight


class _Thread(threading.local):
    busy = False
    in_pool = False
    records: bool | None = None  # the run's grad mode, while the audit has turned that off


_thread = _Thread()


def is_busy() -> bool:
    """Whether this thread is in the audit's own code, or inside an operator that it intercepted."""
    return _thread.busy


@contextmanager
def busy() -> Iterator[None]:
    before, _thread.busy = _thread.busy, True
    try:
        yield
    finally:
        _thread.busy = before


@contextmanager
def unobserved() -> Iterator[None]:
    """Operators in here reach no mode, subclass, autocast or autograd graph, and no audit."""
    own, before = torch._C, _thread.records
    _thread.records = run_records_graph()
    try:
        with busy(), torch.no_grad(), own._DisableAutocast():  # noqa: SIM117
            with own.DisableTorchFunction(), own._DisableTorchDispatch(), untapped():
                yield
    finally:
        _thread.records = before


@contextmanager
def forward_mode() -> Iterator[int]:
    """Gives a level of forward-mode AD. It works inside an operator and inside a Function too."""
    own, was = torch._C, torch._C._is_fwd_grad_enabled()
    # A subclass may have turned all of these off. The formulas use tensors that have no memory.
    names = "AutogradFunctionality", "ADInplaceOrView", "ZeroTensor", "Conjugate", "Negative"
    keys = [getattr(own.DispatchKey, name) for name in names]
    with ExitStack() as stack:
        for key in keys:
            stack.enter_context(own._SetExcludeDispatchKeyGuard(key, False))
        stack.callback(own._set_fwd_grad_enabled, was)
        own._set_fwd_grad_enabled(True)
        yield stack.enter_context(torch.autograd.forward_ad.dual_level())


def dual(primal: Tensor, tangent: Tensor, level: int) -> Tensor:
    """The public function would first compile TorchScript, for operators that few models use."""
    return torch._make_dual(primal, tangent, level)


def tangent_of(tensor: Tensor, level: int) -> Tensor | None:
    return torch._unpack_dual(tensor, level)[1]


def is_auditing() -> bool:
    """Whether this thread is in the audit's own code."""
    return _thread.records is not None


def run_records_graph() -> bool:
    """Whether the run itself has gradients enabled."""
    return torch.is_grad_enabled() if _thread.records is None else _thread.records


def eager(function: F, *, recursive: bool = True) -> F:
    """The function, which dynamo will not trace. Its first call imports dynamo."""
    return torch._disable_dynamo(function, recursive)  # type: ignore[attr-defined,return-value]


def never_unwrapped(wrapper: F) -> F:
    """In torch 2.9, dynamo skips a wrapper that has copied this mark from the function inside."""
    vars(wrapper).pop("_torchdynamo_orig_callable", None)
    return wrapper


def load_dynamo() -> None:
    importlib.import_module("torch._dynamo")


def has_compiled() -> bool:
    return bool(torch._dynamo.utils.counters["stats"]["unique_graphs"])


@contextmanager
def in_graph_pool() -> Iterator[None]:
    """Inductor warms a CUDA graph up in the graph's memory, and raises if others keep any of it."""
    before, _thread.in_pool = _thread.in_pool, True
    try:
        yield
    finally:
        _thread.in_pool = before


def is_traced() -> bool:
    """Whether operators are being recorded to run later, so that their results cannot be read."""
    return bool(
        _thread.in_pool
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
        or torch._guards.TracingContext.try_get()
        or torch._C._functorch.peek_interpreter_stack()
        or torch.jit.is_tracing()
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


# Tensors, modules and optimizers


def is_functional(tensor: Tensor) -> bool:
    wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return wrapped or torch._is_functional_tensor(tensor)


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base if tensor._is_view() else None


def version_of(tensor: Tensor) -> int:
    """It grows with each change in place. Tensors of inference mode have none."""
    return 0 if tensor.is_inference() else tensor._version


def is_built(module: nn.Module) -> bool:
    return "_modules" in vars(module)


def own_parameters(module: nn.Module) -> dict[str, Tensor]:
    """Unlike `named_parameters`, this runs no code of the module's, and keeps tied ones."""
    return {name: p for name, p in vars(module).get("_parameters", {}).items() if p is not None}


def children(module: nn.Module) -> dict[str, nn.Module]:
    return {name: m for name, m in vars(module).get("_modules", {}).items() if m is not None}


def own_buffers(module: nn.Module) -> dict[str, Tensor]:
    return {name: b for name, b in vars(module).get("_buffers", {}).items() if b is not None}


def is_saved(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def arguments_of_call() -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Those of the module whose hook is running. torch gives a global pre-hook no keywords."""
    frame: Any = sys._getframe()
    while frame and frame.f_code is not nn.Module._call_impl.__code__:
        frame = frame.f_back
    return (frame.f_locals["args"], frame.f_locals["kwargs"]) if frame else ((), {})


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks)


def remove_forward_hook(handle: Any) -> None:
    """torch forgets one of its tables, and `torch.compile` would go on warning of global hooks."""
    handle.remove()
    nn.modules.module._global_forward_hooks_with_kwargs.pop(handle.id, None)


def has_step_hooks(optimizer: Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def awaited(pending: Any) -> Tensor:
    """The result of a functional collective.

    The run's own wait still comes, and the tensor's version stays as it is. Selective activation
    checkpointing would notice either change.
    """
    if not pending.completed:
        with torch._C._AutoDispatchBelowADInplaceOrView():
            pending.wait()
    return pending.elem


# Autograd


def engine_with(run_backward: Callable[..., Any]) -> Any:
    """An engine of autograd's that starts each pass with this function. They share all state."""
    return type(
        "Engine", (torch._C._ImperativeEngine,), {"run_backward": staticmethod(run_backward)}
    )()


def running_pass() -> int:
    """The number of the backward pass that this thread is in, or -1."""
    return torch._C._current_graph_task_id()


def in_backward() -> bool:
    return running_pass() != -1


def keeps_graph() -> bool:
    """Whether the running backward pass leaves its graph for another."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def in_function() -> bool:
    """Whether this is inside the forward pass of an `autograd.Function`."""
    return not torch._C._is_fwd_grad_enabled()


def has_saved_tensor_hooks() -> bool:
    """As under activation checkpointing that is not reentrant."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


@contextmanager
def applying(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Iterator[None]:
    """Every `Function.apply` goes through the wrapper, even one that was bound before."""
    base: Any = torch.autograd.function._SingleLevelFunction

    def original(kind: Any, *args: Any, **kwargs: Any) -> Any:
        return super(base, kind).apply(*args, **kwargs)

    # dynamo may compile a Function's own code, and must compile neither of these.
    before = vars(base).get("apply")
    base.apply = classmethod(eager(wrap(eager(original, recursive=False)), recursive=False))
    try:
        yield
    finally:
        del base.apply
        if before:
            base.apply = before


_APPLY_IS_COMPILED = not isinstance(vars(torch.autograd.Function).get("apply"), classmethod)
_routed: WeakSet[type] = WeakSet()  # the Functions that have come through `routing_apply`


@contextmanager
def routing_apply() -> Iterator[None]:
    """In torch 2.16, `Function.apply` is compiled, and skips the class that `applying` wraps."""
    if not _APPLY_IS_COMPILED:
        yield
        return
    function: Any = torch.autograd.Function

    def apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
        _routed.add(kind)
        return super(function, kind).apply(*args, **kwargs)

    before, function.apply = vars(function)["apply"], classmethod(eager(apply, recursive=False))
    try:
        yield
    finally:
        function.apply = before


def escapes_applying(kind: type) -> bool:
    """Whether its compiled `apply` was bound to a name before `routing_apply` began."""
    return _APPLY_IS_COMPILED and kind not in _routed


def kernels_behind(kind: type) -> list[Callable[..., Any]] | None:
    """The Python kernel of the custom operator that torch made this Function for, if it did."""
    if not kind.__name__.startswith(GENERATED):
        return None
    for name, own in torch._library.custom_ops.OPDEFS.items():
        if kind.__name__ == f"{GENERATED}{name.replace('::', '_')}_default":
            return [own._init_fn] * (len(own._backend_fns) == 1)
    return []


def running_node() -> Node | None:
    return torch._C._current_autograd_node()


def next_node() -> int:
    """The sequence number that this thread's next node will get."""
    return torch._C._autograd._get_sequence_nr()


def number_of(node: Node) -> int:
    return node._sequence_nr()


def input_shape(node: Node, slot: int) -> tuple[int, ...]:
    return tuple(node._input_metadata[slot].shape)


def input_dtype(node: Node, slot: int) -> torch.dtype:
    return node._input_metadata[slot].dtype


def function_of(node: Node) -> type:
    return node._forward_cls


def reduction_of(node: Node) -> int | None:
    """For the node of one of torch's losses: 0 is none, 1 the mean, and 2 the sum."""
    return getattr(node, "_saved_reduction", None)


def dimension_of(node: Node) -> int:
    """That of a softmax. The node keeps a negative one as an unsigned number."""
    return int(node._saved_dim - 2**64 * (node._saved_dim >= 2**63))


# The dispatcher

LAST_KEY = "BackendSelect"  # every call passes it, after autograd and tensor subclasses


@cache
def schema_of(operator: Any) -> tuple[str, list[str]]:
    """Its name, such as aten::mm, and the names of its arguments."""
    return operator._schema.name, [argument.name for argument in operator._schema.arguments]


def keys_below() -> Any:
    return torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


# A backend that torch lacks. In every version it comes after autograd, tensor subclasses and
# `LAST_KEY`, and before the device's own kernel.
TAP_KEY = "FPGA"


@cache
def _tap_key() -> tuple[Any, Any, Any]:
    """The key, the set of it alone, and the set of all below it."""
    key: Any = torch._C._parse_dispatch_key(TAP_KEY)
    return key, torch._C.DispatchKeySet(key), torch._C._dispatch_keyset_full_after(key)


def set_tapped(tapped: bool) -> None:
    """Whether this thread's operators go to the kernels on that key."""
    torch._C._dispatch_tls_set_dispatch_key_included(_tap_key()[0], tapped)


def operator_names() -> list[str]:
    """Such as aten::add.Tensor."""
    return torch._C._dispatch_get_all_op_names()


def is_composite(name: str) -> bool:
    """Whether it has no kernel but one that calls other operators."""
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
    return has("CompositeImplicitAutograd") and not (has("CPU") or has("CUDA"))


def add_tap(library: Any, name: str, kernel: Callable[..., Any]) -> None:
    """It goes past the checks of `Library.impl`, since thousands of operators get one."""
    library.m.impl(name, TAP_KEY, kernel, True)


def can_bypass(name: str) -> bool:
    """A kernel that chooses the backend sends the call on to a bypass too, which is an error."""
    return not torch._C._dispatch_has_kernel_for_dispatch_key(name, LAST_KEY)


def add_bypass(library: Any, name: str) -> None:
    library.m.impl(name, TAP_KEY, torch.library.fallthrough_kernel, False)


def in_python_dispatch() -> bool:
    """Whether a tensor subclass or a dispatch mode is running. Those have this key off."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.ZeroTensor)


def untapped() -> AbstractContextManager[Any]:
    return torch._C._ExcludeDispatchKeyGuard(_tap_key()[1])


def below_tap(operator: Any, keys: Any, args: Any, kwargs: Any) -> Any:
    """torch gives a kernel the 2 of `x * 2` as a number, and takes one back only from the top."""
    if not any(isinstance(args[i], int | float | complex) for i in _tensors_of(operator)):
        return operator.redispatch(keys & _tap_key()[2], *args, **kwargs)
    own = torch._C
    with own._AutoDispatchBelowADInplaceOrView(), own._DisableAutocast():  # noqa: SIM117
        with own.DisableTorchFunction(), own._DisableTorchDispatch(), untapped():
            return operator(*args, **kwargs)


@cache
def _tensors_of(operator: Any) -> list[int]:
    arguments = enumerate(operator._schema.arguments)
    required = ((i, own) for i, own in arguments if not (own.kwarg_only or own.has_default_value()))
    return [i for i, own in required if str(own.type) == "Tensor"]


@cache
def written_by(operator: Any) -> list[str]:
    """The names of the arguments that it changes."""
    return [a.name for a in operator._schema.arguments if a.alias_info and a.alias_info.is_write]


def unregister(library: torch.library.Library) -> None:
    library._destroy()


# Ranks


def default_store() -> Any:
    require("torch.distributed")
    return torch.distributed.distributed_c10d._get_default_store()


def process_group(group: Any) -> Any:
    """From what an operator is given for it."""
    require("torch.distributed")
    if isinstance(group, str):
        return torch.distributed.distributed_c10d._resolve_process_group(group)  # type: ignore[attr-defined,arg-type]
    is_boxed = isinstance(group, torch.ScriptObject)
    return torch.distributed.ProcessGroup.unbox(group) if is_boxed else group


def local_tensor(dtensor: Any) -> Tensor:
    require("DTensor")
    return dtensor._local_tensor


def split(placement: Any, tensor: Tensor, count: int) -> Sequence[Tensor]:
    return placement._split_tensor(tensor, count, with_padding=False, contiguous=False)[0]


def fsdp_groups(module: Any) -> list[Any]:
    require("FSDP2")
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [group for group in groups if group]


def fsdp_users(parameter: Any) -> list[tuple[nn.Module, str]]:
    """The modules that hold one of FSDP2's parameters, and its name in each."""
    info = parameter._module_info
    shared = zip(info.shared_modules, info.shared_param_names, strict=True)
    return [(info.module, info.param_name), *shared]


def fsdp_gathered(parameter: Any) -> Tensor | None:
    """FSDP2 makes it on its first use."""
    return getattr(parameter, "_unsharded_param", None)


def float8_parts(tensor: Any) -> tuple[Tensor, Tensor]:
    """The codes of torchao's Float8TrainingTensor, and the scale that encoded them."""
    require("torchao")
    return tensor._data, tensor._scale


def samplers_of(loader: Any) -> tuple[object, object]:
    """Of a DataLoader's iterator: what gives the indices of its batches, and of its samples."""
    outer = loader._index_sampler
    return outer, getattr(outer, "sampler", outer)


def progress_of(loader: Any) -> tuple[int, int]:
    """Of a DataLoader's iterator: its workers, and the batches that it has given in this epoch."""
    return loader._num_workers, loader._num_yielded
