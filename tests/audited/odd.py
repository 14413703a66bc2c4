"""Sound training scripts that do unusual things. None may fail an audit."""

import copy

import torch
import torch.nn.functional as F
from parts import Fp8Linear, batches, loss_of, mlp, train
from torch import nn
from torch.optim import SGD, Adam, AdamW
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode


def every_stock_optimizer():
    for dtype in (torch.float32, torch.bfloat16):
        for kernel in ({"foreach": False}, {"foreach": True}, {"fused": True}):
            for kind, options in (
                (SGD, {"momentum": 0.9, "nesterov": True}),
                (SGD, {"momentum": 0.5, "dampening": 0.1, "maximize": True}),
                (Adam, {"amsgrad": True}),
                (AdamW, {"betas": (0.8, 0.95)}),
            ):
                if (kind, dtype, kernel) == (SGD, torch.bfloat16, {"fused": True}):
                    continue  # it is wrong on a CPU: see faulty.py
                model = mlp().to(dtype)
                train(
                    model, kind(model.parameters(), 0.01, weight_decay=0.1, **options, **kernel), 2
                )


def other_optimizers():
    for kind in (torch.optim.RMSprop, torch.optim.NAdam, torch.optim.Adafactor, torch.optim.RAdam):
        model = mlp()
        train(model, kind(model.parameters()), 2)


def lbfgs():
    model = mlp()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

    def closure():
        optimizer.zero_grad()
        loss = loss_of(model, batches(1)[0])
        loss.backward()
        return loss

    for _ in range(2):
        optimizer.step(closure)


def ema_and_a_teacher():
    model, teacher = mlp(), mlp(seed=1).requires_grad_(False)
    ema = copy.deepcopy(model)
    optimizer = AdamW(model.parameters())
    for x, _ in batches(3):
        F.mse_loss(model(x), teacher(x)).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        with torch.no_grad():
            torch._foreach_lerp_(list(ema.parameters()), list(model.parameters()), 0.1)
            ema(x)


def gan():
    generator, critic = mlp(), mlp(seed=1)
    g, c = Adam(generator.parameters()), Adam(critic.parameters())
    for noise, real in batches(3):
        c.zero_grad()
        critic(real)[:, 0].mean().backward()
        (-critic(generator(noise))[:, 0].mean()).backward()
        c.step()
        for p in critic.parameters():
            p.data.clamp_(-0.1, 0.1)
        g.zero_grad()
        critic(generator(noise))[:, 0].mean().backward()
        g.step()


def skipped_steps_and_sums():
    model = mlp()
    optimizer = SGD(model.parameters(), 0.01)
    for step in range(5):
        for x, y in batches(2, step):
            F.mse_loss(model(x), y, reduction="sum").backward()
        for p in model.parameters():
            p.grad /= 2 * x.numel()
        if step != 1:
            optimizer.step()
        optimizer.zero_grad()


def own_clipping():
    def clip():
        norm = torch.cat([p.grad.flatten() for p in model.parameters()]).norm()
        for p in model.parameters():
            p.grad *= 0.01 / norm

    model = mlp()
    train(model, SGD(model.parameters(), 0.1), before_step=clip)
    train(
        model,
        Adam(model.parameters()),
        before_step=lambda: nn.utils.clip_grad_value_(model.parameters(), 1e-3),
    )


def spectral_norm():
    torch.manual_seed(1)
    norm = nn.utils.spectral_norm
    model = nn.Sequential(norm(nn.Linear(32, 128)), nn.ReLU(), norm(nn.Linear(128, 32)))
    train(model, Adam(model.parameters()), 4)


def a_scripted_layer():
    model = mlp()
    model[0] = torch.jit.script(model[0])
    train(model, AdamW(model.parameters()))


def fp16_that_overflows():
    model = mlp()
    optimizer = AdamW(model.parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
    for batch in batches(10):
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model, batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def recomputation_and_reuse():
    for reentrant in (False, True):
        model = mlp(Fp8Linear if reentrant else nn.Linear, width=32)
        model[1] = nn.ReLU(inplace=True)
        optimizer = AdamW(model.parameters())
        for x, y in batches(2):
            with torch.autocast("cpu", enabled=not reentrant):
                x = model(x) if reentrant else model(x.view(2, 24, 32)).flatten(0, 1)
                x = checkpoint(model, x, use_reentrant=reentrant)
            F.mse_loss(x.float(), y).backward()
            optimizer.step()
            optimizer.zero_grad()


def layers_that_are_not_linear():
    class Scaled(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight * 0.3, self.bias)

    class Fused(Fp8Linear):
        def forward(self, x):
            return F.relu(super().forward(x))

    class Ternary(nn.Linear):
        def forward(self, x):
            size = self.weight.abs().mean()
            rounded = (self.weight / size).round().clamp(-1, 1) * size
            return F.linear(x, self.weight + (rounded - self.weight).detach(), self.bias)

    for kind in (Scaled, Fused, Ternary):
        model = mlp(kind)
        train(model, AdamW(model.parameters()), 2)


def gradient_penalty_under_a_flop_counter():
    model = mlp()
    optimizer = AdamW(model.parameters())
    for x, y in batches(3):
        loss = F.mse_loss(model(x.requires_grad_()), y)
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        (loss + 100 * slope.square().sum()).backward()
        with FlopCounterMode(display=False):
            optimizer.step()
        optimizer.zero_grad()


def gradient_penalty_on_a_pass_of_its_own():
    model = mlp()[:3]
    optimizer = SGD(model.parameters(), 0.1)
    for x, y in batches(3):
        (slope,) = torch.autograd.grad(model(y.requires_grad_()).sum(), y, create_graph=True)
        (model(x).mean() + (slope.norm(dim=1) - 1).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()


def steps_inside_backward():
    model = mlp()
    optimizers = {p: AdamW([p]) for p in model.parameters()}

    def step(p):
        optimizers[p].step()
        optimizers[p].zero_grad()

    for p in optimizers:
        p.register_post_accumulate_grad_hook(step)
    for batch in batches(4):
        loss_of(model, batch).backward()


def a_new_head_and_a_resume():
    model = mlp().requires_grad_(False)
    model[2] = nn.Linear(64, 32)
    optimizer = AdamW(model[2].parameters())
    train(model, optimizer, 1)
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    optimizer = AdamW(model[2].parameters())
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    train(model, optimizer, 2)


def sparse_embedding_and_attention():
    torch.manual_seed(0)
    table = nn.Embedding(50, 32, sparse=True)
    block = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    optimizers = torch.optim.SparseAdam(table.parameters()), AdamW(block.parameters())
    for _ in range(3):
        with torch.autocast("cpu"):
            block(table(torch.randint(50, (2, 16))))[..., 0].mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
