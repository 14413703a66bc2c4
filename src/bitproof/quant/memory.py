"""Whether a kernel, which reads by address, would see the same values in a tensor as torch does."""

from functools import reduce
from operator import or_

import torch
from torch import Tensor, nn

from bitproof.quant.derivatives import is_differentiated

_TRACERS = torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY
# The dispatch keys of a dense tensor. Any other key means that its values are not simply those in
# its memory: it may be negated or conjugated lazily, sparse, batched, all zeros with no memory, or
# a wrapper of other tensors. Naming the keys that are safe also keeps out those that torch adds.
_DENSE_KEYS = (
    *("CPU", "AutogradCPU", "AutocastCPU"),
    *("CUDA", "AutogradCUDA", "AutocastCUDA"),
    "ADInplaceOrView",
)
_DENSE = reduce(
    or_,
    (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)).raw_repr() for key in _DENSE_KEYS),
)


def has_memory(x: Tensor) -> bool:
    """Whether a kernel may read x: it is dense, it has elements, and nobody is following it.

    A tracer, a subclass or autograd would not see what a kernel does.
    """
    return (
        not torch.compiler.is_compiling()
        and type(x) in (Tensor, nn.Parameter)
        and is_dense(x)
        and x.numel() > 0
        and not is_differentiated(x)
        and not (torch.jit.is_tracing() or any(map(torch._C._get_dispatch_mode, _TRACERS)))
    )


def is_dense(x: Tensor) -> bool:
    return not torch._C._dispatch_keys(x).raw_repr() & ~_DENSE
