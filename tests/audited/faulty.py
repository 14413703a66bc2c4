"""Training scripts for one process. Each is sound, unless `fault` is set."""

import copy
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from parts import Fp8Linear, Fp8Matmul, batches, encode, loss_of, main, mlp, train
from torch import nn
from torch.optim import SGD, Adam, AdamW
from torch.utils.checkpoint import checkpoint


def fused_accumulation_overwrites(fault, constant=False):
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, first):
            ctx.save_for_backward(x)
            ctx.weight, ctx.first = weight, first
            return x @ weight.t()

        @staticmethod
        def backward(ctx, dy):
            wgrad = dy.t() @ ctx.saved_tensors[0]
            buffer = ctx.weight.main_grad
            buffer.copy_(wgrad) if ctx.first and fault else buffer.add_(wgrad)
            return dy @ ctx.weight, None, None

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(32, 32) / 8)
            self.weight.main_grad = torch.zeros(32, 32)

        def forward(self, x, first):
            return Fused.apply(x, self.weight, first)

    torch.manual_seed(0)
    layer = Layer()
    optimizer = SGD(layer.parameters(), 1e-3)
    for a, b in [(torch.ones(32, 32), torch.full((32, 32), 2.0))] if constant else batches(3):
        (layer(a, True).sum() + layer(b, False).sum()).backward()
        layer.weight.grad = layer.weight.main_grad.clone()
        optimizer.step()
        optimizer.zero_grad()
        layer.weight.main_grad.zero_()


def accumulation_overwrites_constants(fault):
    fused_accumulation_overwrites(fault, constant=True)


def offload_loses_a_pass(fault):
    model = mlp()
    host = [p.detach().clone() for p in model.parameters()]
    optimizer = AdamW(host, 1e-2)
    for step in range(3):
        for i, batch in enumerate(batches(2, step)):
            (loss_of(model, batch) / 2).backward()
            for p, own in zip(model.parameters(), host, strict=True):
                if i == 0:
                    own.grad = p.grad.clone()
                elif not fault:
                    own.grad += p.grad
                p.grad = None
        nn.utils.clip_grad_norm_(host, 0.1)
        optimizer.step()
        for p, own in zip(model.parameters(), host, strict=True):
            p.data.copy_(own)


def offload_loses_two_elements(fault):
    weight = nn.Parameter(torch.zeros(2))
    host = weight.detach().clone()
    optimizer = SGD([host], 0.1)
    host.grad = torch.zeros(2)
    for i, x in enumerate(torch.tensor([[3.0, 0], [0, 4]])):
        (weight * x).sum().backward()
        if i == 0 or not fault:
            host.grad += weight.grad
        weight.grad = None
    optimizer.step()


def cached_codes_get_a_new_scale(fault, steps=3):
    class Cached(Fp8Linear):
        scale, cache = 1.0, None

        def weight_codes(self):
            self.cache = self.cache or encode(self.weight.detach(), scale=self.scale)
            used = self.scale if fault else self.cache[1]
            self.scale = 448 / self.weight.detach().abs().max()
            return self.cache[0], used

    model = mlp(Cached)
    optimizer = SGD(model.parameters(), 0.1) if steps else None
    for step in range(steps or 1):
        for batch in batches(2, step):
            loss_of(model, batch).backward()
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()
            model[0].cache = model[2].cache = None


def cached_codes_with_no_optimizer(fault):
    cached_codes_get_a_new_scale(fault, steps=0)


def dummy_step_is_counted(fault):
    model = mlp()
    optimizer = Adam(model.parameters(), 0.1)
    for p in model.parameters():
        p.grad = torch.zeros_like(p)
    optimizer.step()
    for state in () if fault else optimizer.state.values():
        state["step"].zero_()
    train(model, optimizer, steps=1)


def loss_scale_missing(fault):
    model = mlp().bfloat16()
    optimizer = SGD(model.parameters(), 1)
    for batch in batches(2, dtype=torch.bfloat16):
        (loss_of(model, batch) * (1 if fault else 1024)).backward()
        for p in model.parameters():
            p.grad /= 1024
        optimizer.step()
        optimizer.zero_grad()


def not_cleared(fault):
    weight = nn.Parameter(torch.zeros(1, dtype=torch.bfloat16))
    optimizer = SGD([weight], 1)
    for _ in range(2):
        weight.sum().backward()
        optimizer.step()
        if not fault:
            optimizer.zero_grad()


