"""Scripts with optimizers of their own. Each is sound, unless it is given the name of a fault."""

import torch
from steps import WIDTH, fit
from torch import nn


def stepped_by(make, dtype=torch.float32, steps=3):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))).to(dtype)

    def loss():
        x = torch.randn(64, WIDTH, dtype=dtype)
        return (model(x) - x).float().square().mean()

    return fit(model, loss, make(model.parameters()), steps)


def lion(fault=None):
    class Lion(torch.optim.Optimizer):
        def __init__(self, params, lr=1e-2):
            super().__init__(params, {"lr": lr})
            self.count = 0

        @torch.no_grad()
        def step(self):
            self.count += 1
            for group in self.param_groups:
                for weight in group["params"]:
                    owner = group["params"][0] if fault == "shared" else weight
                    state = self.state[owner]
                    state["count"] = state.get("count", 0) + 1
                    mean = state.setdefault("mean", torch.zeros_like(weight))
                    count = self.count if fault == "unsaved" else state["count"]
                    rate = (1e-2 if fault == "fixed-rate" else group["lr"]) * min(count / 4, 1)
                    weight -= rate * (0.9 * mean + 0.1 * weight.grad).sign()
                    mean.lerp_(weight.grad, 0.5)

    return stepped_by(Lion)


def muon(fault=None):
    class Muon(torch.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {"lr": 0.02})

        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                mean = self.state[weight].setdefault("mean", torch.zeros_like(weight))
                left, _, right = torch.linalg.svd(mean.lerp_(weight.grad, 0.1))
                update = mean / mean.norm() if fault else left @ right
                weight.mul_(0.999).sub_(update, alpha=self.param_groups[0]["lr"])

    return stepped_by(Muon)


def own_rule(fault=None, name="Lion", counter="step", steps=3):
    """Optimizers by hand that keep their state under torch's names."""

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        (first, second), rate, decay = group["betas"], group["lr"], group["weight_decay"]
        for weight in group["params"]:
            state, gradient = self.state[weight], weight.grad
            mean = state.setdefault("exp_avg", torch.zeros_like(weight))
            count = state[counter] = state.get(counter, 0) + 1
            if fault == "coupled":
                gradient = gradient + decay * weight
            else:
                weight *= 1 - rate * decay
            if name == "Lion":
                weight -= rate * mean.lerp(gradient, 1 - first).sign()
                mean.lerp_(gradient, 1 - second)
                continue
            kept = {"swapped": 1 - first, "undecayed": 1, "forgotten": 0}.get(fault, first)
            mean.mul_(kept).add_(gradient, alpha=1 - first)
            square = state.setdefault("exp_avg_sq", torch.zeros_like(weight))
            square.lerp_(gradient.square(), 1 - second)
            count = {"ahead": count + 1, "stuck": 1, "uncorrected": 10**6}.get(fault, count)
            size = (square / (1 - second**count)).sqrt() + group["eps"]
            weight -= rate * mean / (1 - first**count) / (size if name == "AdamW" else size.mean())

    kind = type(name, (torch.optim.Optimizer,), {"step": step})
    defaults = {"lr": 1e-2, "betas": (0.9, 0.95), "weight_decay": 0.1, "eps": 1e-8}
    return stepped_by(lambda weights: kind(weights, defaults), steps=steps)


def own_adam(fault=None):
    return own_rule(fault, "AdamW")


def adam_with_a_hidden_count(fault=None, steps=3):
    return own_rule(fault, "AdamW", "iterations", steps)


def own_momentum(fault=None):
    return own_rule(fault, "Layerwise")


def rounded(fault=None):
    class Rounding(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                exact = weight.float() - self.param_groups[0]["lr"] * weight.grad.float()
                generator = torch.Generator().manual_seed(0) if fault == "one-seed" else None
                most = {"truncates": 1, "narrow": 1 << 14}.get(fault, 1 << 16)
                noise = torch.randint(most, exact.shape, generator=generator, dtype=torch.int32)
                weight.copy_((exact.view(torch.int32) + noise >> 16 << 16).view(torch.float32))

    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(24))).bfloat16()

    def loss():
        x = torch.randn(16, WIDTH, dtype=torch.bfloat16)
        return sum((layer(x) - x).float().square().mean() for layer in model)

    return fit(model, loss, Rounding(model.parameters(), 2e-3))
