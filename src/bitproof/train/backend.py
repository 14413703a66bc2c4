"""Loads the backend that a config names. Importing this module loads no torch."""

from dataclasses import replace
from typing import TYPE_CHECKING

from bitproof import backends
from bitproof.backends.protocol import SupportsConvert, SupportsLinear, define_spec, member_of
from bitproof.backends.spelling import did_you_mean, near_misses
from bitproof.recipes import RECIPES, Recipe

if TYPE_CHECKING:
    import torch


def load_backend(name: str, device: "torch.device | str") -> object:
    """To train, a backend must convert either whole models or single linear layers."""
    return backends.load(name, (member_of(SupportsConvert), member_of(SupportsLinear)), device)


def recipe_of(backend: object, name: str) -> Recipe:
    """The named recipe, with each spec as the backend defines it."""
    recipe = RECIPES[name]
    x, w, dy = (define_spec(backend, spec) for spec in recipe.specs)
    return replace(recipe, input=x, weight=w, grad_output=dy)


def spelling_warnings(name: str, backend: object) -> list[str]:
    return [
        f"backend {name} does not define {member}. {did_you_mean(member, misspelling)}"
        for member, misspelling in near_misses(backend).items()
    ]
