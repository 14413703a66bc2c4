"""Clipping functions that inherit torch's known faults, and beside them one of their own."""

import torch
from torch.distributed.tensor import DTensor


@torch.no_grad()
def never_clips(parameters, max_norm, norm_type=2.0):
    """Its norm is torch's."""
    grads = [p.grad for p in parameters if p.grad is not None]
    norm = torch.nn.utils.get_total_norm(grads, norm_type)
    return norm.full_tensor() if isinstance(norm, DTensor) else norm


def doubles_the_norm(parameters, max_norm, norm_type=2.0):
    return 2 * torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)
