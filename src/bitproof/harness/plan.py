"""What a run covers: backends, their recipes, and the user's files. Fails before any case runs."""

import os

import pytest
from _pytest.mark import ParameterSet

from bitproof.backends import BUILT_IN
from bitproof.errors import BadInput, CannotRun, unknown
from bitproof.harness.golden.folder import read_golden
from bitproof.harness.options import Options
from bitproof.harness.subject import Subject, open_device, open_subjects
from bitproof.harness.tensors import list_tensors
from bitproof.recipes import RECIPES, Recipe


def param(*values: object, backend: str, recipe: str | None, label: str = "") -> ParameterSet:
    """Parameters of a case, with its id and its cell in the report."""
    case_id = "-".join(filter(None, (backend, label or recipe)))
    return pytest.param(*values, id=case_id, marks=pytest.mark.about(backend, recipe))


class Plan:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.recipes = [r for r in RECIPES.values() if r.name in (options.recipe or RECIPES)]
        self.tensors = list_tensors(options.tensors) if options.tensors else []
        self.golden = read_golden(options.golden) if options.golden else []
        subjects, self.absent = open_subjects(options.backend, open_device(options.device))
        self.subjects = {subject.name: subject for subject in subjects}
        self.offered: list[tuple[Subject, Recipe]] = []
        # (backend, recipe) -> why it is not offered
        self.unavailable = {
            (name, recipe.name): reason
            for name, reason in self.absent.items()
            for recipe in self.recipes
        }
        for subject in subjects:
            for recipe in self.recipes:
                if reason := subject.unavailable(recipe):
                    self.unavailable[subject.name, recipe.name] = reason
                else:
                    self.offered.append((subject, subject.recipe(recipe)))
        self._enforce_requirements()

    def _enforce_requirements(self) -> None:
        required = set(self.options.require)
        known = ["all", "native", *BUILT_IN, *RECIPES, *self.options.backend]
        selected = {"all", "native", *self.subjects, *self.absent, *(r.name for r in self.recipes)}
        for name in sorted(required - selected):
            if name in known:
                raise BadInput(f"--require {name}, but --backend or --recipe leaves it out")
            raise unknown("requirement", name, known)
        # An image lists the backends that it promises.
        promised = set(os.environ.get("BITPROOF_PROMISES", "").split(","))
        for name in sorted((required | promised) & self.absent.keys()):
            raise CannotRun(f"{name} is required here, but {self.absent[name]}")
        offering = {subject.name for subject, _ in self.offered}
        for (backend, recipe), reason in self.unavailable.items():
            idle = backend not in offering and backend in (*required, *self.options.backend)
            if idle or required & {"all", recipe}:
                raise CannotRun(f"{recipe} on {backend} is required but unavailable: {reason}")
        for subject, offered in self.offered if "native" in required else []:
            if (how := subject.arithmetic(offered)) != "native":
                raise CannotRun(f"--require native, but {offered.name} on {subject.name} is {how}")
