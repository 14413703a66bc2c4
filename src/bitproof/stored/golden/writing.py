"""Saves a failing input, with the oracle's result, as a folder of golden vectors."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from bitproof import oracle
from bitproof.judge.arrays import dtype_name
from bitproof.judge.check import CastInput, QuantizerInput
from bitproof.oracle import BF16, Array

SCHEMA_VERSION = 1


def save_vector(folder: Path, failing: CastInput | QuantizerInput) -> None:
    if isinstance(failing, CastInput):
        codes = oracle.cast(failing.x, failing.format)
        _save(folder, "cast", {"format": failing.format.name}, failing.x, {"codes": codes})
        return
    spec = failing.spec
    q = oracle.quantize(failing.x, spec, columnwise=failing.columnwise)
    outputs = {"packed" if spec.format.codes_per_byte > 1 else "codes": q.codes, **q.scales}
    suffix = "_t" if failing.columnwise else ""
    named = {name + suffix: value for name, value in outputs.items()}
    _save(folder, "quantize", {"spec": json.loads(spec.key)}, failing.x, named)


def _save(
    folder: Path, op: str, params: dict[str, Any], x: Array, outputs: dict[str, Array]
) -> None:
    input_name = f"x_{dtype_name(x.dtype)}"
    stored = np.array(x.view(np.uint16) if x.dtype == BF16 else x, order="C")
    files = {
        "inputs.safetensors": save({input_name: stored}),
        "outputs.safetensors": save({k: np.ascontiguousarray(v) for k, v in outputs.items()}),
    }
    case = {
        "name": folder.name,
        "op": op,
        "params": params,
        "inputs": {"x": input_name},
        "file": "outputs.safetensors",
        "outputs": {name: name for name in outputs},
        "compare": "bitwise",
    }
    manifest = {
        "schema_version": SCHEMA_VERSION,
        "computed_with": "bitproof's oracle",
        "sha256": {name: hashlib.sha256(data).hexdigest() for name, data in files.items()},
        "cases": [case],
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    (folder / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n")
