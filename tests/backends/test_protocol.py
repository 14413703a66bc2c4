"""The protocol, the built-in adapters and the docs agree, and a misspelt method is pointed out."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ENV, ROOT, command, run_suite

import bitproof.backends
from bitproof.backends import BUILT_IN, load
from bitproof.backends.protocol import CAPABILITIES
from bitproof.backends.runtime import Runtime
from bitproof.backends.spelling import near_misses
from bitproof.errors import BadInput
from bitproof.faults import all_faults

PACKAGE = Path(bitproof.backends.__file__).parent


def adapter_members():
    """For each built-in adapter, its public members. Some cannot be imported here."""
    wanted = {path.partition(":")[2] for path in BUILT_IN.values()}
    nodes = (node for file in PACKAGE.rglob("*.py") for node in ast.parse(file.read_text()).body)
    members = {}
    classes = {node.name: node for node in nodes if isinstance(node, ast.ClassDef)}
    for node in classes.values():
        if node.name in wanted:
            lines = (
                line for own in (node, *(classes[b.id] for b in node.bases)) for line in own.body
            )
            heads = (re.match(r"(?:def )?+([a-z]\w*)", ast.unparse(line)) for line in lines)
            members[node.name] = {head[1] for head in heads if head}
    assert members.keys() == wanted
    return members


def test_mypy_is_shown_every_member_of_every_built_in_adapter():
    text = (PACKAGE / "conformance.py").read_text()
    classes = dict(re.findall(r"(\w+) = (\w+)\(\)", text))
    shown = {name: set() for name in classes.values()}
    for member, protocol, listed in re.findall(r"(\w+): list\[protocol\.(\w+)\] = \[(.*)\]", text):
        assert CAPABILITIES[member].__name__ == protocol
        for variable in listed.split(", "):
            shown[classes[variable]].add(member)
    assert shown == adapter_members()


def test_the_docs_list_every_member_with_its_protocol():
    text = (ROOT / "docs/backends.md").read_text()
    rows = re.findall(r"^\| `(\w+)[^|]*\| `((?:Supports|Has)\w+)` \|", text, re.MULTILINE)
    assert dict(rows) == {member: protocol.__name__ for member, protocol in CAPABILITIES.items()}


def with_methods(*names, base=object):
    return type("Mine", (base,), {name: lambda *_: None for name in names})()


@pytest.mark.parametrize(
    ("misspelling", "member"),
    [
        ("dequantise", "dequantize"),
        ("Linear", "linear"),
        ("gemn", "gemm"),
        ("layer_norm_linear", "layernorm_linear"),
        ("allgather", "all_gather"),
        ("clip_grad_norm_", "clip_grad_norm"),
        ("transpose_scale", "transpose_scales"),
        ("round_before_bias", "rounds_before_bias"),
    ],
)
@pytest.mark.parametrize("base", [object, Runtime])
def test_a_near_miss_is_found(misspelling, member, base):
    assert near_misses(with_methods(misspelling, base=base)) == {member: misspelling}


@pytest.mark.parametrize(
    "backend",
    [
        with_methods("quantize", "quantizer", "_gemm", "quantize_rows", "matmul"),
        with_methods("quantize", base=torch.nn.Module),
        with_methods("quantize_weight", base=Runtime),
        Runtime(),
    ],
)
def test_a_helper_is_no_near_miss(backend):
    assert near_misses(backend) == {}


def test_no_planted_fault_misspells_the_method_that_it_breaks():
    for fault in all_faults():
        assert near_misses(load(fault.backend, list(CAPABILITIES))) == {}, fault.label


def test_a_misspelt_required_method_is_refused():
    with pytest.raises(BadInput, match=r"It has quantise, .* Did you mean quantize\?"):
        load("planted:Quantises")


@pytest.mark.slow
def test_a_misspelt_method_is_named_on_the_terminal_and_in_every_report(tmp_path):
    cases = "--case", "dequantize/*", "--case", "shape/*"
    run = run_suite(tmp_path, "--backend", "planted:Dequantises", "--recipe", "current", *cases)
    assert run.code == 0, run.output
    hint = "It has dequantise, which bitproof never calls. Did you mean dequantize?"
    assert all(hint in case.message for case in run.report.cases if case.check == "dequantize")
    assert hint in run.report.warnings[0]
    assert f"warning: {run.report.warnings[0]}" in run.output
    assert run.report.warnings[0] in [item.value for item in run.junit.properties()]
    subprocess.run(command("report", tmp_path), check=True)
    for name in ("report.html", "summary.md"):
        assert run.report.warnings[0] in (tmp_path / name).read_text()


def test_a_backend_is_told_its_device():
    assert load("planted:KnowsItsDevice", device="meta").device == torch.device("meta")


def test_a_missing_prototype_of_torchao_leaves_its_float8():
    program = """
import sys
import torchao
from bitproof.cli import main
sys.modules["torchao.prototype.mx_formats.mx_tensor"] = None
main(["doctor", "--json", "--backend", "torchao"])
"""
    output = subprocess.check_output([sys.executable, "-c", program], env=ENV)
    offers = json.loads(output)["backends"]["torchao"]
    assert offers["current"]["status"] == offers["rowwise"]["status"] == "emulated"
    assert offers["mxfp8"]["status"] == "unavailable"
    assert re.match("the MXFP8 of torchao .* does not load: .*mx_tensor", offers["mxfp8"]["reason"])
