"""axolotl's keys that are not honoured: why each has no effect here, or is refused."""

from fnmatch import fnmatchcase

# Older or mistaken spellings of keys in the config.
ALIASES = {
    "pad_to_seq_len": "pad_to_sequence_len",
    "evaluation_strategy": "eval_strategy",
    "type_of_model": "model_type",
    "model_revision": "revision_of_model",
    "float16": "fp16",
}
# These switch on an attention kernel, as `attn_implementation` does.
ATTENTION = {
    "sdp_attention": "sdpa",
    "eager_attention": "eager",
    "flash_attention": "flash_attention_2",
    "flex_attention": "flex_attention",
    "xformers_attention": "xformers",
}
# These kernels and plugins only change speed, so they are noted and left out. Here and below, a
# string is a list of globs with spaces between them.
SAME_ATTENTION = "flash_attention_* flex_attention xformers */*flash-attn*"
SAME_PLUGINS = "*.LigerPlugin *.CutCrossEntropyPlugin *.KernelsPlugin *.SwanLabPlugin"

# Keys that change axolotl's result and not bitproof's, each with the difference.
DIFFERENT = {
    "liger_use_token_scaling": "axolotl multiplies each token's loss by its probability, and "
    "bitproof trains on the plain cross entropy",
    "skip_prepare_dataset": "axolotl leaves the rows as they are, and bitproof tokenizes them by "
    "their `type`, and applies sequence_len",
    "streaming": "axolotl reads rows as it needs them and shuffles them in a buffer, and bitproof "
    "reads and shuffles all of `datasets` first. Only pretraining_dataset is read in part",
    "sample_packing_eff_est": "axolotl estimates the number of steps from it, and so the schedule, "
    "and bitproof counts the packed rows",
    "average_tokens_across_devices": "axolotl ignores it and averages the ranks' mean losses, and "
    "bitproof takes the mean over the tokens of all ranks",
}

# Each reason, with the keys that are ignored for it.
NO_EFFECT = {
    "no logging service is used": "wandb_* use_wandb mlflow_* use_mlflow hf_mlflow_* comet_* "
    "use_comet trackio_* use_trackio swanlab_* use_swanlab otel_* use_otel_metrics",
    "nothing is uploaded": "hub_model_id hub_strategy hub_revision push_dataset_to_hub "
    "hf_use_auth_token",
    "it speeds up the same maths": "liger_* cut_cross_entropy chunked_cross_entropy* use_kernels "
    "flash_attn_* flex_attn_compile_kwargs torch_compile_backend torch_compile_mode tiled_mlp* "
    "use_scattermoe use_sonicmoe experts_implementation fused_attn_kernel torch_compile_options "
    "sdpa_varlen large_head_attention gemma4_hybrid_attn_impl",
    "it saves memory, and changes no result": "activation_offloading layer_offloading gc_steps "
    "experimental_skip_move_to_device low_cpu_mem_usage torch_empty_cache_steps "
    "gpu_memory_limit max_memory device_map gc_collect_steps selective_checkpointing",
    "one process tokenizes the data on each run": "dataset_prepared_path dataset_processes "
    "dataset_num_proc dataset_keep_in_memory dataloader_num_workers dataloader_pin_memory "
    "dataloader_prefetch_factor remove_unused_columns num_dataset_shards_to_save "
    "sample_packing_mp_start_method is_preprocess preprocess_iterable",
    "all rows that are read are shuffled together": "*_multipack_buffer_size",
    "no samples or profiles are made": "eval_table_size eval_max_new_tokens debug profiler_steps* "
    "include_tokens_per_second include_tkps generate_samples num_generation_samples generation_* "
    "gradio_*",
    "torchrun sets up the ranks": "local_rank world_size ddp ddp_* device",
    "axolotl works it out for itself": "total_num_tokens total_supervised_tokens "
    "axolotl_config_path",
    "axolotl ignores it too: cosine_min_lr_ratio sets the lowest rate": "eta_min",
    "it is read from the model and tokenizer": "is_*_derived_model tokenizer_use_fast "
    "tokenizer_save_jinja_files",
    "bitproof always does this": "save_safetensors",
    "weights are float32, and `bf16` sets the dtype of activations": "float32",
    "it applies only with `adapter`": "lora_* peft_* loraplus_* qlora_sharded_model_loading "
    "merge_method embeddings_skip_upcast",
    "FSDP2 has no such setting": "fsdp_config.limit_all_gathers fsdp_config.sync_module_states "
    "fsdp_config.use_orig_params fsdp_config.backward_prefetch fsdp_config.forward_prefetch "
    "fsdp_config.cpu_offload_pin_memory",
    "`reshard_after_forward` and `dp_replicate_size` say how to shard": (
        "fsdp_config.sharding_strategy"
    ),
    "the final model is always whole": "fsdp_config.final_state_dict_type "
    "fsdp_final_state_dict_type",
    "data sets run no code": "*dataset*.trust_remote_code",
}