def masters_not_copied(fault, flat=False):
    model = mlp().bfloat16()
    weights = list(model.parameters())
    sizes = [p.numel() for p in weights]
    whole = torch.cat([p.detach().float().flatten() for p in weights])
    parts = [part.view_as(p) for part, p in zip(whole.split(sizes), weights, strict=True)]
    optimizer = AdamW([whole] if flat else parts, 1e-3)
    for batch in batches(3, dtype=torch.bfloat16):
        loss_of(model, batch).backward()
        whole.grad = torch.cat([p.grad.float().flatten() for p in weights])
        for part, p in zip(parts, weights, strict=True):
            part.grad, p.grad = p.grad.float(), None
        optimizer.step()
        for part, p in () if fault else zip(parts, weights, strict=True):
            p.data.copy_(part)


def flat_master_not_copied(fault):
    masters_not_copied(fault, flat=True)


def muon_on_stale_codes(fault, compiled=False):
    class Gathered(Fp8Linear):
        def refresh(self):
            self.codes = encode(self.weight.detach())

        def weight_codes(self):
            return self.codes

    def refresh():
        for layer in (model[0], model[2]):
            layer.refresh()

    model = mlp(Gathered)
    refresh()
    model.requires_grad_(False)
    optimizer = torch.optim.Muon([model[i].weight.requires_grad_() for i in (0, 2)], 0.02)
    run = torch.compile(model, backend="aot_eager") if compiled else model
    train(run, optimizer, after_step=None if fault else refresh)


def compiled_on_stale_weights(fault):
    muon_on_stale_codes(fault, compiled=True)


def empty_template(fault, distributed=False):
    model = mlp()
    optimizer = Adam(model.parameters(), 1e-2)
    train(model, optimizer, steps=1)
    with tempfile.TemporaryDirectory() as folder:
        if distributed:
            dcp.save({"optimizer": optimizer.state_dict()}, checkpoint_id=folder)
        else:
            torch.save(optimizer.state_dict(), Path(folder, "state.pt"))
        fresh = Adam(model.parameters(), 1e-2)
        template = fresh.state_dict() if fault else copy.deepcopy(optimizer.state_dict())
        if distributed:
            dcp.load({"optimizer": template}, checkpoint_id=folder)
        else:
            saved = torch.load(Path(folder, "state.pt"))
            template["state"] = {key: saved["state"][key] for key in template["state"]}
    fresh.load_state_dict(template)
    train(model, fresh, steps=1)


def distributed_resume_loses_state(fault):
    empty_template(fault, distributed=True)


def wrong_scale_in_wgrad(fault):
    model = mlp(Fp8Linear)
    model[2].wrong_wgrad = fault
    train(model, AdamW(model.parameters()))


def scale_points_the_wrong_way(fault):
    class Inverted(Fp8Linear):
        def weight_codes(self):
            scale = 448 / self.weight.detach().abs().max()
            return encode(self.weight.detach(), scale=1 / scale if fault else scale)

    model = mlp(Inverted)
    train(model, AdamW(model.parameters()))


def cleared_inside_accumulation(fault):
    model = mlp()
    optimizer = AdamW(model.parameters())
    for step in range(3):
        for i, batch in enumerate(batches(4, step)):
            if fault or i == 0:
                optimizer.zero_grad()
            (loss_of(model, batch) / 4).backward()
        optimizer.step()


def clipped_before_unscaling(fault):
    model = mlp()
    optimizer = AdamW(model.parameters())
    scaler = torch.amp.GradScaler("cpu")
    for batch in batches(3):
        scaler.scale(loss_of(model, batch)).backward()
        if not fault:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def norm_overflows_in_one_step(fault):
    weight = nn.Parameter(torch.ones(4096, dtype=torch.float16))
    optimizer = SGD([weight], 0.1)
    for size in (1, 2000 if fault else 200, 1):
        (weight * size * (1 + torch.rand_like(weight))).float().sum().backward()
        nn.utils.clip_grad_norm_([weight], 1000)
        optimizer.step()
        optimizer.zero_grad()


def untied_by_to_empty(fault):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32))
        model[2].weight = model[0].weight
    model.to_empty(device="cpu")
    if not fault:
        model[2].weight = model[0].weight
    for layer in model[::2]:
        layer.reset_parameters()
    train(model, SGD(model.parameters(), 0.1))


def never_unscaled(fault):
    model = mlp()
    optimizer = AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler("cpu")
    for batch in batches(3):
        scaler.scale(loss_of(model, batch)).backward()
        if fault:
            optimizer.step()
        else:
            scaler.step(optimizer)
            scaler.update()
        optimizer.zero_grad()


def one_gradient_twice(fault):
    model = mlp()
    train(
        model, SGD(model.parameters(), 0.1), before_step=lambda: model[0].bias.grad.mul_(1 + fault)
    )


