"""Puts a layer under torch.compile, and notices if it ran eagerly all the same."""

from contextlib import contextmanager

import torch

from bitproof.backends import Unsupported


@contextmanager
def compiled(layer, compiler):
    """Dynamo falls back to eager code in silence. A pass would then say nothing of compiling."""
    weight = layer.parameters["wgrad"]
    graphs_with_weight = []

    def noting(graph, inputs):
        if any(torch.is_tensor(x) and x.shape == weight.shape for x in inputs):
            graphs_with_weight.append(graph)
        return torch._dynamo.lookup_backend(compiler)(graph, inputs)

    torch.compiler.reset()
    layer.call = torch.compile(layer.module, backend=noting)
    yield
    if not graphs_with_weight:
        raise Unsupported(
            "torch.compile traced no graph that reads the weight: the layer ran eagerly"
        )
