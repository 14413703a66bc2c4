"""The torchao package: float8 training, block scaling, MXFP8 and its NVFP4 quantizer."""

from bitproof.backends.torchao.backend import TorchAO

__all__ = ["TorchAO"]
