"""The AdamW of bitsandbytes or torchao, whose moments are quantized, on each rank's own shards.

bitsandbytes takes only plain tensors, and neither package can cut its blocks of moments for another
number of shards. So each shard gets an optimizer of its own, and saves its state under its own key.
"""

from collections.abc import Callable, Collection
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from bitproof.errors import CannotRun, brief
from bitproof.parallel.grad_norm import to_local_if_dtensor
from bitproof.train.config.optimizer_names import PACKAGES
from bitproof.train.config.schema import Config


class LowBitAdamW(torch.optim.Optimizer):
    def __init__(
        self, groups: list[dict[str, Any]], config: Config, embeddings: Collection[Tensor]
    ) -> None:
        super().__init__(groups, {"lr": 0.0})
        self.shards: dict[Tensor, _Shard] = {}
        for group in self.param_groups:
            for weight in group["params"]:
                if to_local_if_dtensor(weight).numel():
                    shard = _Shard(weight, config, group["weight_decay"], weight in embeddings)
                    self.shards[weight] = shard
                    self.state[weight] = {_key(weight): shard.state()}

    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None and weight in self.shards:
                    self.shards[weight].step(to_local_if_dtensor(weight.grad), group["lr"])


def _key(weight: Tensor) -> str:
    if not isinstance(weight, DTensor):
        return "shard 0 of 1"
    mesh = weight.device_mesh
    return f"shard {mesh.get_local_rank(mesh.ndim - 1)} of {mesh.size(mesh.ndim - 1)}"


class _Shard:
    """One rank's part of one weight, and the package's optimizer for it."""

    def __init__(self, weight: Tensor, config: Config, decay: float, embedding: bool) -> None:
        self.weight = weight
        self.torchao = PACKAGES[config.optimizer] == "torchao"
        local = to_local_if_dtensor(weight)
        # Under a quantized all-gather the shard is a tensor subclass, so a plain copy is stepped.
        self.copy = torch.empty(local.shape, device=local.device)
        self.optimizer = _adamw(self.copy, config, decay, embedding)
        self.steps = torch.zeros(())
        try:
            self.step(torch.zeros_like(self.copy), 0.0)  # allocates the state, and moves no weight
        except (RuntimeError, AttributeError, NameError) as error:  # how a missing kernel shows
            package = PACKAGES[config.optimizer]
            raise CannotRun(
                f"optimizer: {config.optimizer} does not run on {local.device.type} with "
                f"{package} {version(package)}: {brief(error)}"
            ) from None
        self.steps.zero_()
        if self.torchao:  # its 4-bit codes have no zero, so that step has left a trace
            for tensor in self.state().values():
                tensor.zero_()

    @torch.no_grad()
    def step(self, grad: Tensor, rate: float) -> None:
        local = to_local_if_dtensor(self.weight)
        self.copy.data = torch.empty(local.shape, device=local.device).copy_(local)
        self.copy.grad = grad
        self.optimizer.param_groups[0]["lr"] = torch.tensor(rate) if self.torchao else rate
        if state := self.optimizer.state[self.copy]:
            state["step"] = self.steps.clone() if self.torchao else int(self.steps)
        # torchao compiles its step for each shape, which on a CPU costs more than it saves.
        with torch.compiler.set_stance("force_eager" if local.is_cpu else "default"):
            self.optimizer.step()
        self.steps += 1
        local.copy_(self.copy)
        self.copy.grad = None
        self.copy.data = self.copy.new_empty(0)

    def state(self) -> dict[str, Tensor]:
        """The live state as plain tensors. torchao keeps codes and scales inside a subclass."""
        tensors = {"step": self.steps}
        for name, value in self.optimizer.state[self.copy].items():
            if hasattr(value, "codes"):
                tensors |= {f"{name} codes": value.codes, f"{name} scale": value.scale}
            elif name != "step":
                tensors[name] = value
        return tensors


def _adamw(tensor: Tensor, config: Config, decay: float, embedding: bool) -> Any:
    name = config.optimizer
    betas = config.adam_beta1, config.adam_beta2
    options = {"betas": betas, "eps": config.adam_epsilon, "weight_decay": decay}
    if PACKAGES[name] == "bitsandbytes":
        from bitsandbytes.optim import AdamW

        # As in transformers, an embedding keeps 32-bit moments. Only CUDA memory can be paged.
        bits = 8 if name.endswith("8bit") and not embedding else 32
        paged = name.startswith("paged") and tensor.is_cuda
        return AdamW([tensor], optim_bits=bits, is_paged=paged, **options)
    from torchao import optim

    if name == "ao_adamw_fp8":
        return optim.AdamWFp8([tensor], **options)
    kind = optim.AdamW4bit if name == "adamw_torch_4bit" else optim.AdamW8bit
    return kind([tensor], block_size=256, **options)  # transformers' size of a block, for both
