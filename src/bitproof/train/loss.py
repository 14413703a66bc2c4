"""The loss of a micro batch, summed over its labelled tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor

from bitproof.train.config.schema import Config
from bitproof.train.data.batches import IGNORED


def summed_loss(logits: Tensor, targets: Tensor, config: Config) -> Tensor:
    """The cross entropy. EAFT weights each token's by how unsure the model is of that token."""
    logits, targets = logits.flatten(0, 1).float(), targets.flatten()
    if not config.use_eaft:
        return F.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="sum")
    likeliest = logits.detach().topk(min(config.eaft_k, logits.shape[-1])).values
    entropy = torch.special.entr(likeliest.softmax(-1)).sum(-1)
    losses = F.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="none")
    return (losses * entropy**config.eaft_alpha).sum()
