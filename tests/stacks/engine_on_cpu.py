"""Import this first, and the real Python of Transformer Engine and Megatron Core runs on a CPU.

It stands in for the compiled extension, with kernels for bf16, delayed and current scaling. torch's
dispatcher does not see their GEMMs, as it does not see the real ones. `planted` makes them wrong.
"""

import enum
import sys
import zlib
from contextlib import contextmanager
from functools import wraps
from importlib import machinery
from types import ModuleType, SimpleNamespace
from unittest.mock import patch

import respelling  # noqa: F401
import torch
import torch.distributed as dist
import torch.nn.functional as F

faults = SimpleNamespace(
    gemm_gain=1.0, cast_gain=1.0, adam_rate=1.0, overwrite=False, stuck_scales=False
)


@contextmanager
def planted(**some):
    with patch.dict(vars(faults), some):
        yield


# A name that is not written here can be imported, and raises if it is called.
class _Missing(type):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return zlib.crc32(name.encode()) % 2**30  # stands for a member of an enum

    def __call__(cls, *args, **kwargs):
        raise NotImplementedError(f"the stand-in has no {cls.__name__}")


class _Extension(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return vars(self).setdefault(name, _Missing(name, (), {}))


tex = _Extension("transformer_engine_torch")
tex.__spec__ = machinery.ModuleSpec(tex.__name__, None)
tex.__all__ = ["get_cudnn_version", "get_cublasLt_version"]
tex.DType = enum.IntEnum("DType", {
    "kByte": 0, "kInt32": 2, "kFloat32": 4, "kFloat16": 5, "kBFloat16": 6, "kFloat8E4M3": 7,
    "kFloat8E5M2": 8, "kFloat8E8M0": 9, "kFloat4E2M1": 10, "kFloat8UE5M3": 11,
})  # fmt: skip
tex.FP8FwdTensors = enum.IntEnum(
    "Fwd", [f"GEMM{i}_{s}" for i in "123" for s in ("INPUT", "WEIGHT", "OUTPUT")], start=0
)
tex.FP8BwdTensors = enum.IntEnum(
    "Bwd", [f"GRAD_{s}{i}" for i in "123" for s in ("OUTPUT", "INPUT")], start=0
)
tex.NVTE_Fused_Attn_Backend = enum.IntEnum(
    "Backend", {"NVTE_No_Backend": -1, "NVTE_F16_arbitrary_seqlen": 1, "NVTE_FP8": 2}
)
tex.get_cublasLt_version = lambda: 130400
tex.get_cudnn_version = lambda: 92000
tex.get_num_cublas_streams = lambda: 1
_DTYPES = {4: torch.float32, 5: torch.float16, 6: torch.bfloat16}
_DTYPES |= {7: torch.float8_e4m3fn, 8: torch.float8_e5m2}


def kernel(function):
    @wraps(function)
    def hidden(*args, **kwargs):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return function(*args, **kwargs)

    setattr(tex, function.__name__, hidden)
    tex.__all__.append(function.__name__)
    return hidden


def _floats(t):
    if not hasattr(t, "_scale_inv"):
        return t.float()
    codes = t._transpose.movedim(0, -1) if t._data is None else t._data
    return codes.view(_DTYPES[int(t._fp8_dtype)]).float() * t._scale_inv


def _scale(top, amax, otherwise):
    scale = (torch.full_like(amax, top) / amax).clamp(max=torch.finfo(torch.float32).max)
    return torch.where((amax > 0) & amax.isfinite(), scale, otherwise)


@kernel
def quantize(x, quantizer, out=None, noop=None):
    import transformer_engine.pytorch as te

    if quantizer is None:
        return x
    fp8 = _DTYPES[int(quantizer.dtype)]
    top, values = torch.finfo(fp8).max, _floats(x)
    amax = values.abs().nan_to_num(0, torch.inf).max() if values.numel() else torch.zeros(())
    if isinstance(quantizer, te.Float8Quantizer):
        scale = quantizer.scale.reshape(1)
        quantizer.amax.data.copy_(torch.maximum(quantizer.amax, amax))
    elif isinstance(quantizer, te.Float8CurrentScalingQuantizer):
        if quantizer.with_amax_reduction:
            dist.all_reduce(
                amax, dist.ReduceOp.MAX, quantizer._canonicalized_amax_reduction_group()
            )
        scale = _scale(top, amax.clamp(min=quantizer.amax_epsilon), 1.0).reshape(1)
        if quantizer.force_pow_2_scales:
            scale = (scale.view(torch.int32) & 0x7F800000).view(torch.float32)
    else:
        raise NotImplementedError(f"the stand-in has no {type(quantizer).__name__}")
    codes = (values * scale).clamp(-top, top).to(fp8).view(torch.uint8)
    turned, scale = codes.movedim(-1, 0).contiguous(), scale / faults.cast_gain
    if out is not None:
        for kept, new in (
            (out._data, codes),
            (out._transpose, turned),
            (out._scale_inv, 1 / scale),
        ):
            if kept is not None:
                kept.data.copy_(new.reshape(kept.shape))
        out._transpose_invalid = out._transpose is None
        return out
    parts = {"fp8_scale_inv": 1 / scale, "fp8_dtype": quantizer.dtype, "quantizer": quantizer}
    parts["data"] = codes if quantizer.rowwise_usage else None
    parts["data_transpose"] = turned if quantizer.columnwise_usage else None
    if quantizer.internal:
        return te.Float8TensorStorage(fake_dtype=x.dtype, **parts)
    return te.Float8Tensor(shape=x.shape, dtype=x.dtype, device=x.device, **parts)


@kernel
def dequantize(q, dtype):
    return _floats(q).to(_DTYPES[int(dtype)])


@kernel
def fp8_transpose(codes, dtype, out=None):
    return codes.movedim(-1, 0).contiguous()


@kernel
def bgrad_quantize(dy, quantizer):
    return dy.flatten(0, -2).float().sum(0).to(dy.dtype), quantize(dy, quantizer)


@kernel
def split_quantize(x, sizes, quantizers, *args, **kwargs):
    return [quantize(part, q) for part, q in zip(x.split(list(sizes)), quantizers, strict=True)]


@kernel
def generic_gemm(a, turn_a, b, turn_b, out, quantizer, dtype, bias, _, gelu, gelu_in, grad,
                 workspace, size, accumulate, split, *, alpha=1.0, **rest):  # fmt: skip
    assert not gelu
    fallback = a._dtype if hasattr(a, "_scale_inv") else a.dtype
    a, b = _floats(a).flatten(0, -2), _floats(b)
    dbias = b.flatten(0, -2).sum(0).to(bias.dtype) if grad and bias is not None else None
    left, right = b.flatten(0, -2).t() if turn_b else b, a.t() if turn_a else a
    product = torch.from_numpy(left.detach().numpy() @ right.detach().numpy())
    product = product * (alpha * faults.gemm_gain)
    if bias is not None and not grad:
        product += bias
    if out is None:
        out = quantize(product.to(fallback if dtype is None else _DTYPES[int(dtype)]), quantizer)
    else:
        added = accumulate and not faults.overwrite
        out.data.copy_(product.view_as(out) + (out.float() if added else 0))
    return out, dbias, None, None


@kernel
def te_general_grouped_gemm(a, turn_a, b, turn_b, out, dtype, sizes, bias, _, single, gelu, grad,
                            workspaces, size, accumulate, split, sms):  # fmt: skip
    outs = out[0].split(list(sizes)) if single else out
    for left, right, part, own in zip(a, b, outs, bias, strict=True):
        assert not own.numel(), "the stand-in has no grouped bias"
        generic_gemm(left, turn_a, right, turn_b, part, None, dtype, None, None, False, None,
                     grad, None, 0, accumulate, split)  # fmt: skip
    return bias


@kernel
def fused_amax_and_scale_update_after_reduction(amaxes, histories, scales, algo, dtype, margin):
    top = torch.finfo(_DTYPES[int(dtype)]).max / 2**margin
    for now, history, scale in zip(
        amaxes.split([len(s) for s in scales]), histories, scales, strict=True
    ):
        for i in now.nonzero().flatten().tolist() * (not faults.stuck_scales):
            past = history.data[:, i]
            past[0] = now[i]
            scale.data[i] = _scale(top, past.max() if algo == "max" else now[i], scale[i])
            past.copy_(past.roll(-1))
            past[0] = 0


def _norm(x, gamma, beta, eps, quantizer, dtype, centred, mean):
    x = x.float()
    mu = x.mean(-1) if mean else None
    x = x - mu[..., None] if mean else x
    rsigma = (x.square().mean(-1) + eps).rsqrt()
    y = x * rsigma[..., None] * (gamma.float() + centred) + (0 if beta is None else beta.float())
    return quantize(y.to(_DTYPES[int(dtype)]), quantizer), mu, rsigma


def _norm_back(dy, x, mu, rsigma, gamma, centred):
    unit = x.float().flatten(0, -2) - (0 if mu is None else mu.reshape(-1, 1))
    unit, d = unit * rsigma.reshape(-1, 1), dy.float().flatten(0, -2)
    g = d * (gamma.float() + centred)
    dx = g - unit * (g * unit).mean(-1, True) - (0 if mu is None else g.mean(-1, True))
    dx = (dx * rsigma.reshape(-1, 1)).to(x.dtype).view_as(x)
    return dx, (d * unit).sum(0).to(gamma.dtype), d.sum(0).to(gamma.dtype)


@kernel
def layernorm_fwd(x, gamma, beta, eps, out, quantizer, dtype, margin, centred):
    return _norm(x, gamma, beta, eps, quantizer, dtype, centred, True)


@kernel
def rmsnorm_fwd(x, gamma, eps, out, quantizer, dtype, margin, centred):
    return _norm(x, gamma, None, eps, quantizer, dtype, centred, False)


@kernel
def layernorm_bwd(dy, x, mu, rsigma, gamma, margin, centred):
    return _norm_back(dy, x, mu, rsigma, gamma, centred)


@kernel
def rmsnorm_bwd(dy, x, rsigma, gamma, margin, centred):
    return _norm_back(dy, x, None, rsigma, gamma, centred)[:2]


@kernel
def gelu(x, quantizer):
    return quantize(F.gelu(x, approximate="tanh"), quantizer)


@kernel
def dgelu(dy, x, quantizer):
    return quantize(torch.ops.aten.gelu_backward(dy, x, approximate="tanh"), quantizer)


@kernel
def dbias_dgelu(dy, x, quantizer):
    return bgrad_quantize(dgelu(dy, x, None), quantizer)


@kernel
def multi_tensor_adam(chunk, skip, lists, lr, b1, b2, eps, step, decoupled, corrects, decay):
    for g, p, m, v, *master in zip(*lists, strict=True):
        g, p, m, v = (getattr(t, "_local_tensor", t) for t in (g, p, m, v))
        w = (master[0] if master else p).float()
        g = g.float() + (0 if decoupled else decay * w)
        first, second = b1 * m.float() + (1 - b1) * g, b2 * v.float() + (1 - b2) * g * g
        c1, c2 = (1 - b1**step, 1 - b2**step) if corrects else (1, 1)
        change = first / c1 / ((second / c2).sqrt() + eps) + (decay * w if decoupled else 0)
        w = w - lr * faults.adam_rate * change
        for kept, new in ((m, first), (v, second), (p, w), *((t, w) for t in master)):
            kept.data.copy_(new)


@kernel
def multi_tensor_adam_param_remainder(chunk, skip, lists, *settings):
    """A float32 master is kept as its nearest bf16 value and the signed difference of the bits."""
    for g, p, m, v, rest in zip(*lists, strict=True):
        bits = (p.view(torch.int16).int() << 16) + rest
        multi_tensor_adam(chunk, skip, [[g], [bits.view(torch.float32)], [m], [v]], *settings)
        rest.copy_(bits.short())
        p.view(torch.int16).copy_((bits - rest) >> 16)


@kernel
def multi_tensor_l2norm(chunk, skip, lists, each=False):
    return torch.stack([t.float().norm() for t in lists[0]]).norm().reshape(1), None


@kernel
def multi_tensor_scale(chunk, skip, lists, factor):
    for source, target in zip(*lists, strict=True):
        target.data.copy_(source * factor)


sys.modules[tex.__name__] = tex

# Megatron's own layers take this kernel from apex.
apex = sys.modules["fused_weight_gradient_mlp_cuda"] = ModuleType("fused_weight_gradient_mlp_cuda")
apex.wgrad_gemm_accum_fp32 = lambda x, dy, into: generic_gemm(
    x, False, dy, True, into, None, None, None, None, False, None, True, None, 0, True, True
)
