"""Writes up a quantizer's mismatch for the library's own maintainers."""

import numpy as np

from bitproof import oracle
from bitproof.judge.check import Mismatch, QuantizerInput
from bitproof.oracle import Array
from bitproof.oracle.tensor import as_matrix
from bitproof.recipes import rotates

_LISTED = 64  # the most elements that are written out
_PLACEHOLDER = "codes, *scales = ...  # the library's quantizer, on x"


def in_words(x: Array) -> str:
    shape = " x ".join(map(str, x.shape))
    filled = x[x != 0].astype(np.float32)
    if not filled.size:
        return f"{shape} zeros of {x.dtype.name}"
    values = ", ".join(f"{value:.9g}" for value in filled[:4]) + ", ..." * (filled.size > 4)
    return f"{shape} of {x.dtype.name}: {values}" + " among zeros" * (filled.size < x.size)


def issue_text(mismatch: Mismatch, versions: str, source: str | None) -> str:
    """Markdown. `source` computes `codes` and `scales` from `x`, with no bitproof."""
    failing = mismatch.failing_input
    assert isinstance(failing, QuantizerInput)
    spec, (row, column) = failing.spec, mismatch.at
    x = as_matrix(failing.x, failing.columnwise and not rotates(spec))
    want = oracle.quantize(failing.x, spec, columnwise=failing.columnwise)
    per_byte = spec.format.codes_per_byte
    byte = f"codes.view(torch.uint8).reshape({want.shape[0]}, -1)[{row}, {column // per_byte}]"
    reads = [f"{byte} >> {4 * (column % 2)} & 15" if per_byte > 1 else byte]
    expected = [want.elements()[row, column].item()]
    for i, scale in enumerate(spec.scales):
        stored = want.scales[scale.name]
        tile = [at // size if size else 0 for at, size in zip(mismatch.at, scale.tile, strict=True)]
        kind = ".view(torch.uint8)" if scale.format else ""
        reads.append(f"scales[{i}].flatten(){kind}[{np.ravel_multi_index(tile, stored.shape)}]")
        expected.append(stored[*tile].item())
    lines = [
        "import torch\n",
        _building(x, failing),
        "\n\n" + (source or _PLACEHOLDER),
        "got = [",
        *(f"    ({read}).item()," for read in reads),
        "]",
        f"assert got == {_literal(expected)}, got  # a code, and its {', '.join(spec.scale_names)}",
    ]
    code = "\n".join(lines)
    described = "\n".join(line.strip() for line in str(mismatch).splitlines()[1:])
    return (
        f"# {mismatch.cause}: {mismatch.harm.replace('-', ' ')}\n\n"
        f"On {in_words(x)}, element {list(mismatch.at)} comes out as follows.\n\n"
        f"```text\n{described}\n```\n\n```python\n{code}\n```\n\n{versions}\n"
    )


def _building(x: Array, failing: QuantizerInput) -> str:
    dtype = f"dtype=torch.{x.dtype.name}"
    if x.size <= _LISTED:
        return f"x = torch.tensor({_literal(x.astype(float).tolist())}, {dtype})"
    filled = np.argwhere((x != 0) | np.signbit(x))
    if len(filled) <= _LISTED:
        sets = (f"\nx[{i}, {j}] = {_literal(float(x[i, j]))}" for i, j in filled)
        return f"x = torch.zeros({len(x)}, {x.shape[1]}, {dtype})" + "".join(sets)
    turn = ".t()" if failing.columnwise and not rotates(failing.spec) else ""
    return (
        "from safetensors.torch import load_file\n\n"
        '(x,) = load_file("inputs.safetensors").values()\n'
        f"x = x.view(torch.{x.dtype.name}).reshape(-1, x.shape[-1]){turn}.contiguous()"
    )


def _literal(values: object) -> str:
    return repr(values).replace("nan", "torch.nan").replace("inf", "torch.inf")
