"""Our specs and recipes as Transformer Engine's quantizers and recipes."""

from dataclasses import replace
from typing import Any

import torch
import transformer_engine.pytorch as te
from torch.distributed import ProcessGroup
from transformer_engine.common import recipe as theirs

from bitproof.backends.protocol import Unsupported
from bitproof.backends.transformer_engine.support import is_block
from bitproof.formats import E2M1, E4M3, E5M2
from bitproof.recipes import DelayedScaling, FloatScaling, MXScaling, NVFP4Scaling, Recipe, Spec

DTYPES = {E4M3: te.DType.kFloat8E4M3, E5M2: te.DType.kFloat8E5M2, E2M1: te.DType.kFloat4E2M1}


def quantizer(spec: Spec, device: torch.device, group: ProcessGroup | None = None) -> Any:
    """A quantizer that makes both copies at once, as in a layer. `group` shares the amax."""
    dtype = DTYPES[spec.format]
    shared = {"with_amax_reduction": group is not None, "amax_reduction_group": group}
    if isinstance(spec, DelayedScaling):
        scale = torch.ones(1, device=device)
        amax = torch.zeros(1, device=device)
        return te.Float8Quantizer(scale, amax, dtype)
    if isinstance(spec, MXScaling):
        return te.MXFP8Quantizer(dtype)
    if isinstance(spec, NVFP4Scaling):
        return te.NVFP4Quantizer(
            with_rht=spec.hadamard,
            with_post_rht_amax=spec.hadamard,
            with_2d_quantization=spec.tile == (16, 16),
            stochastic_rounding=spec.stochastic,
            **shared,
        )
    scaling = {"force_pow_2_scales": spec.pow2, "amax_epsilon": spec.epsilon}
    if is_block(spec):
        return te.Float8BlockQuantizer(
            dtype, rowwise=True, columnwise=True, block_scaling_dim=_dims(spec), **scaling
        )
    return te.Float8CurrentScalingQuantizer(dtype, device, **scaling, **shared)


def recipe(ours: Recipe) -> Any:
    """Each choice that a spec makes is passed, since the defaults follow environment variables."""
    x, w, dy = ours.specs
    if isinstance(x, NVFP4Scaling):
        assert isinstance(w, NVFP4Scaling)
        assert isinstance(dy, NVFP4Scaling)
        _expect(ours, x.tile == dy.tile == (1, 16) and not (x.stochastic or w.stochastic))
        return theirs.NVFP4BlockScaling(
            disable_rht=not x.hadamard,
            disable_stochastic_rounding=not dy.stochastic,
            disable_2d_quantization=w.tile == (1, 16),
        )
    _expect(ours, x.format == w.format == E4M3)
    fmt = theirs.Format.HYBRID if dy.format == E5M2 else theirs.Format.E4M3
    if isinstance(x, FloatScaling):
        alike = [s for s in ours.specs if isinstance(s, FloatScaling) and s.pow2 == x.pow2]
        _expect(ours, [s.epsilon for s in alike] == [0, 0, 0])
        if not is_block(x):
            return theirs.Float8CurrentScaling(fp8_format=fmt, use_power_2_scales=x.pow2)
        _expect(ours, sum(_dims(spec) == 2 for spec in ours.specs) <= 1)
        return theirs.Float8BlockScaling(
            fp8_format=fmt,
            use_f32_scales=not x.pow2,
            x_block_scaling_dim=_dims(x),
            w_block_scaling_dim=_dims(w),
            grad_block_scaling_dim=_dims(dy),
        )
    _expect(ours, w == x and dy == replace(x, format=dy.format))
    if isinstance(x, MXScaling):
        return theirs.MXFP8BlockScaling(fp8_format=fmt)
    return theirs.DelayedScaling(
        fp8_format=fmt, margin=x.margin, amax_history_len=x.history_len, amax_compute_algo=x.algo
    )


def _dims(spec: Spec) -> int:
    return 1 if spec.tile[0] == 1 else 2


def _expect(ours: Recipe, holds: bool) -> None:
    if not holds:
        raise Unsupported(f"no recipe of Transformer Engine has the three specs of {ours.name}")
