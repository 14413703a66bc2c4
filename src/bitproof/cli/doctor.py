"""`bitproof doctor`: the stack's versions, and what each backend offers on it."""

import json
from argparse import Namespace
from importlib.util import find_spec

import numpy as np
import torch

from bitproof.audit.capture import internals
from bitproof.backends import Unsupported
from bitproof.cli.stack import open_stack
from bitproof.errors import brief
from bitproof.judge.backend import BackendUnderTest
from bitproof.judge.layer import Layer
from bitproof.oracle import BF16
from bitproof.quant.cpu.loading import MIN_LLVMLITE, why_no_cpu_kernels
from bitproof.recipes import RECIPES, Recipe
from bitproof.report import terminal
from bitproof.report.stack import describe_device, describe_stack

_HOW = {
    "native": "GEMMs run on low-precision hardware",
    "simulated": "GEMMs run on a model of the GPU's tensor cores",
    "emulated": "exact codes and scales; GEMMs run in higher precision",
    "undeclared": "the backend has no is_native method",
}
_WITHOUT_KERNELS = (
    "bitproof's own quantizers, emulated GEMMs and gradient norms run in plain torch, which is "
    "slower on a CPU, most of all for quantizing large tensors. Codes and scales are the same, "
    "and GEMMs stay within their bounds."
)
_HOW_TO_GET_KERNELS = (
    f"Install llvmlite>={MIN_LLVMLITE} (bitproof's extra `kernels`), or use the image. If numba "
    "needs an older llvmlite, do that in a separate environment."
)


def run(args: Namespace) -> int:
    backends, absent = open_stack(args, skip_broken=True)
    stack = describe_stack() | {"device": describe_device(args.device)}
    offers = {
        backend.name: {name: _offer(backend, recipe) for name, recipe in RECIPES.items()}
        for backend in backends
    }
    for name, reason in absent.items():
        offers[name] = {recipe: {"status": "unavailable", "reason": reason} for recipe in RECIPES}
    kernels, lacking = _cpu_kernels(), _lacking_for_audit()
    if args.json:
        found = {"schema_version": 1, "stack": stack, "backends": offers, "cpu_kernels": kernels}
        found |= {"gpus": torch.cuda.device_count(), "audit": {"missing": lacking}}
        print(json.dumps(found, indent=1))
        return 0
    out = terminal.console()
    for name, version in stack.items():
        out.print(f"{name:13} {version}")
    if kernels["in_use"]:
        out.print(f"{'CPU kernels':13} in use")
    else:
        out.print(f"{'CPU kernels':13} not in use: {kernels['reason']}")
        out.print(f"{'':13} {kernels['effect']}")
        out.print(f"{'':13} {kernels['remedy']}")
    if not any(lacking.values()):
        out.print(f"{'audit':13} has all that it needs of {', '.join(lacking)}")
    for part, names in lacking.items():
        if names:
            out.print(f"{'audit':13} cannot judge runs with {part}: no {', '.join(names)}")
    table = terminal.table("backend", "recipe", "status", "reason")
    for backend_name, recipes in offers.items():
        for name, offer in recipes.items():
            table.add_row(backend_name, name, offer["status"], offer["reason"])
    out.print(table)
    return 0


def _lacking_for_audit() -> dict[str, list[str]]:
    """For each installed part, the private names that the audit needs and does not find."""
    parts = (part for part in internals.NAMES if part != "torchao" or find_spec(part))
    return {part: internals.missing(part) for part in parts}


def _cpu_kernels() -> dict[str, bool | str]:
    reason = why_no_cpu_kernels()
    if reason is None:
        return {"in_use": True}
    return {
        "in_use": False,
        "reason": reason,
        "effect": _WITHOUT_KERNELS,
        "remedy": _HOW_TO_GET_KERNELS,
    }


def _offer(backend: BackendUnderTest, recipe: Recipe) -> dict[str, str]:
    """Find out how a backend runs a recipe, by trying one quantization and one step of a layer."""
    if reason := (backend.why_no_recipe if backend.quantizes else backend.why_no_gemm)(recipe):
        return {"status": "unavailable", "reason": reason}
    status = backend.arithmetic(recipe)
    if not backend.quantizes:
        return {"status": status, "reason": f"GEMM only: {backend.name} has no quantizer"}
    ones = np.ones((128, 128), BF16)
    try:
        backend.quantize(ones, backend.define(recipe.input))
        Layer(backend, backend.recipe(recipe), ones).step(ones, ones)
    except Unsupported as no_layer:
        return {"status": status, "reason": f"quantizer only: {no_layer}"}
    except Exception as error:
        return {"status": "unavailable", "reason": f"it crashes: {brief(error)}"}
    return {"status": status, "reason": _HOW[status]}
