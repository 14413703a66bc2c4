"""Training with torch-xla's FSDP, through the interface of Lightning Fabric's strategy.

Underscored names that match Lightning's are kept, so that tests written for it carry over.
torch-xla is imported only where it is needed.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed import ReduceOp
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from bitproof.devices import find_xla
from bitproof.errors import BadInput, unknown
from bitproof.parallel.grad_norm import _checked
from bitproof.parallel.xla.checkpoint import consolidate
from bitproof.parallel.xla.launch import Gather, exchange, launch
from bitproof.parallel.xla.plugins import XLAAccelerator, XLAEnvironment, XLAPrecision
from bitproof.parallel.xla.state import CheckpointSetup, load, save, to_host
from bitproof.parallel.xla.wrap import Layers, checkpoint_once, clip_, grad_norm, is_wrapped, wrap

__all__ = ["XLAAccelerator", "XLAEnvironment", "XLAFSDPStrategy", "XLAPrecision", "consolidate"]
T = TypeVar("T")


class XLAFSDPStrategy:
    """See docs/runtime.md. Any other keywords go to `XlaFullyShardedDataParallel`."""

    def __init__(
        self,
        accelerator: Any = None,
        parallel_devices: list[torch.device] | None = None,
        checkpoint_io: Any = None,
        precision: XLAPrecision | str | None = None,
        auto_wrap_policy: Layers | Callable[..., bool] | None = None,
        activation_checkpointing_policy: Layers | None = None,
        state_dict_type: Literal["full", "sharded"] = "sharded",
        sequential_save: bool = False,
        **kwargs: Any,
    ) -> None:
        if state_dict_type not in ("full", "sharded"):
            raise unknown("state_dict_type", state_dict_type, ("full", "sharded"))
        self.accelerator = accelerator
        self.parallel_devices = parallel_devices
        self.checkpoint_io = checkpoint_io
        self.precision = precision
        self.cluster_environment = XLAEnvironment()
        self._auto_wrap_policy = auto_wrap_policy
        self._activation_checkpointing_policy = activation_checkpointing_policy
        self._state_dict_type = state_dict_type
        self._sequential_save = sequential_save
        self._fsdp_kwargs = kwargs
        self._backward_sync_control = _XLAFSDPBackwardSyncControl()
        self._launched = False

    @property
    def precision(self) -> XLAPrecision:
        return self._precision

    @precision.setter
    def precision(self, given: Any) -> None:
        name = getattr(given, "precision", given)  # a name, or Lightning's precision plugin
        self._precision = XLAPrecision("32-true" if name is None else name)

    # The cluster

    def launch(self, function: Callable[..., object], *args: Any) -> None:
        """Call `function(strategy, *args)` on every device of this host, and wait for all."""
        launch(_launched, self, function, *args)

    def setup_environment(self) -> None:
        """Call this on a rank that `launch` did not start, such as a script on one device."""
        find_xla()
        self._launched = True

    def teardown(self) -> None:
        """There is nothing to undo: the strategy sets no process-wide dtype."""

    @property
    def global_rank(self) -> int:
        return self.cluster_environment.global_rank() if self._launched else 0

    @property
    def local_rank(self) -> int:
        return self.cluster_environment.local_rank() if self._launched else 0

    @property
    def node_rank(self) -> int:
        return self.cluster_environment.node_rank() if self._launched else 0

    @property
    def world_size(self) -> int:
        return self.cluster_environment.world_size() if self._launched else 1

    @property
    def is_global_zero(self) -> bool:
        return self.global_rank == 0

    @property
    def num_processes(self) -> int:
        return len(self.parallel_devices or ())

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    @property
    def root_device(self) -> torch.device:
        if not self._launched:
            raise RuntimeError(
                "there is no XLA device before processes have spawned: "
                "call `launch` or `setup_environment` first"
            )
        return _xla().device()

    # Models, optimizers and data

    def _parse_fsdp_kwargs(self) -> dict[str, Any]:
        """The keywords for `XlaFullyShardedDataParallel`. Every call returns a new, equal dict."""
        dtype = {"compute_dtype": self.precision._desired_dtype}
        return dtype | self._fsdp_kwargs | self._policy_kwargs

    @cached_property
    def _policy_kwargs(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        if (layers := self._activation_checkpointing_policy) is not None:
            if "auto_wrapper_callable" in self._fsdp_kwargs:
                raise BadInput(
                    "you cannot set both `auto_wrapper_callable` and "
                    "`activation_checkpointing_policy`: the second is a way to write the first"
                )
            if _names_classes("activation_checkpointing_policy", layers):
                wrapper = partial(_activation_checkpointing_auto_wrapper, layers)
                found["auto_wrapper_callable"] = wrapper
        policy = self._auto_wrap_policy
        if callable(policy) and not isinstance(policy, type):
            found["auto_wrap_policy"] = policy
        elif policy is not None and _names_classes("auto_wrap_policy", policy):
            try:
                from torch_xla.distributed.fsdp.wrap import transformer_auto_wrap_policy as by_class
            except ImportError:
                find_xla()  # raises a clearer error if torch-xla is missing
                raise
            found["auto_wrap_policy"] = partial(by_class, transformer_layer_cls=policy)
        return found

    def setup_module(self, module: nn.Module) -> nn.Module:
        """Wrap the layers that the policy names, and then the whole model."""
        kwargs = self._parse_fsdp_kwargs()
        find_xla()
        return wrap(module, kwargs, self._activation_checkpointing_policy or ())

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        if not any(getattr(p, "_is_sharded", False) for p in parameters):
            raise BadInput(
                "The optimizer does not seem to reference any XLAFSDP parameters. "
                "Build it from the model that `setup_module` returns"
            )
        return optimizer

    def setup_module_and_optimizers(self, module: nn.Module, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "XLAFSDPStrategy does not support the joint setup of module and optimizer(s), since "
            "wrapping replaces the parameters. Call `setup_module`, and then `setup_optimizer`"
        )

    def module_to_device(self, module: nn.Module) -> None:
        """Nothing moves: FSDP puts only each rank's shards on its device."""

    @contextmanager
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """With `empty_init`, layers skip `torch.nn.init`, for weights that are loaded next."""
        with _SkipInit() if empty_init else nullcontext():
            yield

    def module_sharded_context(self) -> AbstractContextManager[None]:
        return nullcontext()

    def process_dataloader(self, dataloader: Any) -> Any:
        """A loader that puts batches on the device. It does not split them among ranks."""
        device = self.root_device
        from torch_xla.distributed.parallel_loader import MpDeviceLoader

        if isinstance(dataloader, MpDeviceLoader):
            return dataloader
        loader = MpDeviceLoader(dataloader, device)
        for name in ("dataset", "batch_sampler"):
            setattr(loader, name, getattr(loader._loader, name, None))
        return loader

    # A step

    def no_backward_sync(
        self, module: nn.Module, enabled: bool = True
    ) -> AbstractContextManager[None]:
        """Gradients stay whole and local, until a backward pass outside this context."""
        return self._backward_sync_control.no_backward_sync(module, enabled)

    def optimizer_step(self, optimizer: Optimizer, **kwargs: Any) -> Any:
        """Step, and run the graph. `xm.optimizer_step` would wrongly all-reduce the shards."""
        loss = optimizer.step(**kwargs)
        _xla().sync()
        return loss

    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer | None,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        """Clip in place, and return the norm before clipping.

        With `error_if_nonfinite`, this runs the graph, because it must read the norm on the host.
        """
        _require_wrapped(module, "Clipping by norm", "clip_gradients_norm")
        norm = grad_norm(module, _checked(norm_type, max_norm))
        clip_(module, max_norm, norm)
        if error_if_nonfinite:
            _xla().sync()
            if not math.isfinite(value := norm.item()):
                raise RuntimeError(
                    f"The total norm of order {norm_type} for gradients is non-finite ({value}), "
                    "so nothing was clipped. To go on, pass `error_if_nonfinite=False`"
                )
        return norm

    def clip_gradients_value(
        self, module: nn.Module, optimizer: Optimizer | None, clip_val: float
    ) -> NoReturn:
        raise NotImplementedError(
            "XLA's FSDP does not support to clip gradients by value: use `clip_gradients_norm`"
        )

    # Collectives. Before launch there is only one rank, so each collective returns its input.

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """Every rank's tensor, joined along the first dimension, on the device it came from."""
        _refuse_group(group)
        if not self._launched:
            return tensor
        if not isinstance(tensor, Tensor):
            raise NotImplementedError(f"`all_gather` is only implemented for tensors: {tensor!r}")
        rows = torch.atleast_1d(tensor if sync_grads else tensor.detach()).to(self.root_device)
        gathered = Gather.apply(rows)
        if tensor.device.type != "xla":
            _xla().sync()
        return gathered.to(tensor.device)

    def all_reduce(
        self, output: Any, group: Any = None, reduce_op: ReduceOp | str | None = None
    ) -> Tensor:
        """The sum or mean over ranks of a tensor or number. For metrics: it runs the graph."""
        _refuse_group(group)
        name = str(getattr(reduce_op, "name", reduce_op) or "sum").lower()
        if name not in ("sum", "mean", "avg"):
            raise BadInput(f"XLAFSDPStrategy only supports `sum`, `mean`, `avg`, not {reduce_op}")
        if not self._launched:
            return torch.as_tensor(output)
        device = output.device if isinstance(output, Tensor) else self.root_device
        parts = torch.stack(exchange(to_host(torch.as_tensor(output))))
        return (parts.sum(0) if name == "sum" else parts.sum(0) / len(parts)).to(device)

    def broadcast(self, obj: T, src: int = 0) -> T:
        """Send any picklable object from rank `src`. A tensor arrives on the device of `obj`."""
        if not 0 <= src < self.world_size:
            raise BadInput(f"there is no rank {src} among {self.world_size}")
        if not self._launched:
            return obj
        mine = to_host(obj)
        got: Any = exchange(mine if self.global_rank == src else None)[src]
        return got.to(obj.device) if isinstance(obj, Tensor) and torch.is_tensor(got) else got  # type: ignore[return-value]

    def barrier(self, name: str | None = None) -> None:
        if self._launched:
            exchange(None)

    # Checkpoints

    def save_checkpoint(
        self,
        path: Path | str,
        state: dict[str, Any],
        storage_options: Any = None,
        filter: dict[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        """Every rank calls this. `state` must hold exactly one wrapped model, under any key."""
        if storage_options is not None:
            raise TypeError("`storage_options` is not supported: checkpoints are local files")
        path = Path(self.broadcast(str(path)))
        save(self._checkpoint_setup(), path, state, filter or {})

    def load_checkpoint(
        self,
        path: Path | str,
        state: dict[str, Any] | None = None,
        strict: bool = True,
        weights_only: bool | None = None,
    ) -> dict[str, Any]:
        """Restore `state` in place, and return what else the checkpoint holds."""
        if isinstance(state, nn.Module | Optimizer):
            raise NotImplementedError("Loading a single module or optimizer: pass it in a dict")
        if not state:
            raise BadInput(
                f"got state={state!r}, but a state with at least a model instance to reload is "
                "required, such as {'model': model}"
            )
        path = Path(self.broadcast(str(path)))
        return load(self._checkpoint_setup(), path, state, strict, weights_only is not False)

    def _checkpoint_setup(self) -> CheckpointSetup:
        return CheckpointSetup(
            launched=self._launched,
            global_rank=self.global_rank,
            local_rank=self.local_rank,
            world_size=self.world_size,
            full=self._state_dict_type == "full",
            sequential=self._sequential_save,
            io=self.checkpoint_io,
        )


class _XLAFSDPBackwardSyncControl:
    def no_backward_sync(self, module: Any, enabled: bool = True) -> AbstractContextManager[None]:
        if not enabled:
            return nullcontext()
        _require_wrapped(module, "Blocking backward sync", "no_backward_sync")
        return module.no_sync()


class _SkipInit(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs or {})


def _activation_checkpointing_auto_wrapper(
    policy: Layers, module: nn.Module, *args: Any, **kwargs: Any
) -> nn.Module:
    from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel

    if isinstance(module, tuple(policy)):
        module = checkpoint_once(module)
    return XlaFullyShardedDataParallel(module, *args, **kwargs)


def _names_classes(name: str, policy: object) -> bool:
    """Whether the policy names any layer class. Raises unless it is a set of classes."""
    if not isinstance(policy, set | frozenset) or not all(isinstance(c, type) for c in policy):
        raise TypeError(f"`{name}` must be a set of layer classes, not {policy!r}")
    return bool(policy)


def _require_wrapped(module: object, action: str, method: str) -> None:
    if not is_wrapped(module):
        raise TypeError(
            f"{action} is only possible if the module passed to `{method}` is wrapped in "
            f"`XlaFullyShardedDataParallel`, and this is a {type(module).__name__}"
        )


def _refuse_group(group: object) -> None:
    if group is not None:
        raise BadInput("`group` is not supported: every collective spans all ranks")


def _launched(strategy: XLAFSDPStrategy, function: Callable[..., object], *args: Any) -> None:
    strategy.setup_environment()
    function(strategy, *args)


def _xla() -> Any:
    import torch_xla

    return torch_xla
