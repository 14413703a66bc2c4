"""Clipping functions that break the run itself, or build on torch's."""

import os
import signal
import time

import torch.distributed as dist
from torch.nn.utils import clip_grad_norm_ as torch_clip

from bitproof.parallel import clip_grad_norm_, norms


def hangs(parameters, max_norm):
    if dist.get_rank() == 1:
        time.sleep(120)
    return norms.all_reduce_norm(1.0, 2, [dist.group.WORLD])


def is_killed(parameters, max_norm):
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return clip_grad_norm_(parameters, max_norm)


def wraps_torch(parameters, max_norm):
    return torch_clip(parameters, max_norm)


def doubles_torch(parameters, max_norm):
    return 2 * torch_clip(parameters, max_norm)
