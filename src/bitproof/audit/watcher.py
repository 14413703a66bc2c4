"""Judges the GEMMs and the layers that the tracer sees."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from bitproof.audit import graph
from bitproof.audit.layers import Layers, Sampled, precision_name
from bitproof.audit.linear import is_stock
from bitproof.audit.models import Models
from bitproof.audit.operands import Operands
from bitproof.audit.operators import Gemm, Part, Unreadable
from bitproof.audit.passes import Passes
from bitproof.audit.record import Tally
from bitproof.audit.tracer import Call, Tracer
from bitproof.devices import simulated_gpu
from bitproof.judge.gemm import EMULATED, check_gemm
from bitproof.judge.ledger import Ledger
from bitproof.judge.products import Ran
from bitproof.judge.rounding import ROUNDOFF, is_quantized

_RANDOM = {f"aten::{name}" for name in ("normal", "normal_", "randn", "randn_like", "uniform_")}
_FUSED = ("attention", "convolution")  # operators with GEMMs inside, by a part of their name


class Watcher(Tracer):
    def __init__(
        self,
        ledger: Ledger,
        tally: Tally,
        models: Models,
        passes: Passes,
        on_error: Callable[[Exception], None],
    ) -> None:
        super().__init__()
        self.ledger = ledger
        self.tally = tally
        self.models = models
        self.layers = Layers(ledger, tally, models, passes)
        self.operands = Operands(ledger, tally, models)
        self.on_error = on_error
        self.devices: set[torch.device] = set()
        self.reworked = False  # since the last backward pass
        self.stepping = False  # an optimizer's own GEMMs have no weight as an operand

    def crashed(self, error: Exception) -> None:
        self.on_error(error)

    def entered(self, module: nn.Module) -> None:
        self.models.meet(module)

    def other_operator(self, name: str) -> None:
        self.reworked |= name in _RANDOM

    def forward(self, call: Call, x: Tensor, y: Tensor, *, alone: bool) -> None:
        self.layers.forward(call, x, y, alone=alone)

    def gradient(self, call: Call, role: str, grad: Tensor | None) -> None:
        self.layers.gradient(call, role, grad)

    def ran(self, name: str) -> bool:
        """Whether an operator with this in its name ran in the steps that were watched."""
        return any(name in operator for operator in self.operators)

    def end_step(self) -> None:
        self.operands.end_step()
        for name in filter(self.ran, _FUSED):
            self.ledger.cannot_see("the GEMMs inside these kinds of kernel", name)

    def before_gemm(self, gemm: Gemm, call: Call | None) -> Callable[[Tensor], None] | None:
        self.devices.add(gemm.operands[0].device)
        self.reworked |= call is None and not graph.in_backward()
        in_layer = bool(call and call.linear)
        if call and not in_layer and any(p.ndim > 1 for p in call.module.parameters(False)):
            text = "how these modules make their GEMMs' operands from their weights"
            self.ledger.cannot_see(text, self._site(call))
        if not set(gemm.elements) <= ROUNDOFF.keys():
            return None
        elements = self.elements(gemm) if in_layer else gemm.elements
        self.tally.count_flops(precision_name(*elements), gemm.flops)
        has_weight = gemm.operands[0].ndim == 2 == gemm.operands[1].ndim
        if gemm.operands[0].itemsize > 2 and not (in_layer or has_weight):
            return None
        try:
            return partial(self._after_gemm, gemm, call, gemm.read_operands(), elements)
        except Unreadable as form:
            self.ledger.cannot_see(str(form), self._site(call))
            return None

    def _after_gemm(
        self,
        gemm: Gemm,
        call: Call | None,
        parts: list[Part],
        elements: tuple[str, ...],
        result: Tensor,
    ) -> None:
        site = self._site(call)
        try:
            gemm.read_result(parts, result)
        except Unreadable as form:
            self.ledger.cannot_see(str(form), site)
            return
        for part in parts:
            if call and call.linear:
                call.kept = call.kept or Sampled()
                call.kept.gemms.append(_as_ran(part, elements, stock=is_stock(call.module)))
            elif (not part.where or _has_experts(gemm, call)) and not (
                self.stepping or graph.in_backward()
            ):
                weight = self.operands.recognise(part)
                site = weight[0].removesuffix(".weight") if weight else site
            if gemm.operands[0].itemsize <= 2 or any(map(is_quantized, elements)):
                self._judge(gemm, part, site, precision_name(*elements))

    def _judge(self, gemm: Gemm, part: Part, site: str, precision: str) -> None:
        mode = gemm.mode
        device = gemm.operands[0].device
        if part.left.element == "fp32" and _may_round_float32(device):
            self.ledger.cannot_see("float32 GEMMs that torch may run in TF32 or bf16", site)
            return
        phase = "backward" if graph.in_backward() else "forward"
        with self.ledger.case("gemm", site, precision.replace(" ", "")) as check:
            native = "simulated" if simulated_gpu(device) else "native"
            check.notes["arithmetic"] = "emulated" if mode.accumulation == "emulated" else native
            name = f"{gemm.name} in the {'optimizer' if self.stepping else f'{phase} pass'}"
            if not (np.isfinite(part.left.exact()).all() and np.isfinite(part.right.exact()).all()):
                return  # what made them so is the layer's business
            # An emulated GEMM on a GPU is a float32 one.
            mode = EMULATED if part.left.element == "fp32" else mode
            check_gemm(
                check, name, part.left, part.right, part.got, mode,
                bias=part.bias, rounds_before_bias=True,
            )  # fmt: skip

    def _site(self, call: Call | None) -> str:
        if call:
            return self.models.name(call.module)
        return "(optimizer)" if self.stepping else "(no module)"


def _has_experts(gemm: Gemm, call: Call | None) -> bool:
    """Whether a batch of products may have a weight as its operand, which attention's has not."""
    own = call.module.parameters(recurse=False) if call else ()
    return "grouped" in gemm.name or any(weight.ndim == 3 for weight in own)


def _as_ran(part: Part, elements: tuple[str, ...], *, stock: bool) -> Ran:
    """A layer of the user's may hold a quantized copy whose making was not seen."""
    left, right = (
        [element] if stock or is_quantized(element) else [element, "e4m3", "e5m2"]
        for element in elements
    )
    bias = 0.0 if part.bias is None else part.bias
    operands = part.left.exact(), part.right.exact()
    return Ran(part.shape, operands, (left, right), part.got.astype(np.float64) - bias, bias)


def _may_round_float32(device: torch.device) -> bool:
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision not in ("none", "ieee")