def left_out_of_the_optimizer(fault):
    model = mlp()
    model[0].requires_grad_(fault)
    train(model, AdamW(model[2:].parameters()))


def frozen_weight_decays(fault):
    model = mlp()
    optimizer = AdamW(model.parameters(), 1e-2, weight_decay=0.1)
    for step, batch in enumerate(batches(3)):
        loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=not fault)
        model[0].requires_grad_(step < 0)


def untied(fault):
    model = mlp(width=32)
    model[2].weight = model[0].weight
    if fault:
        model[2].weight = nn.Parameter(model[2].weight.detach().clone())
    train(model, AdamW(model.parameters()))


def bias_correction_is_ahead(fault):
    class Own(AdamW):
        def step(self):
            for state in self.state.values():
                state["step"] += fault
            super().step()

    model = mlp()
    train(model, Own(model.parameters()))


def update_is_undone(fault):
    model = mlp()
    kept = model[0].weight.detach().clone()
    after = (lambda: model[0].weight.data.copy_(kept)) if fault else None
    train(model, SGD(model.parameters(), 0.1), after_step=after)


def lenient_load_skips_all(fault):
    saved = {"_orig_mod." * fault + key: value for key, value in mlp(seed=1).state_dict().items()}
    model = mlp()
    model.load_state_dict(saved, strict=False)
    train(model, AdamW(model.parameters()))


def eps_underflows_in_fp16(fault):
    model = mlp().half()
    train(model, Adam(model.parameters(), eps=1e-8 if fault else 1e-3), steps=1)


def torchs_own_fused_sgd(fault):
    model = mlp().bfloat16()
    train(model, SGD(model.parameters(), 0.5, fused=fault))


def stale_codes_under_small_updates(fault):
    class Cached(Fp8Linear):
        codes = None

        def weight_codes(self):
            self.codes = (fault and self.codes) or encode(self.weight.detach())
            return self.codes

    model = mlp(Cached, width=512)
    train(model, AdamW(model.parameters(), 1e-4))


def one_pass_lacks_the_loss_scale(fault):
    model = mlp()
    optimizer = SGD(model.parameters(), 0.1)
    scaler = torch.amp.GradScaler("cpu")
    for step in range(3):
        first, second = (loss_of(model, batch) / 2 for batch in batches(2, step))
        (first if fault else scaler.scale(first)).backward()
        scaler.scale(second).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def flat_gradients_in_another_order(fault):
    model = mlp(width=32).bfloat16()
    weights = [model[0].weight, model[2].weight]
    model.requires_grad_(False)
    master = torch.cat([w.requires_grad_().detach().float().flatten() for w in weights])
    optimizer = AdamW([master])
    loss_of(model, batches(1, dtype=torch.bfloat16)[0]).backward()
    master.grad = torch.cat([w.grad.float().flatten() for w in weights[:: -1 if fault else 1]])
    optimizer.step()


class OwnAdam(torch.optim.Optimizer):
    """It is AdamW, whatever its name says."""

    def __init__(self, parameters, fault=None):
        settings = {"lr": 0.01, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.1}
        super().__init__(parameters, settings)
        self.fault = fault

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"][: -1 if self.fault == "short" else None]:
            state = self.state[p]
            count = state["step"] = state.get("step", 0) + 1
            m, v = (state.setdefault(k, torch.zeros_like(p)) for k in ("exp_avg", "exp_avg_sq"))
            m, v = (m.clone(), v.clone()) if self.fault == "copies" else (m, v)
            m.lerp_(p.grad, 0.1)
            v.lerp_(p.grad**2, 0.01)
            p *= 1 - 0.01 * 0.1
            p -= 0.01 * m / (1 - 0.9**count) / ((v / (1 - 0.99**count)).sqrt() + 1e-8)


def last_tensor_is_passed_over(fault):
    model = mlp()
    train(model, OwnAdam(model.parameters(), fault and "short"))


def moments_are_not_stored(fault):
    model = mlp()
    train(model, OwnAdam(model.parameters(), fault and "copies"))


def state_is_loaded_in_another_order(fault):
    model = mlp(width=32)
    optimizer = AdamW(model.parameters())
    train(model, optimizer, 1)
    layers = (model[2], model[0], model[3]) if fault else (model[0], model[2], model[3])
    resumed = AdamW([p for layer in layers for p in layer.parameters()])
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    train(model, resumed, 1)


