"""Scripts for the laws of a whole step. Each is sound, unless it is given the name of a fault."""

import copy
import io

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

VOCABULARY, WIDTH, LENGTH = 48, 32, 16
CALLS = []  # of a kernel that keeps state


def fit(model, loss_of, optimizer=None, steps=3):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 1e-2)
    for _ in range(steps):
        loss_of().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


class Around(nn.Module):
    """Two layers, with `middle` between them, in a residual branch."""

    def __init__(self, middle):
        super().__init__()
        self.first, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.gain, self.middle = nn.Parameter(0.5 + torch.rand(WIDTH)), middle

    def forward(self, x):
        h = self.first(x)
        return self.last(h + self.middle(h, self.gain))


def regress(middle, dtype=torch.float32, wrap=lambda model: model):
    torch.manual_seed(0)
    model = nn.Sequential(Around(middle), Around(middle)).to(dtype)
    run = wrap(model)
    return fit(model, lambda: run(torch.randn(4, 8, WIDTH, dtype=dtype)).float().square().mean())


def fused_norm(fault=None, dtype=torch.float32):
    class Norm(Function):
        @staticmethod
        def forward(ctx, x, gain):
            rstd = (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()
            ctx.save_for_backward(x * rstd, rstd, gain)
            return (x * rstd * gain).to(x.dtype)

        @staticmethod
        def backward(ctx, dy):
            unit, rstd, gain = ctx.saved_tensors
            dgain = (dy * unit).flatten(0, -2)
            inner = dy * (1 if fault == "no-gain" else gain)
            variance = 0 if fault == "no-variance" else unit * (inner * unit).mean(-1, keepdim=True)
            dx = rstd * (inner - variance)
            if fault == "overwrites":
                dx = dy.copy_(dx)
            dgain = dgain.mean(0) if fault == "mean" else dgain.sum(0)
            return dx, None if fault == "none" else dgain

    return regress(Norm.apply, dtype)


def bf16_fused_norm(fault=None):
    return fused_norm(fault, torch.bfloat16)


def overwriting_alone(fault=None):
    """It may overwrite a gradient that is its own."""

    class Gate(Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, dy):
            return dy.mul_(2)

    return regress(lambda x, gain: Gate.apply(x * gain) if fault else Gate.apply(x) * gain)


def _softplus(x):
    return torch.from_numpy(np.logaddexp(0, x.detach().numpy()))


def opaque_kernel(fault=None):
    class Softplus(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            y = torch.zeros_like(x)
            np.logaddexp(0, x.detach().numpy(), out=y.numpy())
            return y + x

        @staticmethod
        def backward(ctx, dy):
            (x,) = ctx.saved_tensors
            return dy * (1 + (x > 0 if fault else x.sigmoid()))

    return regress(lambda x, gain: Softplus.apply(x * gain))


def stateful_kernel(fault=None):
    class Counted(Function):
        @staticmethod
        def forward(ctx, x):
            CALLS.append(1)
            ctx.save_for_backward(x)
            return _softplus(x) + len(CALLS) / 100

        @staticmethod
        def backward(ctx, dy):
            return dy * ctx.saved_tensors[0].sigmoid()

    CALLS.clear()
    return regress(lambda x, gain: Counted.apply(x * gain))


def _operator(name, slope):
    @torch.library.custom_op(f"bitproof_tests::{name}", mutates_args=())
    def softplus(x: torch.Tensor) -> torch.Tensor:
        return _softplus(x)

    softplus.register_autograd(
        lambda ctx, dy: dy * slope * ctx.saved_tensors[0].sigmoid(),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
    )
    return softplus


OPERATORS = {None: _operator("sound", 1), "steep": _operator("steep", 1.1)}


def custom_operator(fault=None):
    return regress(lambda x, gain: OPERATORS[fault](x * gain))


def straight_through(fault=None):
    class Fp8(Function):
        @staticmethod
        def forward(ctx, x, gain):
            ctx.save_for_backward(x, gain)
            scale = 448 / x.abs().max()
            return (x * scale).to(torch.float8_e4m3fn).float() / scale * gain

        @staticmethod
        def backward(ctx, dy):
            x, gain = ctx.saved_tensors
            return dy * gain * (4 if fault else 1), (dy * x).sum((0, 1))

    return regress(Fp8.apply)


def estimator(fault=None):
    """A sign has no derivative, and its estimate is no fault. What is beside it still can be."""

    class Sign(Function):
        @staticmethod
        def forward(ctx, x):
            return x.sign()

        @staticmethod
        def backward(ctx, dy):
            return dy

    class Square(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, dy):
            return dy * ctx.saved_tensors[0] * (1 if fault else 2)

    return regress(lambda x, gain: Sign.apply(x) * gain + Square.apply(x))


def reversal(fault=None):
    class Reverse(Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1.5 if fault else x.view_as(x)

        @staticmethod
        def backward(ctx, dy):
            return -dy

    return regress(lambda x, gain: Reverse.apply(x) * gain)


def frozen_layer(fault=None):
    class Frozen(nn.Linear):
        def forward(self, x, gain):
            with torch.set_grad_enabled(not fault):
                return F.linear(x, self.weight)

    torch.manual_seed(0)
    layer = Frozen(WIDTH, WIDTH, bias=False).requires_grad_(False)
    return regress(lambda x, gain: layer(x, gain) * gain)


def hooked_activation(fault=None):
    def middle(x, gain):
        y = x * gain
        y.register_hook(lambda dy: dy / 2 if fault else None)
        return y

    return regress(middle)


def changed_behind_autograd(fault=None):
    def middle(x, gain):
        y = (x * gain).tanh()
        z = y + 1
        if fault:
            y.data.mul_(0.5)
        return z

    return regress(middle)


def recomputed(fault=None, reentrant=False):
    def wrap(model):
        options = {"use_reentrant": reentrant, "preserve_rng_state": not fault}
        return lambda x: checkpoint(model, x.requires_grad_(), **options)

    return regress(lambda x, gain: F.dropout(x * gain, 0.2), wrap=wrap)


def recomputed_reentrant(fault=None):
    return recomputed(fault, reentrant=True)


def recomputed_dropout(fault=None):
    """The second run ends inside the dropout."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.2))
    options = {"use_reentrant": False, "preserve_rng_state": not fault}
    return fit(model, lambda: checkpoint(model, torch.randn(8, WIDTH), **options).square().mean())


def fake_quantized(fault=None):
    def middle(x, gain):
        y = x + (x.to(torch.float8_e4m3fn).float() - x).detach()
        y.register_hook(lambda dy: dy / 2 if fault else None)
        return y * gain

    return regress(middle)


def compiled(fault=None):
    from torch._dynamo.backends.common import aot_autograd

    def backward(graph, _):
        for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.cos.default):
            node.target = torch.ops.aten.sin.default if fault else node.target
        graph.recompile()
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    def forward(graph, _):
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    torch._dynamo.reset()
    backend = aot_autograd(fw_compiler=forward, bw_compiler=backward)
    return regress(lambda x, gain: x.sin() * gain, wrap=lambda m: torch.compile(m, backend=backend))


def compiled_layer(fault=None):
    class Scaled(nn.Linear):
        def forward(self, x):
            scale = 448 / x.detach().abs().max()
            codes = (x.detach() * scale).to(torch.float8_e4m3fn).float()
            rounded = x + (codes / scale - x.detach())
            return F.linear(rounded, self.weight) * (2 if fault else 1)

    torch._dynamo.reset()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), Scaled(WIDTH, WIDTH, bias=False))
    run = torch.compile(model, backend="aot_eager")
    return fit(model, lambda: run(torch.randn(64, WIDTH)).square().mean())


class Decoder(nn.Module):
    def __init__(self, attend=None, mix=None):
        super().__init__()
        self.embed, self.qkv = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.attend = attend or (
            lambda *qkv, **_: F.scaled_dot_product_attention(*qkv, is_causal=True)
        )
        self.mix = mix or (lambda x: x)

    def forward(self, ids, **masks):
        x = self.embed(ids)
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return self.head(self.mix(x + self.attend(q, k, v, **masks).transpose(1, 2).flatten(2)))


def text(rows=4, length=LENGTH):
    return torch.randint(VOCABULARY, (rows, length))


def next_token(logits, ids):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def language(loss_of=next_token, masks=dict, length=LENGTH, backend=None, **parts):
    torch.manual_seed(0)
    model = Decoder(**parts)
    torch._dynamo.reset()
    run = torch.compile(model, backend=backend) if backend else model

    def loss():
        ids = text(length=length)
        return loss_of(run(ids, **masks()), ids)

    return fit(model, loss)


def by_hand(seen):
    def attend(q, k, v, **masks):
        scores = (q @ k.mT / 4).masked_fill(~seen(**masks), -1e9)
        return scores.softmax(-1) @ v

    return attend


def causal(ahead=0):
    return torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril(ahead)


def eager_mask(fault=None):
    return language(attend=by_hand(lambda: causal(1 if fault else 0)))


def kernel_mask(fault=None):
    mask = causal().float() if fault else causal()  # a mask of floats is added to the scores
    return language(attend=lambda *qkv: F.scaled_dot_product_attention(*qkv, mask))


def prefix(fault=None):
    """The first half attends both ways, and has no labels."""

    def loss_of(logits, ids):
        start = 0 if fault else LENGTH // 2
        return next_token(logits[:, start:], ids[:, start:])

    return language(
        loss_of, attend=by_hand(lambda: causal() | (torch.arange(LENGTH) < LENGTH // 2))
    )


def labels(fault=None):
    def loss_of(logits, ids):
        if fault == "flattened":
            return F.cross_entropy(logits.flatten(0, 1)[:-1], ids.flatten()[1:])
        if fault == "softmax":
            return next_token(logits.softmax(-1), ids)
        targets = ids.roll(-1, 1) if fault == "rolled" else F.pad(ids[:, 1:], (0, 1), value=-100)
        targets = {"unshifted": ids, "twice": F.pad(ids[:, 2:], (0, 2), value=-100)}.get(
            fault, targets
        )
        return F.cross_entropy(logits.transpose(1, 2), targets, label_smoothing=0.1)

    return language(loss_of)


def stream(fault=None):
    """Each row of one stream goes on in the next."""
    torch.manual_seed(0)
    model = Decoder()

    def loss():
        tokens = text(1, 4 * LENGTH + 2)[0]
        targets = tokens[2:] if fault else tokens[1:-1]
        return F.cross_entropy(model(tokens[:-2].view(4, LENGTH)).flatten(0, 1), targets)

    return fit(model, loss)


def convolution(fault=None):
    def mix(x):
        padded = F.pad(x.mT, (1, 1) if fault else (2, 0))
        return x + F.avg_pool1d(padded, 3, 1).mT

    return language(mix=mix)


def packed(fault=None, backend=None):
    def seen(positions):
        documents = (positions == 0).cumsum(1)
        return causal() & (bool(fault) | (documents[:, :, None] == documents[:, None]))[:, None]

    positions = torch.cat([torch.arange(7), torch.arange(LENGTH - 7)]).expand(4, -1)
    return language(masks=lambda: {"positions": positions}, attend=by_hand(seen), backend=backend)


def packed_and_compiled(fault=None):
    return packed(fault, "aot_eager")


def packed_by_lengths(fault=None):
    def seen(cu_seqlens):
        documents = torch.bucketize(torch.arange(4 * LENGTH), cu_seqlens, right=not fault).view(
            4, -1
        )
        return causal() & (documents[:, :, None] == documents[:, None])[:, None]

    return language(masks=lambda: {"cu_seqlens": torch.arange(0, 65, 8)}, attend=by_hand(seen))


def compiled_mask(fault=None):
    return language(attend=by_hand(lambda: causal(1 if fault else 0)), backend="aot_eager")


def balance_loss(fault=None):
    def middle(x, gain):
        kept.append(x.square().mean())
        return x * gain

    def wrap(model):
        def run(x):
            kept.clear()
            y = checkpoint(model, x.requires_grad_(), use_reentrant=bool(fault))
            return y.square().mean() + sum(kept) / 100

        return run

    kept = []
    return regress(middle, wrap=wrap)


def hooked_argument(fault=None):
    class Masked(nn.Module):
        def forward(self, x, gain, mask=None):
            return x * gain * 0

    def wrap(model):
        def run(x):
            hook = masked.register_forward_pre_hook(lambda _, args: (*args, torch.ones(1)))
            y = checkpoint(model, x.requires_grad_(), use_reentrant=True)
            y.register_hook(lambda _: hook.remove() if fault else None)
            x.register_hook(lambda _: hook.remove())
            return y

        return run

    return regress(masked := Masked(), wrap=wrap)


def padded(fault=None):
    def seen(attention_mask):
        return causal() & (bool(fault) | attention_mask.bool())[:, None, None]

    def loss_of(logits, ids):
        return next_token(logits[:, 3:], ids[:, 3:])

    mask = (torch.arange(LENGTH) >= 3).long().expand(4, -1)
    return language(loss_of, lambda: {"attention_mask": mask}, attend=by_hand(seen))


def positions(fault=None):
    def mix(x):
        counted = torch.arange(x.shape[1])
        counted = counted.bfloat16().float() if fault else counted.float()
        return x + (counted[:, None] / 7).sin().bfloat16()

    return language(mix=mix, length=320)


def accumulated(fault=None):
    torch.manual_seed(0)
    model = Decoder()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        lengths = (8, 8, 8) if fault == "summed" else (4, 8, 15)
        for i, length in enumerate(lengths):
            ids = text()
            mean = next_token(model(ids)[:, : length + 1], ids[:, : length + 1])
            shares = {"means": 1 / 3, "summed": 1, "twice": length / sum(lengths) / 3}
            (mean * shares.get(fault, length / sum(lengths))).backward()
            if fault == "cleared" and not i:
                optimizer.zero_grad()
        optimizer.step()
        optimizer.zero_grad()
    return model


class HandsOn(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gradient, loss):
        ctx.gradient = gradient
        return loss.detach()

    @staticmethod
    def backward(ctx, _):
        return ctx.gradient, None, None


def chunked(fault=None):
    """As in torchtitan, the head has a backward pass for each chunk, and the rest has one."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def loss():
        x, labels, total = model[0](text().flatten()), text().flatten(), 0
        cut = x.detach().requires_grad_()
        for part, own in zip(cut.chunk(4), labels.chunk(4), strict=True):
            share = F.cross_entropy(model[1](part), own) / (1 if fault else 4)
            share.backward()
            total += share.detach()
        return HandsOn.apply(x, cut.grad, total)

    return fit(model, loss)


def beside_an_idle_optimizer(fault=None):
    """The audit waits for that optimizer, so it learns late where the first step ended."""
    idle = torch.optim.SGD(nn.Linear(1, 1).parameters())
    return accumulated(fault) if fault else language(), idle


def sharpness_aware(fault=None):
    """Its first pass only moves the weights."""
    torch.manual_seed(0)
    model = Decoder()

    def loss():
        ids = text()
        next_token(model(ids), ids).backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight += weight.grad * (0 if fault else 0.05)
        model.zero_grad()
        return next_token(model(ids := text()), ids)

    return fit(model, loss)


def from_meta(fault=None):
    class Waves(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rates", torch.arange(WIDTH) / WIDTH, persistent=False)
            self.register_buffer("offsets", torch.zeros(WIDTH), persistent=False)
            self.register_buffer("unused", torch.ones(WIDTH), persistent=False)

        def forward(self, x):
            return x + (torch.arange(LENGTH)[:, None] * self.rates + self.offsets).sin().nan_to_num(
                0
            )

    with torch.device("meta"):
        model = Decoder(mix=Waves())
    model.to_empty(device="cpu")
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        weight.data.zero_() if "bias" in name else weight.data.normal_(0, 0.1)
    model.mix.offsets.data.zero_()
    if fault != "unwritten":
        model.mix.rates.copy_(torch.arange(WIDTH) / WIDTH * (fault is None))
    return fit(model, lambda: next_token(model(ids := text()), ids))


def resumed(fault=None):
    def parts():
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
        return optimizer, schedule, torch.amp.GradScaler("cpu", 256.0, growth_interval=1)

    def steps(optimizer, schedule, scaler):
        for _ in range(3):
            scaler.scale(next_token(model(ids := text()), ids)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            schedule.step()

    torch.manual_seed(0)
    model = Decoder()
    steps(*(first := parts()))
    torch.save([own.state_dict() for own in first], file := io.BytesIO())
    del first
    saved = torch.load(io.BytesIO(file.getvalue()))
    for name, own, state in zip(("", "schedule", "scale"), second := parts(), saved, strict=True):
        if name != fault:
            own.load_state_dict(state)
    if fault == "weights":
        nn.init.zeros_(model.head.weight)
    steps(*second)
    return model


class Stream(IterableDataset):
    def __init__(self, is_split):
        self.samples, self.is_split = torch.randn(64, WIDTH), is_split

    def __iter__(self):
        return iter(self.samples[get_worker_info().id * self.is_split :: 2])


def loader_workers(fault=None):
    torch.manual_seed(0)
    model, batches = Around(torch.mul), iter(DataLoader(Stream(not fault), 8, num_workers=2))
    return fit(model, lambda: model(next(batches)).square().mean())


def echoing_sampler(fault=None):
    """The sampler gives each batch twice. The fault is in another loader, which has workers too."""
    torch.manual_seed(0)
    rows = [list(range(start, start + 8)) for start in (0, 0, 8)]
    echoed = iter(DataLoader(torch.randn(16, WIDTH), batch_sampler=rows, num_workers=2))
    model, other = Around(torch.mul), iter(DataLoader(Stream(not fault), 8, num_workers=2))
    return fit(model, lambda: model(next(echoed) + next(other)).square().mean())


def windowed(fault=None, attention="sdpa"):
    """The fault is that the mask has a wider window than the attention's own config."""
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": VOCABULARY}
    config = transformers.MistralConfig(**sizes, sliding_window=6, attn_implementation=attention)
    model = transformers.MistralForCausalLM(config)
    model.model.config = copy.copy(config)
    model.model.config.sliding_window = {"dropped": None, "off-by-one": 7}.get(fault, 6)

    def loss():
        ids = torch.randint(VOCABULARY, (2, LENGTH))
        return model(ids, labels=ids, use_cache=False).loss

    return fit(model, loss)


def eager_windowed(fault=None):
    return windowed(fault, "eager")


def alternating_windows(fault=None):
    """Both layers keep the size of the window, and the second attends to all."""

    class Attention(nn.Module):
        def __init__(self, is_local):
            super().__init__()
            self.qkv, self.is_local, self.window_size = nn.Linear(WIDTH, 3 * WIDTH), is_local, 4

        def forward(self, x):
            mask = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()
            is_limited = self.is_local and fault != "dropped"
            mask = mask.triu(-self.window_size - (fault == "wide")) if is_limited else mask
            qkv = self.qkv(x)[:, None].chunk(3, -1)
            return x + F.scaled_dot_product_attention(*qkv, attn_mask=mask)[:, 0]

    torch.manual_seed(0)
    ends = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
    model = nn.Sequential(ends[0], Attention(True), Attention(False), ends[1])

    def loss():
        ids = torch.randint(VOCABULARY, (2, LENGTH + 1))
        return F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())

    return fit(model, loss)


def singular_values(fault=None):
    """torch has no tangent for them unless it is also asked for the vectors."""

    def middle(x, gain):
        scaled = x * gain / torch.linalg.matrix_norm(x.detach()[0], 2)
        scaled.register_hook(lambda gradient: gradient * (3 if fault else 1))
        return scaled

    return regress(middle)


def zero_adapter(fault=None):
    """Its gradient is lost, so it stays at zero, where no value shows that."""

    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.base, self.adapter = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
            nn.init.zeros_(self.adapter.weight)

        def forward(self, x):
            added = 2 * self.adapter(x)
            added.register_hook(lambda gradient: gradient * (not fault))
            return self.base(x) + added

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), Adapted(), nn.Linear(WIDTH, WIDTH))
    return fit(model, lambda: model(torch.randn(32, WIDTH)).square().mean())


def clipped(fault=None):
    torch.manual_seed(0)
    model = Decoder()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        next_token(model(ids := text()), ids).backward()
        grads = [weight.grad for weight in model.parameters()]
        norm = nn.utils.get_total_norm(grads + grads[1:] * (fault == "twice"))
        norm = norm * torch.nan if fault == "nan" else norm
        nn.utils.clip_grads_with_norm_(list(model.parameters()), 0.1, norm)
        optimizer.step()
        optimizer.zero_grad()
    return copy.deepcopy(model)
