"""NVIDIA's Transformer Engine. images/cuda/contract holds this adapter to the pinned version."""

from bitproof.backends.transformer_engine.backend import TransformerEngine

__all__ = ["TransformerEngine"]
