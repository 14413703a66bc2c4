"""`bitproof doctor`: the stack's versions, and what each backend offers on it."""

import json
from argparse import Namespace

import numpy as np

from bitproof.backends import Unsupported
from bitproof.cli.stack import open_stack
from bitproof.errors import brief
from bitproof.judge.backend import BackendUnderTest
from bitproof.judge.layer import Layer
from bitproof.oracle import BF16
from bitproof.recipes import RECIPES, Recipe
from bitproof.report import terminal
from bitproof.report.stack import describe_device, describe_stack

_HOW = {
    "native": "GEMMs run on low-precision hardware",
    "emulated": "exact codes and scales; GEMMs run in higher precision",
    "undeclared": "the backend has no is_native method",
}


def run(args: Namespace) -> int:
    backends, absent = open_stack(args)
    stack = describe_stack() | {"device": describe_device(args.device)}
    offers = {
        backend.name: {name: _offer(backend, recipe) for name, recipe in RECIPES.items()}
        for backend in backends
    }
    for name, reason in absent.items():
        offers[name] = {recipe: {"status": "unavailable", "reason": reason} for recipe in RECIPES}
    if args.json:
        print(json.dumps({"schema_version": 1, "stack": stack, "backends": offers}, indent=1))
        return 0
    out = terminal.console()
    for name, version in stack.items():
        out.print(f"{name:13} {version}")
    table = terminal.table("backend", "recipe", "status", "reason")
    for backend_name, recipes in offers.items():
        for name, offer in recipes.items():
            table.add_row(backend_name, name, offer["status"], offer["reason"])
    out.print(table)
    return 0


def _offer(backend: BackendUnderTest, recipe: Recipe) -> dict[str, str]:
    """Finds out by trying one quantization, and then one step of a layer."""
    if reason := backend.why_no_recipe(recipe):
        return {"status": "unavailable", "reason": reason}
    status = backend.arithmetic(recipe)
    ones = np.ones((128, 128), BF16)
    try:
        backend.quantize(ones, backend.define(recipe.input))
        Layer(backend, backend.recipe(recipe), ones).step(ones, ones)
    except Unsupported as no_layer:
        return {"status": status, "reason": f"quantizer only: {no_layer}"}
    except Exception as error:
        return {"status": "unavailable", "reason": f"it crashes: {brief(error)}"}
    return {"status": status, "reason": _HOW[status]}
