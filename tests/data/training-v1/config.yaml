base_model: ./model
datasets:
- path: data.jsonl
  type: alpaca
fp8: true
fp8_enable_fsdp_float8_all_gather: false
fsdp_config:
  state_dict_type: FULL_STATE_DICT
fsdp_version: 2
learning_rate: 0.002
max_steps: 3
micro_batch_size: 2
output_dir: out
recipe: delayed
sample_packing: true
save_steps: 2
seed: 0
sequence_len: 192
torch_compile: false
val_set_size: 0
