"""What torch itself offers: gradient clipping."""

import torch


class StockTorch:
    clip_grad_norm = staticmethod(torch.nn.utils.clip_grad_norm_)
