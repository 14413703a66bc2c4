"""Reads a weight that FSDP2 has gathered as codes, and compares it with this rank's own shard."""

from typing import Any

import numpy as np
from torch import Tensor

from bitproof import oracle
from bitproof.audit.operators import numpy_dtype, read_quantized
from bitproof.audit.sampling import ELEMENTS, lines, sample, take_rows, unobserved
from bitproof.formats import ELEMENT_FORMATS
from bitproof.judge.products import Source
from bitproof.judge.rounding import Rounding, as_rounding
from bitproof.quant.weight import QuantizedWeight

FROM_FLOAT32 = "torchao-gather-bf16-policy"


def read(module: Any, weight: Any) -> tuple[Source, Source] | None:
    """The sampled rows and columns, decoded. None for a kind of tensor that is not known."""
    rows, columns = weight.shape
    if isinstance(weight, QuantizedWeight):
        spec = module.recipe.weight
        parts = weight.parts()
        half = len(parts) // 2
        copies = (
            read_quantized(parts[:half], spec, columns),
            read_quantized(parts[half:], spec, rows),
        )
        values, element = [copy.exact() for copy in copies], spec.format.name
    elif _is_torchao_float8(weight):
        element = ELEMENTS[weight._data.dtype]
        with unobserved():
            sides = weight._data, weight._data.t()
        fmt = ELEMENT_FORMATS[element]
        values = [oracle.decode(take_rows(side), fmt) / weight._scale.item() for side in sides]
    else:
        return None
    return Source(values[0], rows, element), Source(values[1], columns, element)


def against_shard(weight: Any, rows: Source, shard: Tensor) -> tuple[Rounding | None, str | None]:
    """How the rows that this rank holds were rounded, and the known finding that they show."""
    length, width = weight.shape
    own = sample(shard, (lines(length)[:, None] * width + np.arange(width)).ravel())
    if own is None or not (held := np.isfinite(own.reshape(-1, width)).all(axis=1)).any():
        return None, None
    own = own.reshape(-1, width)[held].astype(np.float32)
    rounding = as_rounding(own, rows.rows[held], rows.element)
    if not _is_torchao_float8(weight):
        return rounding, None
    fmt = ELEMENT_FORMATS[rows.element]
    scale = np.float32(weight._scale.item())
    codes = take_rows(weight._data)[held]
    copy = own.astype(numpy_dtype(weight.dtype)).astype(np.float32)
    from_shard, from_copy = (
        np.array_equal(codes, oracle.cast(x * scale, fmt)) for x in (own, copy)
    )
    return rounding, FROM_FLOAT32 if from_shard and not from_copy else None


def _is_torchao_float8(weight: Any) -> bool:
    return type(weight).__name__ == "Float8TrainingTensor" and weight._scale.numel() == 1
