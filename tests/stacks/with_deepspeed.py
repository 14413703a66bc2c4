"""Training with DeepSpeed's own engine, on 2 ranks."""

import logging
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import deepspeed
import driver
import torch
from decoder import Decoder, batch, cross_entropy
from driver import RANK

deepspeed.comm.torch.build_shm_op = lambda: None  # it would compile an extension
logging.disable(logging.WARNING)
PASSES = 2


def train(stage, *, offload=False, fault=lambda _: nullcontext(), **settings):
    """With two groups of parameters, as under transformers' Trainer."""
    model = Decoder()
    matrices, vectors = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    zero = {"stage": stage, "reduce_bucket_size": 2**16, "allgather_bucket_size": 2**16}
    if stage == 3:
        zero |= {"stage3_param_persistence_threshold": 100, "sub_group_size": 20_000}
    if offload:
        zero |= {"offload_optimizer": {"device": "cpu"}}
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": PASSES,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": True},
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,
    }
    optimizer = torch.optim.AdamW(groups, 1e-2)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config | settings)
    with fault(engine.optimizer):
        for step in range(3 * PASSES):
            x, y = batch(step, RANK)
            engine.backward(cross_entropy(engine(x), y))
            engine.step()
    return model.parameters()


def shifted(zero):
    """One rank's partition of the gradient is off by an element."""
    step = zero.optimizer.step

    def shifting():
        for flat in (p for group in zero.optimizer.param_groups for p in group["params"] if RANK):
            flat.grad.copy_(flat.grad.roll(1))
        step()

    return patch.object(zero.optimizer, "step", shifting)


def ungathered(_):
    module = deepspeed.runtime.zero.stage_1_and_2
    return patch.object(module, "all_gather_dp_groups", lambda **_: None)


def never_copied_back(zero):
    return patch.object(zero, "_reassign_or_swap_out_partitioned_parameters", lambda _: None)


def another_dummy_step(wrapper):
    wrapper.initialize_optimizer_states()
    return nullcontext()


RUNS = {
    **{f"stage-{stage}": partial(train, stage) for stage in range(4)},
    "float32-sums": partial(train, 1, data_types={"grad_accum_dtype": "fp32"}),
    "offload-2": partial(train, 2, offload=True),
    "offload-3": partial(train, 3, offload=True),
    "fault-shifted-1": partial(train, 1, fault=shifted),
    "fault-shifted-3": partial(train, 3, fault=shifted),
    "fault-ungathered": partial(train, 2, fault=ungathered),
    "fault-stale": partial(train, 3, fault=never_copied_back),
    "fault-dummy-steps": partial(train, 0, fault=another_dummy_step),
}

if __name__ == "__main__":
    driver.main(RUNS)
