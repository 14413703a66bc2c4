"""Which built-in adapter has which capability. mypy checks each against its protocol here.

Nothing imports this module. A test compares the lists with the members that the adapters have.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bitproof.backends import protocol
    from bitproof.backends.exporters.compressed_tensors import CompressedTensors
    from bitproof.backends.exporters.modelopt import ModelOpt
    from bitproof.backends.exporters.transformers import Transformers
    from bitproof.backends.runtime import Runtime
    from bitproof.backends.torch import StockTorch
    from bitproof.backends.torch_xla import TorchXLA
    from bitproof.backends.torchao import TorchAO
    from bitproof.backends.transformer_engine import TransformerEngine

    ours = Runtime()
    ao = TorchAO()
    te = TransformerEngine()
    stock = StockTorch()
    xla = TorchXLA()
    ct = CompressedTensors()
    mo = ModelOpt()
    hf = Transformers()

    quantize: list[protocol.SupportsQuantize] = [ours, ao, te, ct, mo, hf]
    dequantize: list[protocol.SupportsDequantize] = [ours, ao, te]
    cast: list[protocol.SupportsCast] = [ours, ao, xla, stock]
    hadamard: list[protocol.SupportsHadamard] = [ours]
    swizzle: list[protocol.SupportsSwizzle] = [ours, ao]
    transpose_scales: list[protocol.SupportsTransposeScales] = [ours]
    delayed: list[protocol.SupportsDelayed] = [ours, te]
    gemm: list[protocol.SupportsGemm] = [ours, ao, te, stock]
    fast_gemm: list[protocol.SupportsFastGemm] = [ours, ao, te, stock]
    gemm_to_fp8: list[protocol.SupportsGemmToFp8] = [ours, stock]
    linear: list[protocol.SupportsLinear] = [ours, ao, te]
    layernorm_linear: list[protocol.SupportsLayerNormLinear] = [ours, ao, te]
    grouped_linear: list[protocol.SupportsGroupedLinear] = [ours, ao, te]
    grouped_mm: list[protocol.SupportsGroupedMm] = [stock]
    all_gather: list[protocol.SupportsAllGather] = [ours, ao, te]
    parallel_linear: list[protocol.SupportsParallelLinear] = [ours, ao, te]
    convert: list[protocol.SupportsConvert] = [ours, ao, te]
    shard: list[protocol.SupportsShard] = [ours, ao, te]
    clip_grad_norm: list[protocol.SupportsClipGradNorm] = [ours, stock, xla]
    fsdp2_clip_grad_norm: list[protocol.SupportsFsdp2ClipGradNorm] = [ours]
    xla_clip_grad_norm: list[protocol.SupportsXlaClipGradNorm] = [xla]
    xla_strategy: list[protocol.HasXlaStrategy] = [ours]
    formats: list[protocol.HasFormats] = [xla, stock]
    define: list[protocol.SupportsDefine] = [ours, ao, te, stock, ct, mo, hf]
    source: list[protocol.SupportsSource] = [ao, ct, mo, hf]
    is_native: list[protocol.SupportsIsNative] = [ours, ao, te, stock]
    fast_accumulation: list[protocol.SupportsFastAccumulation] = [ours, ao, te, stock]
    rounds_before_bias: list[protocol.HasRoundsBeforeBias] = [ours, ao]
