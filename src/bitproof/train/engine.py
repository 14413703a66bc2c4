"""A rank's device and its communication with other ranks: FSDP2, on gloo or NCCL."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, distribute_tensor

from bitproof import parallel
from bitproof.backends.protocol import SupportsShard, offers
from bitproof.devices import open_device
from bitproof.errors import BadInput, BitproofError, brief
from bitproof.train import bfloat16
from bitproof.train import model as models
from bitproof.train.config.schema import Config
from bitproof.train.data.batches import MicroBatch
from bitproof.train.output.disk import os_error

T = TypeVar("T")


def rank_device(kind: str) -> torch.device:
    """The device of this rank, in a process that torchrun started."""
    if kind == "cuda":
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    return torch.device(kind)


def mesh_backend(device: torch.device, offload: bool) -> str:
    """On GPUs it is NCCL alone, as in most training, unless shards are kept in host memory."""
    if device.type != "cuda":
        return "gloo"
    return "cpu:gloo,cuda:nccl" if offload else "nccl"


def _be_deterministic() -> None:
    """With `warn_only`, attention's backward pass would still sum in any order on a GPU."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # read at cuBLAS's first use
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


class Engine:
    def __init__(self, config: Config, device: torch.device, backend: object) -> None:
        self.config = config
        self.backend = backend
        self.device = device
        if config.deterministic:
            _be_deterministic()
        if device.type == "cuda":
            torch.cuda.set_device(open_device(str(device)))
            torch.set_float32_matmul_precision("high" if config.tf32 else "highest")
        # Losses, decisions and checkpoints' plans travel between the hosts, on gloo.
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        self.rank, self.world = dist.get_rank(), dist.get_world_size()
        # FSDP2 averages the ranks' gradients. Multiplying the loss by this turns that into a sum.
        self.loss_scale = self.world

    def prepare(self, model: Any, convert: Callable[[], None]) -> Any:
        """Convert, compile and shard, in that order."""
        config = self.config
        fsdp = config.fsdp
        blocks = models.blocks(model, config)
        groups = models.groups(model, config)
        if fsdp.cpu_ram_efficient_loading:
            whole = {name: p.detach() for name, p in model.named_parameters() if self.rank == 0}
            for buffer in model.buffers():
                dist.broadcast(buffer, 0)
        if config.recipe and config.backend != "bitproof":
            model.to(self.device)  # other stacks choose their kernels by the weights' device
        convert()
        if config.bf16 and self.device.type == "cpu":
            bfloat16.speed_up(model)
        if config.torch_compile:
            # By default, dynamo silently falls back to eager mode at the limit.
            torch._dynamo.config.fail_on_recompile_limit_hit = True
            torch._dynamo.config.recompile_limit = 64
            for block in blocks.values() or [model]:
                block.forward = torch.compile(block.forward)
        shape = (config.dp_replicate_size or 1, config.dp_shard_size or 1)
        names = "replicate", "shard"
        mesh = init_device_mesh(
            self.device.type,
            shape,
            mesh_dim_names=names,
            backend_override=dict.fromkeys(names, mesh_backend(self.device, fsdp.offload_params)),
        )
        shard = self.backend.shard if offers(self.backend, SupportsShard) else parallel.shard
        shard(
            model,
            groups,
            mesh=mesh if shape[0] > 1 else mesh["shard"],
            param_dtype=torch.bfloat16 if config.bf16 else None,
            reshard_after_forward=fsdp.reshard_after_forward,
            offload=fsdp.offload_params,
            quantized_gather=config.fp8 and config.fp8_enable_fsdp_float8_all_gather,
        )
        if fsdp.cpu_ram_efficient_loading:
            self._scatter(model, whole)
        return model

    @torch.no_grad()
    def _scatter(self, model: nn.Module, whole: dict[str, Tensor]) -> None:
        for name, shard in model.named_parameters():
            assert isinstance(shard, DTensor)
            tensor = whole.pop(name) if self.rank == 0 else torch.empty(shard.shape)
            tensor = tensor.to(self.device)
            dist.broadcast(tensor, 0)
            own = distribute_tensor(tensor, shard.device_mesh, shard.placements, src_data_rank=None)
            shard.to_local().copy_(own.to_local())

    def place(self, batch: MicroBatch) -> MicroBatch:
        return batch.to(self.device)

    def flush(self) -> None:
        """Does nothing: only XLA defers its work."""

    def clip(self, model: nn.Module, max_norm: float) -> float:
        return parallel.clip_grad_norm_(model.parameters(), max_norm)

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        optimizer.step()

    def sum(self, values: Iterable[float]) -> float:
        """Sums the values of all ranks. It also serves as a barrier."""
        total = torch.tensor(sum(values), dtype=torch.float64)
        dist.all_reduce(total)
        return total.item()

    def lead(self, action: Callable[[], T]) -> T:
        """Calls `action` on rank 0 alone. Every rank gets its result, or raises its refusal."""
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [action()]
            except BitproofError as error:
                outcome = [error]
        dist.broadcast_object_list(outcome, 0, device=torch.device("cpu"))
        if isinstance(outcome[0], BitproofError):
            raise outcome[0]
        return outcome[0]

    def whole_weights(self, model: nn.Module, scratch: Path) -> dict[str, Tensor]:
        """Gathers the state dict to rank 0's host memory. Other ranks must call it, and get {}.

        Only XLA needs the folder `scratch`.
        """
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        whole: dict[str, Any] = get_model_state_dict(model, options=options)
        # With one rank nothing is gathered, so a weight is still in its backend's wrapper.
        for name, weight in whole.items():
            if isinstance(weight, Tensor) and type(weight) is not Tensor:
                whole[name] = plain = torch.empty(weight.shape, dtype=weight.dtype)
                plain.copy_(weight.detach())
        return whole

    def save(self, state: dict[str, Any], folder: Path) -> None:
        """Each rank writes its own shards."""
        try:
            dcp.save(state, storage_writer=_Writer(folder))
        except dcp.CheckpointException as failure:
            raise os_error(_first(failure)) or OSError(brief(_first(failure))) from None

    def load(self, state: dict[str, Any], folder: Path) -> None:
        """Fills `state` in place, however many ranks saved it. A missing key is an error."""
        why = self.lead(lambda: _damage(folder))
        try:
            if why is None:
                dcp.load(state, checkpoint_id=folder)
                return
        except dcp.CheckpointException as failure:
            why = brief(_first(failure))
            if key := why.partition("Missing key in checkpoint state_dict: ")[2]:
                why = f"it lacks {key.rstrip('.')}, which this model, recipe or optimizer needs"
        raise BadInput(f"cannot resume from {folder.parent}: {why}")

    def close(self) -> None:
        self.sum([])
        dist.destroy_process_group()


class _Writer(dcp.FileSystemWriter):
    """Raises the system's own error, since an exception loses its cause on the way to rank 0."""

    def write_data(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().write_data(*args, **kwargs)
        except RuntimeError as error:
            raise os_error(error) or error from None


def _damage(folder: Path) -> str | None:
    """What is wrong with the files of the shards. torch would log tracebacks, and name no file."""
    try:
        parts = dcp.FileSystemReader(folder).read_metadata().storage_data.values()
    except FileNotFoundError:
        on_xla = any(folder.glob("*.pth"))
        return "it was saved on XLA" if on_xla else f"its {folder.name}/.metadata is missing"
    except Exception as error:
        return f"its {folder.name}/.metadata is damaged: {brief(error)}"
    ends = sorted((part.offset + part.length, part.relative_path) for part in parts)
    for name, needed in {name: end for end, name in ends}.items():
        if not (folder / name).is_file():
            return f"its {folder.name}/{name} is missing"
        if (size := (folder / name).stat().st_size) < needed:
            return f"its {folder.name}/{name} is damaged: it has {size} bytes, and needs {needed}"
    return None


def _first(failure: dcp.CheckpointException) -> BaseException:
    return next(iter(failure.failures.values()))[0]
