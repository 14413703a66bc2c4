"""Reads from a model's arguments which tokens are padding, and where packed documents begin."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from bitproof.audit.capture import sampling

_DOCUMENTS = "doc_id", "document_id", "seq_idx", "seq_id", "sequence_id", "sample_id"


def _like(arguments: Mapping[str, Any], ids: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Those with one element for each token. Rows may share theirs."""
    for name, own in arguments.items():
        if isinstance(own, Tensor) and sampling.has_memory(own) and own.device == ids.device:
            fits = own.shape in (ids.shape, ids.shape[1:], (1, ids.shape[1]))
            if fits and not torch.equal(own.expand_as(ids).long(), ids.long()):
                yield name, own.expand_as(ids)


def _is_mask(name: str) -> bool:
    return "attention_mask" in name or "attn_mask" in name


def real_tokens(arguments: Mapping[str, Any], ids: Tensor) -> Tensor | None:
    """Only its name says which way a mask points."""
    for name, mask in _like(arguments, ids):
        if (_is_mask(name) or "padding_mask" in name) and mask.min() >= 0:
            return (mask != 0) if _is_mask(name) else (mask == 0)
    return None


def later_documents(
    arguments: Mapping[str, Any], ids: Tensor, real: Tensor | None
) -> Tensor | None:
    """The tokens after the first document of each row, if some row has several."""
    paired = (
        torch.ones_like(ids[:, 1:], dtype=torch.bool)
        if real is None
        else real[:, 1:] & real[:, :-1]
    )
    for begins in _beginnings(arguments, ids, paired):
        if (begins & paired).any():
            return torch.nn.functional.pad(begins & paired, (1, 0)).cumsum(1) > 0
    return None


def _beginnings(arguments: Mapping[str, Any], ids: Tensor, paired: Tensor) -> Iterator[Tensor]:
    """From each argument that may tell: whether a document begins, at a row's later tokens."""
    batch, length = ids.shape
    for name, own in _like(arguments, ids):
        before, now = own[:, :-1], own[:, 1:]
        if own.is_floating_point() or own.dtype == torch.bool:
            continue
        if _is_mask(name) or any(part in name for part in _DOCUMENTS):
            yield now != before
        elif own.max() > 1 and ((now == before + 1) | (now == 0) | ~paired).all():
            yield (now == 0) & (before > 0)
    for name, own in arguments.items():
        if not (isinstance(own, Tensor) and sampling.has_memory(own) and own.device == ids.device):
            continue
        if "cu_seq" in name and own.ndim == 1 and own.max() == batch * length:
            places = torch.arange(batch * length, device=ids.device)
            yield torch.isin(places, own.long()).view(batch, length)[:, 1:]
        elif "mask" in name and own.shape in ((batch, length, length), (batch, 1, length, length)):
            # A token sees itself. One that sees nothing before it begins a document.
            square = own.reshape(batch, length, length)
            itself = square.diagonal(0, 1, 2)
            if (itself == itself[0, 0]).all():
                hidden = square != itself[0, 0]
                yield hidden.byte().cummin(2).values.diagonal(-1, 1, 2).bool()
