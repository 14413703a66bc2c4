"""Clipping functions that break the run itself."""

import os
import signal
import time

import torch.distributed as dist

from bitproof.parallel import clip_grad_norm_, norms


def hangs(parameters, max_norm):
    if dist.get_rank() == 1:
        time.sleep(120)
    return norms.all_reduce_norm(1.0, 2, [dist.group.WORLD])


def is_killed(parameters, max_norm):
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return clip_grad_norm_(parameters, max_norm)
