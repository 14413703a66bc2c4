"""What the exporters' adapters share."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from bitproof.backends.protocol import Unsupported
from bitproof.quant import Quantized
from bitproof.quant.tiles import as_matrix
from bitproof.recipes import Spec

# A function that needs no bitproof, and its arguments besides the matrix. It returns the codes and
# then the scales. It imports what it needs, so that its source can go into a bug report.
Call = tuple[Callable[..., tuple[Tensor, ...]], dict[str, Any]]


class Exporter:
    def _call(self, spec: Spec) -> Call:
        raise NotImplementedError

    def quantize(self, x: Tensor, spec: Spec, columnwise: bool) -> Quantized:
        function, arguments = self._call(spec)
        matrix = as_matrix(x)
        matrix = (matrix.t() if columnwise else matrix).contiguous()
        if not matrix.numel() or (spec.kind != "float" and matrix.shape[1] % (spec.tile[1] or 1)):
            raise Unsupported(
                "the library takes no empty tensor, and only whole MX or NVFP4 blocks"
            )
        codes, *scales = function(matrix.clone(), **arguments)
        named = dict(zip(spec.scale_names, scales, strict=True))
        return Quantized(codes, named, spec, tuple(matrix.shape))

    def source(self, spec: Spec) -> str:
        function, arguments = self._call(spec)
        given = "".join(f", {name}={value!r}" for name, value in arguments.items())
        return f"{inspect.getsource(function)}\n\ncodes, *scales = {function.__name__}(x{given})"
