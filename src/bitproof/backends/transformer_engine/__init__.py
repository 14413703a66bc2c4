"""NVIDIA's Transformer Engine. images/cuda/contract tests this adapter on the pinned version."""

from bitproof.backends.transformer_engine.backend import TransformerEngine

__all__ = ["TransformerEngine"]