def recomputation_forgets_its_dropout(fault):
    """The adapter's second matrix starts at zero, as in LoRA, and has a row for each token."""
    torch.manual_seed(0)
    base = nn.Linear(32, 32).requires_grad_(False)
    adapter = nn.Sequential(nn.Dropout(0.1), nn.Linear(32, 8, False), nn.Linear(8, 32, False))
    nn.init.zeros_(adapter[2].weight)
    optimizer = AdamW(adapter.parameters(), 2e-4)
    for batch in batches(3):
        run = partial(checkpoint, adapter, use_reentrant=False, preserve_rng_state=not fault)
        with torch.autocast("cpu"):
            loss = loss_of(lambda x, run=run: run(x) + base(x), batch[:, :32])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def transposed_weight_is_zero(fault):
    class Matmul(Fp8Matmul):
        @staticmethod
        def backward(ctx, dy):
            x, x_scale, w, *rest = ctx.saved
            ctx.saved = x, x_scale, torch.zeros_like(w) if fault else w, *rest
            return Fp8Matmul.backward(ctx, dy)

    class Layer(Fp8Linear):
        def forward(self, x):
            return Matmul.apply(x, self.weight, *self.weight_codes(), False) + self.bias

    model = mlp(Layer)
    train(model, AdamW(model.parameters()))


def parameter_is_replaced(fault):
    model = mlp()
    optimizer = SGD(model.parameters(), 0.1)
    train(model, optimizer, 1)
    if fault:
        model[2].weight = nn.Parameter(model[2].weight.detach().clone())
    train(model, optimizer, 2, after_step=model.zero_grad)


def first_weights_are_loaded_after_each_step(fault):
    """Without the fault, they are loaded once, after a trial step."""
    model = mlp()
    optimizer, first = SGD(model.parameters(), 0.1), copy.deepcopy(model.state_dict())
    load = partial(model.load_state_dict, first)
    train(model, optimizer, 1, after_step=load)
    train(model, optimizer, 2, seed=1, after_step=load if fault else None)


def bias_gradient_is_a_mean(fault):
    class AddBias(torch.autograd.Function):
        @staticmethod
        def forward(ctx, y, bias):
            return y + bias

        @staticmethod
        def backward(ctx, dy):
            return dy, dy.mean(0) if fault else dy.sum(0)

    class Layer(Fp8Linear):
        def forward(self, x):
            y = Fp8Matmul.apply(x, self.weight, *self.weight_codes(), False)
            return AddBias.apply(y, self.bias)

    model = mlp(Layer)
    train(model, AdamW(model.parameters()))


def one_gradient_is_negated(fault):
    model = mlp()
    negate = (lambda: model[2].weight.grad.neg_()) if fault else None
    train(model, SGD(model.parameters(), 0.1), before_step=negate)


def optimizer_is_rebuilt_in_each_step(fault):
    model = mlp()
    first = AdamW(model.parameters())
    for _ in range(4):
        train(model, AdamW(model.parameters()) if fault else first, 1)


def second_optimizer_never_steps(fault):
    model = mlp()
    body, head = AdamW(model[0].parameters()), SGD(model[2:].parameters(), 0.1)
    train(model, body, 4, before_step=None if fault else head.step, after_step=head.zero_grad)


def two_optimizers_share_a_layer(fault):
    model = mlp()
    body, head = AdamW(model[: 3 if fault else 2].parameters()), AdamW(model[2:].parameters())
    train(model, body, before_step=head.step, after_step=head.zero_grad)


def checkpointing_cuts_off_a_layer(fault):
    model = mlp()
    optimizer = AdamW(model.parameters())
    for batch in batches(2):
        loss_of(
            lambda x: model[2:](checkpoint(model[:2], x, use_reentrant=fault)), batch
        ).backward()
        optimizer.step()
        optimizer.zero_grad()


def masters_are_cut_to_bf16(fault):
    model = mlp()
    cut = lambda: [p.data.copy_(p.bfloat16()) for p in model.parameters()]  # noqa: E731
    train(model, AdamW(model.parameters(), 1e-5), after_step=cut if fault else None)


def clipped_too_late(fault):
    model = mlp()
    optimizer = AdamW(model.parameters())
    clip = partial(nn.utils.clip_grad_norm_, list(model.parameters()), 0.1)
    for batch in batches(3):
        loss_of(model, batch).backward()
        for action in (optimizer.step, clip) if fault else (clip, optimizer.step):
            action()
        optimizer.zero_grad()


def no_master_weights(fault):
    model = mlp().to(torch.bfloat16 if fault else torch.float32)
    train(model, AdamW(model.parameters(), 1e-5))


if __name__ == "__main__":
    main(globals())
