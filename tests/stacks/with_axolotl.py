"""Training with axolotl's own code, in FP8 under FSDP2, on 2 ranks.

axolotl and accelerate are told that a CPU has FP8 and can shard, and torchao emulates its GEMMs.
"""

import dataclasses
import json
import os
import random
from pathlib import Path
from unittest.mock import patch

import driver
import torch.distributed as dist
import transformers
from accelerate import DistributedType, ParallelismConfig
from accelerate.state import AcceleratorState
from axolotl.cli import config as loading
from axolotl.common.datasets import load_datasets
from axolotl.core import fp8
from axolotl.train import setup_model_and_trainer
from driver import RANK
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = [f"w{i}" for i in range(128)]
CONFIG = """
base_model: model
tokenizer_type: AutoTokenizer
datasets: [{path: data.jsonl, type: alpaca}]
dataset_num_proc: 1
dataloader_num_workers: 0
sequence_len: 128
sample_packing: true
pad_to_sequence_len: true
max_steps: 4
seed: 0
micro_batch_size: 1
gradient_accumulation_steps: 1
bf16: false  # with no GPU, `auto` means float16, in which this run overflows
fp16: false
learning_rate: 1.0e-2
optimizer: adamw_torch_fused
lr_scheduler: cosine
warmup_steps: 0
sdp_attention: true
fp8: true
fp8_enable_fsdp_float8_all_gather: true
fsdp_version: 2
fsdp_config:
  transformer_layer_cls_to_wrap: LlamaDecoderLayer
  auto_wrap_policy: TRANSFORMER_BASED_WRAP
  reshard_after_forward: true
ddp_backend: gloo
save_strategy: "no"
output_dir: output
"""


def stand_in():
    os.environ["ACCELERATE_USE_CPU"] = "true"
    recipe, mesh = fp8.build_fp8_linear_config, ParallelismConfig.build_device_mesh
    begin = AcceleratorState.__init__

    def begin_sharded(state, *args, fsdp_plugin=None, **kwargs):
        begin(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            fsdp_plugin.set_mixed_precision(state.mixed_precision)

    loading.compute_supports_fp8 = lambda: True
    fp8.build_fp8_linear_config = lambda **given: dataclasses.replace(recipe(**given), emulate=True)
    ParallelismConfig.build_device_mesh = lambda config, _: mesh(config, "cpu")
    AcceleratorState.__init__ = begin_sharded


def write_inputs():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=len(WORDS), num_hidden_layers=2, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("model")
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="w3"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "w0", "bos_token": "w1", "eos_token": "w2"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained("model")
    fields = "instruction", "input", "output"
    rows = ({key: " ".join(random.choices(WORDS[4:], k=8)) for key in fields} for _ in range(64))
    Path("data.jsonl").write_text("\n".join(map(json.dumps, rows)))


def train():
    transformers.set_seed(0)
    if not RANK:
        write_inputs()
        Path("config.yaml").write_text(CONFIG)
    dist.barrier()
    config = loading.load_cfg("config.yaml")
    trainer, model, *_ = setup_model_and_trainer(config, load_datasets(cfg=config))
    trainer.train()
    return list(model.parameters())


def unreduced():
    def own_part(output, input, **options):
        output.copy_(input.view(dist.get_world_size(), -1)[RANK])

    with patch.object(dist, "reduce_scatter_single", own_part):
        return train()


RUNS = {"fp8": train, "fault-unreduced": unreduced}

if __name__ == "__main__":
    stand_in()
    driver.main(RUNS)
