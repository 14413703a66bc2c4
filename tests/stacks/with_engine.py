"""Training with Transformer Engine's own modules, on one rank."""

from functools import partial

import driver
import torch
from engine_on_cpu import planted
from torch import nn

# isort: split
import transformer_engine.pytorch as te
from transformer_engine.common.recipe import DelayedScaling, Float8CurrentScaling
from transformer_engine.pytorch.optimizers import FusedAdam

WIDTH = 128


class Through(nn.Module):
    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, x):
        return self.call(self.inner, x)


def linears(**options):
    first, second = (te.Linear(WIDTH, WIDTH, **options) for _ in range(2))
    return nn.Sequential(first, nn.GELU(), second)


def experts():
    def call(layer, x):
        return layer(x.flatten(0, 1), [48, 0, 64, 16]).view_as(x)

    return Through(te.GroupedLinear(4, WIDTH, WIDTH, bias=False), call)


def recomputed(reentrant):
    return Through(linears(bias=False), partial(te.checkpoint, use_reentrant=reentrant))


def train(
    build=linears,
    recipe=Float8CurrentScaling,
    *,
    adam=None,
    dtype=torch.float32,
    fp8_weights=False,
    size=1.0,
    loss_scale=1.0,
    **faults,
):
    torch.manual_seed(0)
    chosen = recipe and recipe()
    with te.quantized_model_init(enabled=fp8_weights, recipe=chosen):
        model = build().to(dtype)
    kind = torch.optim.AdamW if adam is None else partial(FusedAdam, **adam)
    optimizer = kind(model.parameters(), lr=1e-3, weight_decay=0.1)
    with planted(**faults):
        for _ in range(3):
            for x in torch.randn(2, 64, 2, WIDTH, dtype=dtype):
                with te.autocast(enabled=bool(recipe), recipe=chosen):
                    y = model(size * x.requires_grad_())
                (loss_scale * (y.float() - x.detach()).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
    return model.parameters()


mlp = partial(te.LayerNormMLP, WIDTH, 2 * WIDTH)
layer = partial(te.TransformerLayer, WIDTH, 4 * WIDTH, 2, hidden_dropout=0, attention_dropout=0)
split = partial(te.Linear, WIDTH, WIDTH, parameters_split=("q", "k"))
masters = partial(train, adam={"master_weights": True}, dtype=torch.bfloat16)
fp8_weights = partial(masters, partial(linears, params_dtype=torch.bfloat16), fp8_weights=True)
HALVES = {"master_weights": True, "exp_avg_dtype": torch.half, "exp_avg_sq_dtype": torch.half}
REMAINDERS = {"master_weights": True, "store_param_remainders": True}
RUNS = {
    "current": train,
    "delayed": partial(train, recipe=DelayedScaling, loss_scale=1e-3),
    "bf16": partial(train, recipe=None, dtype=torch.bfloat16),
    "layer": partial(train, layer, DelayedScaling),
    "experts": partial(train, experts),
    "split": partial(train, split),
    "ops": partial(train, lambda: te.ops.Sequential(te.ops.Linear(WIDTH, WIDTH))),
    "fp8-weights": fp8_weights,
    "reentrant": partial(train, partial(recomputed, True), DelayedScaling, size=0.003),
    "recomputed": partial(train, partial(recomputed, False), DelayedScaling, size=0.003),
    "adam": partial(train, adam={"adam_w_mode": False, "bias_correction": False}),
    "adam-halves": partial(masters, adam=HALVES),
    "adam-remainders": partial(masters, adam=REMAINDERS),
    "fault-layer": partial(train, layer, gemm_gain=1.02),
    "fault-experts": partial(train, experts, gemm_gain=1.02),
    "fault-split": partial(train, split, gemm_gain=1.02),
    "fault-fp8-weights": partial(fp8_weights, gemm_gain=1.02),
    "fault-cast": partial(train, mlp, cast_gain=1.1),
    "fault-stuck-scales": partial(train, mlp, DelayedScaling, loss_scale=1e-4, stuck_scales=True),
    "fault-adam": partial(masters, adam_rate=1.1),
    "fault-adam-halves": partial(masters, adam=HALVES, adam_rate=1.1),
    "fault-adam-remainders": partial(masters, adam=REMAINDERS, adam_rate=1.1),
}

if __name__ == "__main__":
    driver.main(RUNS)
