"""`bitproof doctor`: the stack's versions, and what each backend offers on it."""

import json

import numpy as np

from bitproof.backends import Unsupported
from bitproof.devices import open_device
from bitproof.errors import brief
from bitproof.harness.layer import Layer
from bitproof.harness.report import terminal
from bitproof.harness.stack import describe_device, describe_stack
from bitproof.harness.subject import Subject, open_subjects
from bitproof.oracle import BF16
from bitproof.recipes import RECIPES, Recipe

_HOW = {
    "native": "GEMMs run on low-precision hardware",
    "emulated": "exact codes and scales; GEMMs run in higher precision",
    "undeclared": "the backend has no is_native method",
}


def doctor(backends: list[str], device: str, as_json: bool) -> int:
    subjects, absent = open_subjects(backends, open_device(device))
    stack = describe_stack() | {"device": describe_device(device)}
    offers = {
        subject.name: {name: _offer(subject, recipe) for name, recipe in RECIPES.items()}
        for subject in subjects
    }
    for name, reason in absent.items():
        offers[name] = {recipe: {"status": "unavailable", "reason": reason} for recipe in RECIPES}
    if as_json:
        print(json.dumps({"schema_version": 1, "stack": stack, "backends": offers}, indent=1))
        return 0
    out = terminal.console()
    for name, version in stack.items():
        out.print(f"{name:13} {version}")
    table = terminal.table("backend", "recipe", "status", "reason")
    for backend, recipes in offers.items():
        for name, offer in recipes.items():
            table.add_row(backend, name, offer["status"], offer["reason"])
    out.print(table)
    return 0


def _offer(subject: Subject, recipe: Recipe) -> dict[str, str]:
    """Found by trying: one quantization, then one step of a layer."""
    if reason := subject.unavailable(recipe):
        return {"status": "unavailable", "reason": reason}
    status, ones = subject.arithmetic(recipe), np.ones((128, 128), BF16)
    try:
        subject.quantize(ones, subject.define(recipe.input))
        Layer(subject, subject.recipe(recipe), ones).step(ones, ones)
    except Unsupported as no_layer:
        return {"status": status, "reason": f"quantizer only: {no_layer}"}
    except Exception as error:
        return {"status": "unavailable", "reason": f"it crashes: {brief(error)}"}
    return {"status": status, "reason": _HOW[status]}
