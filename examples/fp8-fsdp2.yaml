# A smoke run with FP8, FP8 all-gather, torch.compile and packing. Model and data come from the hub.
#   bitproof train examples/fp8-fsdp2.yaml --num-processes 2
base_model: HuggingFaceTB/SmolLM2-135M
special_tokens:
  pad_token: <|endoftext|>

datasets:
  - path: mhenrichsen/alpaca_2k_test
    type: alpaca
val_set_size: 0.05
sequence_len: 512
sample_packing: true

max_steps: 3
learning_rate: 1e-5

fp8: true
fp8_enable_fsdp_float8_all_gather: true
torch_compile: true
fsdp_version: 2
fsdp_config:
  transformer_layer_cls_to_wrap: LlamaDecoderLayer
  state_dict_type: FULL_STATE_DICT

output_dir: results/smoke
use_tensorboard: true
