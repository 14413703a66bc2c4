"""Reads the tensors of a linear layer as the two sides of a product, and samples its result."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bitproof.audit.capture import host, internals, linear, matrices, sampling, splits, suspects
from bitproof.audit.capture.matrices import Matrix, Unreadable
from bitproof.audit.capture.placements import is_dtensor
from bitproof.audit.capture.stacks import Split, runtime, torchao, transformer_engine
from bitproof.audit.events import Array, Source, Summed

_SMALL = 2**20  # bytes. A larger activation is not kept alive for the backward pass
Recall = Callable[[], Matrix | None]


class Places(NamedTuple):
    """Where a result was sampled, in the GEMM that made it."""

    rows: Tensor
    columns: Tensor
    length: int  # of that GEMM's left side


class Sampled:
    """Chooses the rows of the two sides of `result = left @ right^T`, and reads the result there.

    Under sequence parallelism, either `left` or `result` has only this rank's tokens. If the ranks
    add their products up, that is `sums`. `kept` are the rows of `right` that were read earlier.
    """

    def __init__(
        self,
        turn: int,
        split: Split | None,
        left: Tensor,
        right: Matrix | None,
        result: Tensor,
        *,
        sums: bool,
        bias: Tensor | None = None,
        kept: Tensor | None = None,
    ) -> None:
        peers = split and split.peers
        self.left = matrices.of_tensor(flat(left))
        self.summed: Summed | None = None
        if sums and peers:
            lines = splits.Lines(left, result, peers, turn)
            self.rows, self.columns, self.summed = lines.rows, lines.columns, lines.summed
            self.result = lines.of_total(result)
            self.places = Places(self.rows, self.columns, len(self.left))
            return
        whole, tokens = flat(result), None
        if left.shape[:-1] != result.shape[:-1]:
            tokens = host.upload(splits.own_rows(result, left, peers), result.device)
        values = whole if tokens is None else whole[tokens]
        if right is None:
            assert kept is not None
            rows, columns = suspects.blind(len(self.left), turn, left.device), kept
        else:
            added = None if bias is None else bias.expand_as(values)
            rows, columns = suspects.lines(self.left, right, values, turn, added=added)
            if kept is not None:
                guided = columns[-suspects.GUIDED :] if len(right) > sampling.SIDE else columns[:0]
                columns = torch.cat([kept, guided])
        self.rows, self.columns = rows, columns
        self.result = host.download(values[rows[:, None], columns])
        self.places = Places(rows if tokens is None else tokens[rows], columns, len(whole))


def own_columns(y: Tensor, width: int, split: Split) -> Tensor:
    """A column-parallel layer may gather its output."""
    is_gathered = y.shape[-1] == width * split.peers.size
    return y.narrow(-1, width * split.peers.index, width) if is_gathered else y


def flat(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def weight_matrices(
    module: nn.Module, weight: Tensor, *, transposed: bool
) -> tuple[Matrix, Matrix] | None:
    """The weight as [out, in], and as [in, out]."""
    if transformer_engine.is_quantized(weight):
        with suppress(Unreadable):
            rowwise = transformer_engine.matrix_of(weight)
            return rowwise, transformer_engine.matrix_of(weight, columnwise=True)
    weight = internals.local_tensor(weight) if is_dtensor(weight) else weight
    if (values := sampling.plain(weight)) is not None and values.ndim == 2:
        copies = matrices.of_tensor(values), matrices.of_tensor(values.t())
        return copies[::-1] if transposed else copies
    return runtime.gathered(module, weight) or torchao.matrices_of(weight)


def source_of(matrix: Matrix, lines: Tensor) -> Source:
    size = None
    if (values := matrix.values).is_floating_point():
        values = values.t() if values.stride(0) == 1 else values  # in the order of its memory
        amax = torch.stack(values.aminmax()).abs().max()
        wide = torch.promote_types(values.dtype, torch.float32)
        rms = torch.linalg.vector_norm(values, dtype=wide) / values.numel() ** 0.5
        size = host.download(torch.stack([amax, rms]))
    return Source(matrix.read(lines), size)


def grid_sources(values: Tensor, grids: Array) -> list[Source]:
    matrix = matrices.of_tensor(values)
    first, second = (host.upload(lines, values.device) for lines in grids)
    source = source_of(matrix, first)
    return [source, replace(source, rows=matrix.read(second))]


def recall_columns(x: Tensor) -> Recall:
    """It gives x^T for as long as autograd, or anything else of the run's, keeps x."""
    if x.untyped_storage().nbytes() <= _SMALL:
        return lambda: matrices.of_tensor(flat(x).t()) if sampling.has_memory(x) else None
    memory, size = weakref.ref(x.untyped_storage()), x.untyped_storage().nbytes()
    empty, view = x.new_empty(0), (x.storage_offset(), x.shape, x.stride())

    def recall() -> Matrix | None:
        if (storage := memory()) is None or storage.nbytes() != size:
            return None
        return matrices.of_tensor(flat(empty.new_empty(0).set_(storage, *view)).t())

    return recall


def normalized(module: Any, x: Tensor) -> Tensor:
    """What the GEMM of a LayerNormLinear takes as its input."""
    gamma, beta = (sampling.plain(getattr(module, name, None)) for name in linear.NORM)
    assert gamma is not None
    gamma = gamma.float() + bool(module.zero_centered_gamma)
    if module.normalization == "RMSNorm":
        return F.rms_norm(x.float(), gamma.shape, gamma, module.eps)
    beta = None if beta is None else beta.float()
    return F.layer_norm(x.float(), gamma.shape, gamma, beta, module.eps)
