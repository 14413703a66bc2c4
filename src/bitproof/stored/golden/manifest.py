"""Reads a whole folder of golden vectors. Anything missing or malformed is an error."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from bitproof.errors import BadInput, brief, unknown
from bitproof.files import read_json, wrong_version
from bitproof.judge.arrays import DTYPES, to_numpy
from bitproof.judge.check import Check, Mismatch
from bitproof.oracle import BF16, Array
from bitproof.recipes import RECIPES, Spec
from bitproof.stored.golden import params
from bitproof.stored.golden.reference import ORACLE
from bitproof.stored.golden.vectors import Implementation, Vector
from bitproof.stored.golden.writing import SCHEMA_VERSION
from bitproof.stored.tensors import open_safetensors

INPUTS = "inputs.safetensors"
MAX_FILE_BYTES = 2**30  # the files of a folder are held in memory together
FileName = Annotated[str, Field(pattern=r"^[^/\\\x00]{1,255}$")]


class _Case(BaseModel):
    name: str
    op: str
    params: dict[str, Any]
    inputs: dict[str, str]
    file: FileName
    outputs: Annotated[dict[str, str], Field(min_length=1)]
    compare: Literal["bitwise", "gemm_bound"]


class _Manifest(BaseModel):
    sha256: dict[FileName, str] = {}
    cases: Annotated[list[_Case], Field(min_length=1)]


@dataclass(frozen=True)
class WrongChecksum:
    """A file that is not the one its manifest describes. It fails, and the vectors still run."""

    name: str
    message: str
    recipe: None = None

    def judge(self, check: Check, implementation: Implementation) -> None:
        raise Mismatch(self.message)


def read_vectors(path: Path) -> list[Vector | WrongChecksum]:
    folder = path.parent
    manifest = _read_manifest(path)

    @cache
    def tensors(name: str) -> dict[str, Array]:
        with open_safetensors(folder / name) as file:
            if (folder / name).stat().st_size > MAX_FILE_BYTES:
                raise BadInput(f"{folder / name} is over the limit of 1 GB")
            arrays = {key: to_numpy(file.get_tensor(key)) for key in file.keys()}  # noqa: SIM118
        return {key: a.view(BF16) if a.dtype == np.uint16 else a for key, a in arrays.items()}

    def pick(case: _Case, file: str, names: dict[str, str]) -> dict[str, Array]:
        for key in names.values():
            if key not in tensors(file):
                raise BadInput(f"{folder / file} lacks tensor {key!r}, of case {case.name}")
        return {role: tensors(file)[key] for role, key in names.items()}

    found: list[Vector | WrongChecksum] = []
    for name, expected in manifest.sha256.items():
        tensors(name)
        with (folder / name).open("rb") as file:
            actual = hashlib.file_digest(file, "sha256").hexdigest()
        if actual != expected.strip().lower():
            message = f"{folder / name} has SHA-256 {actual}, but the manifest says {expected}"
            found.append(WrongChecksum(f"sha256:{name}", message))
    for case in manifest.cases:
        inputs = pick(case, INPUTS, case.inputs)
        outputs = pick(case, case.file, case.outputs)
        try:
            found.append(_vector(case, inputs, outputs))
        except ValidationError as error:
            raise BadInput(f"{path}: case {case.name}: params: {_problems(error)}") from error
        except BadInput as error:
            raise BadInput(f"{path}: case {case.name}: {error}") from error
    return found


def _read_manifest(path: Path) -> _Manifest:
    data = read_json(path)
    version = data.get("schema_version") if isinstance(data, dict) else None
    if why := wrong_version(version, SCHEMA_VERSION):
        raise BadInput(f"{path}: {why}")
    try:
        manifest = _Manifest(**data)
    except ValidationError as error:
        raise BadInput(f"{path}: {_problems(error)}") from error
    name, count = Counter(case.name for case in manifest.cases).most_common(1)[0]
    if count > 1:
        raise BadInput(f"{path}: {count} cases are named {name!r}")
    return manifest


def _problems(error: ValidationError) -> str:
    problems = [f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()]
    return "; ".join(problems[:3]) + (f"; and {len(problems) - 3} more" if problems[3:] else "")


def _vector(case: _Case, inputs: dict[str, Array], outputs: dict[str, Array]) -> Vector:
    if case.op not in params.OPS:
        raise unknown("op", case.op, params.OPS)
    if case.compare == "gemm_bound" and case.op != "linear":
        raise BadInput("only op 'linear' can be compared by gemm_bound")
    for role, array in inputs.items():
        if array.dtype not in ([np.uint8] if role == "scales" else DTYPES.values()):
            raise BadInput(f"input {role} cannot be {array.dtype}")
    parsed = params.OPS[case.op].validate_python(case.params)
    vector = Vector(case.name, None, parsed, inputs, outputs, case.compare)
    try:
        computed = vector.compute(ORACLE, ORACLE.define)
    except KeyError as error:
        raise BadInput(f"input {error} is missing") from error
    except (ValueError, TypeError, IndexError) as error:
        raise BadInput(f"its inputs and params do not fit op {case.op}: {brief(error)}") from error
    for name in outputs.keys() - computed.keys():
        raise BadInput(f"op {case.op} with these params has no output {name!r}")
    recipe = next(map(_recipe_of, vector.specs()), None)
    return Vector(case.name, recipe, parsed, inputs, outputs, case.compare)


def _recipe_of(spec: Spec) -> str | None:
    for recipe in RECIPES.values():
        if any(type(own) is type(spec) and own.tile == spec.tile for own in recipe.specs):
            return recipe.name
    return None
