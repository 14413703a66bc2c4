"""Training with Megatron Core's own GPT, DDP, schedules and optimizers, on 2 or 4 ranks."""

import logging
import sys
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import driver
import torch
from engine_on_cpu import planted

# isort: split
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import layers
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnBackend
from megatron.core.transformer.module import Float16Module

logging.disable(logging.WARNING)
torch._dynamo.config.disable = True
LENGTH, WORDS, PASSES = 32, 256, 2


def forward_step(batches, model):
    tokens = next(batches)
    mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
    losses = model(tokens, torch.arange(LENGTH).expand_as(tokens), mask, labels=tokens.roll(-1, 1))
    return losses, lambda own: (own.sum(), torch.tensor(own.numel(), dtype=torch.int), {})


def build(engine, tp, pp, ep, experts, **settings):
    config = TransformerConfig(
        num_layers=2,
        hidden_size=128,
        num_attention_heads=2,
        bf16=True,
        params_dtype=torch.bfloat16,
        pipeline_dtype=torch.bfloat16,
        fp8_recipe="tensorwise",
        hidden_dropout=0,
        attention_dropout=0,
        add_bias_linear=False,
        normalization="RMSNorm",
        attention_backend=AttnBackend.unfused,
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        expert_model_parallel_size=ep,
        num_moe_experts=experts,
        moe_grouped_gemm=bool(experts),
        moe_token_dispatcher_type="alltoall",
        deallocate_pipeline_outputs=True,  # as Megatron's own scripts set it
        **{"gradient_accumulation_fusion": True, "finalize_model_grads_func": finalize_model_grads}
        | settings,
    )
    spec = gpt_layer_specs.get_gpt_layer_local_spec(normalization="RMSNorm")
    if engine:
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(experts, bool(experts))
    ends = parallel_state.is_pipeline_first_stage(), parallel_state.is_pipeline_last_stage()
    options = dict(zip(("pre_process", "post_process"), ends, strict=True))
    model = GPTModel(
        config, spec, WORDS, LENGTH, share_embeddings_and_output_weights=True, **options
    )
    return config, Float16Module(config, model)


def train(
    *,
    engine=True,
    tp=1,
    pp=1,
    ep=1,
    experts=None,
    sharded=False,
    aware=False,
    clears=True,
    marks=False,
    fault=nullcontext,
    **settings,
):
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tp, pp, expert_model_parallel_size=ep)
    tensor_parallel.model_parallel_cuda_manual_seed(0, force_reset_rng=True)
    torch.manual_seed(parallel_state.get_pipeline_model_parallel_rank())
    config, model = build(engine, tp, pp, ep, experts, use_cpu_initialization=True, **settings)
    for name, weight in model.named_parameters():  # megatron-norm-omits-split-experts
        if marks and ".experts." in name:
            weight.tensor_model_parallel = True
    buckets = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True, use_distributed_optimizer=sharded
    )
    model = DistributedDataParallel(config, buckets, model)
    options = {"use_distributed_optimizer": sharded, "use_precision_aware_optimizer": aware}
    stepping = OptimizerConfig(lr=1e-3, bf16=True, params_dtype=torch.bfloat16, **options)
    optimizer = get_megatron_optimizer(stepping, [model])
    data = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())
    with fault():
        for _ in range(3):
            if clears:
                model.zero_grad_buffer()
            optimizer.zero_grad()
            get_forward_backward_func()(
                forward_step_func=forward_step,
                data_iterator=iter(torch.randint(WORDS, (PASSES, 2, LENGTH), generator=data)),
                model=model,
                num_microbatches=PASSES,
                seq_length=LENGTH,
                micro_batch_size=2,
            )
            optimizer.step()
    return model.parameters()


def leaving_out(name):
    return lambda: patch.dict(finalize_model_grads.__globals__, {name: lambda *a, **k: None})


def unreduced_rows():
    return patch.object(layers, "reduce_from_tensor_model_parallel_region", lambda x, group: x)


def unreduced_dgrad():
    function = layers.LinearWithGradAccumulationAndAsyncCommunication
    backward = function.backward

    def unreduced(ctx, dy):
        ctx.allreduce_dgrad = False
        return backward(ctx, dy)

    return patch.object(function, "backward", staticmethod(unreduced))


def doubled_experts():
    finish = DistributedDataParallel.finish_grad_sync

    def doubling(model, *args, **kwargs):
        finish(model, *args, **kwargs)
        for buffer in model.expert_parallel_buffers:
            buffer.scale_gradients(2)

    return patch.object(DistributedDataParallel, "finish_grad_sync", doubling)


def renamed():
    """As in a version whose optimizer keeps its shards under another name."""

    def read(own):
        is_ours = sys._getframe(1).f_globals["__name__"].startswith("megatron")
        return vars(own)["shard_float16_groups"] if is_ours else own.under_another_name

    return patch.object(DistributedOptimizer, "shard_float16_groups", property(read), create=True)


fp8 = partial(train, fp8="hybrid")
RUNS = {
    "fp8": fp8,
    "unfused": partial(train, engine=False, gradient_accumulation_fusion=False),
    "sharded": partial(fp8, sharded=True),
    "precision-aware": partial(train, sharded=True, aware=True),
    "tensor": partial(train, engine=False, tp=2),
    "tensor-fp8": partial(fp8, tp=2),
    "sequence": partial(train, tp=2, sequence_parallel=True),
    "pipeline": partial(fp8, pp=2),
    "experts": partial(train, ep=2, experts=4),
    "split-experts": partial(train, tp=2, sequence_parallel=True, experts=4, marks=True),
    "recomputed": partial(
        fp8, recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1
    ),
    "sequence-sharded": partial(train, tp=2, sequence_parallel=True, sharded=True),
    "pipeline-experts": partial(train, pp=2, ep=2, experts=4, sharded=True),
    "fault-gemm": partial(fp8, fault=partial(planted, gemm_gain=1.02)),
    "fault-overwrite": partial(fp8, fault=partial(planted, overwrite=True)),
    "fault-unreduced": partial(train, finalize_model_grads_func=None),
    "fault-uncleared": partial(train, sharded=True, clears=False),
    "fault-precision-aware": partial(
        train, sharded=True, aware=True, fault=partial(planted, adam_rate=1.1)
    ),
    "fault-rows": partial(train, engine=False, tp=2, fault=unreduced_rows),
    "fault-dgrad": partial(train, engine=False, tp=2, fault=unreduced_dgrad),
    "fault-norms": partial(
        train,
        tp=2,
        sequence_parallel=True,
        fault=leaving_out("_allreduce_non_tensor_model_parallel_grads"),
    ),
    "fault-embeddings": partial(train, pp=2, fault=leaving_out("_allreduce_word_embedding_grads")),
    "fault-experts": partial(train, ep=2, experts=4, fault=doubled_experts),
    "fault-unmarked-experts": partial(train, tp=2, sequence_parallel=True, experts=4),
    "fault-unrecognised": partial(train, sharded=True, fault=renamed),
}

if __name__ == "__main__":
    driver.main(RUNS)
