"""Every private name of torch and torchao that the audit uses, and a probe for each.

A test keeps such names out of all other modules of the audit. Those of another stack are in its
adapter. `require` is called for a part before
anything of that part is patched or read, and `bitproof doctor` shows `missing` for all parts.
"""

import inspect
import pkgutil
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, reduce
from typing import Any, TypeVar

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
        "torch": "_disable_dynamo _is_functional_tensor",
        "torch:_C": "DisableTorchFunction _DisableTorchDispatch _DisableAutocast "
        "_current_graph_task_id _current_autograd_node _is_fwd_grad_enabled _get_dispatch_mode "
        "_dispatch_keyset_full_after DispatchKey.BackendSelect _TorchDispatchModeKey.FAKE "
        "_AutoDispatchBelowADInplaceOrView _ImperativeEngine.run_backward "
        "_autograd._get_sequence_nr _functorch.peek_interpreter_stack "
        "_functorch.is_functorch_wrapped_tensor",
        "torch:_C._functions.AccumulateGrad": "_sequence_nr _input_metadata",
        "torch:_C._functions.MseLossBackward0": "_saved_reduction",
        "torch._guards": "TracingContext.try_get",
        "torch._ops:OpOverload": "_schema redispatch",
        "torch:Tensor": "_base _is_view _version",
        "torch.autograd": "Variable._execution_engine Function._backward_cls._forward_cls",
        "torch.library": "Library._destroy get_kernel",
        "torch.nn:Module": "_parameters _modules _forward_hooks",
        "torch.nn.modules.module": "_global_forward_hooks_with_kwargs",
        "torch.nn.utils.clip_grad": "_clip_grads_with_norm_",
        "torch.optim:Optimizer": "_optimizer_step_pre_hooks _optimizer_step_post_hooks",
        "torch.serialization": "_load _legacy_load",
    },
    "torch.compile": {"torch._dynamo.utils": "counters"},
    "torch.distributed": {"torch.distributed.distributed_c10d": "_get_default_store"},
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
            with own.DisableTorchFunction(), own._DisableTorchDispatch():
                yield
    finally:
        _thread.records = before


def run_records_graph() -> bool:
    """Whether the run itself has gradients enabled."""
    return torch.is_grad_enabled() if _thread.records is None else _thread.records


def eager(function: F, *, recursive: bool = True) -> F:
    """The function, which dynamo will not trace. Its first call imports dynamo."""
    return torch._disable_dynamo(function, recursive)  # type: ignore[attr-defined,return-value]


def has_compiled() -> bool:
    return bool(torch._dynamo.utils.counters["stats"]["unique_graphs"])


def is_traced() -> bool:
    """Whether operators are being recorded to run later, so that their results cannot be read."""
    return bool(
        torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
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


def in_function() -> bool:
    """Whether this is inside the forward pass of an `autograd.Function`."""
    return not torch._C._is_fwd_grad_enabled()


def running_node() -> Node | None:
    return torch._C._current_autograd_node()


def next_node() -> int:
    """The sequence number that this thread's next node will get."""
    return torch._C._autograd._get_sequence_nr()


def number_of(node: Node) -> int:
    return node._sequence_nr()


def input_shape(node: Node, slot: int) -> tuple[int, ...]:
    return tuple(node._input_metadata[slot].shape)


def function_of(node: Node) -> type:
    return node._forward_cls


def reduction_of(node: Node) -> int | None:
    """For the node of one of torch's losses: 0 is none, 1 the mean, and 2 the sum."""
    return getattr(node, "_saved_reduction", None)


# The dispatcher

LAST_KEY = "BackendSelect"  # every call passes it just before the device's own kernel


def schema_of(operator: Any) -> tuple[str, list[str]]:
    """Its name, such as aten::mm, and the names of its arguments."""
    return operator._schema.name, [argument.name for argument in operator._schema.arguments]


def keys_below() -> Any:
    return torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


def unregister(library: torch.library.Library) -> None:
    library._destroy()


# Ranks


def default_store() -> Any:
    require("torch.distributed")
    return torch.distributed.distributed_c10d._get_default_store()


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
