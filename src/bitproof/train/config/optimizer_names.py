"""The optimizers that a config may name, and whose they are. This module loads no torch."""

from typing import Literal, get_args

Torch = Literal["adamw_torch_fused", "adamw_torch", "sgd", "muon"]
Bitsandbytes = Literal["adamw_bnb_8bit", "adamw_8bit", "paged_adamw_8bit", "paged_adamw_32bit"]
Torchao = Literal["adamw_torch_8bit", "adamw_torch_4bit", "ao_adamw_fp8"]
OptimizerName = Literal[Torch, Bitsandbytes, Torchao]

# The package of each optimizer that is not torch's. Their state belongs to one shard of a weight.
PACKAGES = {
    **dict.fromkeys(get_args(Bitsandbytes), "bitsandbytes"),
    **dict.fromkeys(get_args(Torchao), "torchao"),
}
