"""Training with torchtitan's own trainer, on 2 or 4 ranks.

Its device, its memory monitor and its data are replaced. So is flex attention, which has no
backward pass on a CPU.
"""

import json
import sys
import tempfile
from collections import defaultdict
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import driver
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed.fsdp import FSDPModule
from torchtitan.tools import utils


def nothing(*args, **kwargs):
    return None


utils.device_type = "cpu"
utils.get_local_device = lambda: torch.device("cpu")
utils.has_cuda_capability = lambda *_: True
utils.device_module = SimpleNamespace(
    **dict.fromkeys(
        ("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"), nothing
    ),
    current_device=lambda: 0,
    device_count=lambda: 1,
    get_device_name=lambda _: "cpu",
    get_device_properties=lambda _: SimpleNamespace(total_memory=2**34),
    memory_stats=lambda _: defaultdict(int),
)

from torchao.float8 import float8_ops  # noqa: E402
from torchtitan import train as titan  # noqa: E402
from torchtitan.distributed import utils as distributed  # noqa: E402
from torchtitan.models.common import attention, decoder  # noqa: E402

from bitproof import simulate  # noqa: E402


def causal(self, *heads, scale=None, enable_gqa=False, **_):
    q, k, v = (own.transpose(1, 2) for own in heads)
    y = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=enable_gqa)
    return y.transpose(1, 2)


def divide(module, factor, set_factor=FSDPModule.set_gradient_divide_factor):
    set_factor(module, factor)
    module.set_force_sum_reduction_for_comms(True)  # gloo has no PREMUL_SUM


def with_two_layers(manager, parse=titan.ConfigManager.parse_args):
    """Six take minutes on a CPU with no bf16 instructions."""
    config = parse(manager, sys.argv[1:])
    del config.model_spec.model.layers[2:]
    return config


titan.ConfigManager.parse_args = with_two_layers
attention.FlexAttention.forward = lambda self, q_BLNH, k_BLNH, v_BLNH, **options: causal(
    self, q_BLNH, k_BLNH, v_BLNH, **options
)
decoder.Decoder.get_attention_masks = distributed.set_pg_timeouts = nothing
FSDPModule.set_gradient_divide_factor = divide


def write_data(home):
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(2048)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.add_special_tokens(["w1", "w2"])
    words.save(str(home / "tokenizer.json"))
    (home / "tokenizer_config.json").write_text(json.dumps({"bos_token": "w1", "eos_token": "w2"}))
    rows = torch.randint(3, 2048, (200, 50), generator=torch.Generator().manual_seed(0)).tolist()
    lines = (json.dumps({"text": " ".join(f"w{i}" for i in row)}) for row in rows)
    (home / "data").mkdir()
    (home / "data/train.json").write_text("\n".join(lines))


def train(model="llama3", variant="", *, spoil=nothing, fault=nullcontext, **degrees):
    clip, weights = distributed.clip_grad_norm_, []

    def clipping(parameters, *args, **kwargs):
        weights[:] = parameters
        for weight in weights:
            spoil(weight, weight.grad.to_local())
        return clip(weights, *args, **kwargs)

    with tempfile.TemporaryDirectory() as home:
        write_data(Path(home))
        words = f"""train --module {model} --config {model}_debugmodel{variant} --debug.seed 0
            --hf_assets_path {home} --dump_folder {home}/out --dataloader.dataset_path {home}/data
            --training.steps 3 --training.seq_len 32 --training.local_batch_size 4
            --training.disable_cuda_graphs --parallelism.spmd_backend partial_dtensor""".split()
        words += [f"--parallelism.{name}_degree={count}" for name, count in degrees.items()]
        with (
            patch.object(sys, "argv", words),
            patch.object(distributed, "clip_grad_norm_", clipping),
            patch.object(torch.distributed, "destroy_process_group", nothing),
            fault(),
        ):
            titan.main()
    return weights


def in_fp8(gain=1.0):
    multiply = float8_ops.addmm_float8_unwrapped
    with (
        simulate.installed("h100"),
        patch.object(
            float8_ops, "addmm_float8_unwrapped", lambda *a, **k: gain * multiply(*a, **k)
        ),
    ):
        return train(variant="_float8")


def shift_strided_shards(weight, gradient):
    if "_StridedShard" in repr(weight.placements):
        gradient.copy_(gradient.roll(1, 0))


def double_experts(weight, gradient):
    gradient.mul_(2 if weight.ndim == 3 else 1)


experts = partial(train, "deepseek_v3", expert_parallel=2)
RUNS = {
    "fsdp": train,
    "tensor": partial(train, tensor_parallel=2),
    "hybrid": partial(train, data_parallel_replicate=2),
    "experts": experts,
    "fp8": in_fp8,
    "fault-strided": partial(train, tensor_parallel=2, spoil=shift_strided_shards),
    "fault-experts": partial(experts, spoil=double_experts),
    "fault-fp8": partial(in_fp8, 1.02),
}

if __name__ == "__main__":
    driver.main(RUNS)