# Each reason, with the keys that are refused for it unless they are blank, false, 0 or empty.
LACKING = {
    "bitproof trains the model's own weights, with no adapter": "adapter peft lora_model_dir "
    "relora* merge_lora unsloth_*",
    "only unfrozen_parameters chooses the weights to train": "lisa_* freeze_* spectrum_*",
    "bitproof keeps float32 master weights": "load_in_8bit load_in_4bit gptq bnb_config_kwargs "
    "quantize_moe_experts quantization use_onebitllms",
    "qat rounds linear layers only": "qat.quantize_embedding",
    "bitproof shards with FSDP2 only": "deepspeed deepcompile use_ray ray_* resources_per_worker "
    "tensor_parallel_size context_parallel_size sequence_parallel_degree expert_parallel_size "
    "heads_k_stride ring_attn_func",
    "all layers compute in one dtype, which `bf16` sets": "fp32_norms fp32_norm_classes "
    "fsdp_config.mixed_precision_policy",
    "bitproof has no loss scaling: use bf16": "fp16",
    "bitproof runs a training loop of its own": "trainer_cls accelerator_config dynamic_checkpoint",
    "bitproof trains on the next token, with no other objective": "rl rl_beta trl vllm dpo_* "
    "orpo_* kto_* simpo_* cpo_* rpo_alpha ebft max_prompt_len precompute_ref_log_probs "
    "reward_model process_reward_model num_labels center_rewards_coefficient kd_* diffusion* "
    "use_dynamic_finetuning *datasets.logprobs_field *datasets.temperature",
    "bitproof trains on text only": "processor_type processor_kwargs role_boundaries image_size "
    "image_resize_algorithm",
    "bitproof loads the model as it is": "base_model_config overrides_of_model_config "
    "overrides_of_model_kwargs model_config model_kwargs rope_scaling shrink_embeddings "
    "added_tokens_overrides fix_untrained_tokens neftune_noise_alpha noisy_embedding_alpha "
    "s2_attention sage_attention flash_optimum scaling_softmax* llama4_linearized_experts "
    "output_router_logits tokenizer_legacy tokenizer_use_mistral_common",
    "bitproof has no such schedule": "lr_scheduler_kwargs lr_quadratic_warmup lr_div_factor "
    "lr_groups embedding_lr* jagged_restart_*",
    "bitproof has no such optimizer setting": "optim_args optim_target_modules adam_beta3 "
    "adam_epsilon2 dion_* qgalore_* torchdistx_path",
    "give micro_batch_size and gradient_accumulation_steps": "batch_size auto_find_batch_size",
    "bitproof only reports the validation loss": "early_stopping_patience load_best_model_at_end "
    "metric_for_best_model greater_is_better do_bench_eval bench_* do_causal_lm_eval "
    "eval_causal_lm_metrics",
    "bitproof has no such data option": "group_by_length min_sample_len max_packed_sequence_len "
    "dataset_exact_deduplication dataset_shard_* shuffle_before_merging_datasets use_pose pose_* "
    "default_system_message batch_flattening multipack_real_batches dataloader_drop_last "
    "eval_sequence_len pretraining_sample_concatenation *datasets.*shards* *datasets.field_* "
    "*datasets.message_field_training_detail *datasets.conversation *datasets.input_*",
}
# For these keys, a value of 1 also means off.
SIZES = "*_parallel_size sequence_parallel_degree"


def matches(name: str, globs: str) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs.split())


def reason(name: str, table: dict[str, str]) -> str | None:
    return next((why for why, globs in table.items() if matches(name, globs)), None)
