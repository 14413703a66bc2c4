"""`bitproof verify` on our vector format."""

import json
import re
import shutil

import numpy as np
import pytest
from helpers import ROOT, run_suite

from bitproof import oracle
from bitproof.cli import main
from bitproof.judge.check import Check, Mismatch
from bitproof.stored.golden.params import CurrentLinear
from bitproof.stored.golden.reference import ORACLE
from bitproof.stored.golden.vectors import Vector

STORED = ROOT / "tests/data/vectors-v1"


@pytest.fixture
def verify(capsys):
    def run(folder, *arguments):
        code = main(["verify", str(folder), *arguments])
        return code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED / "nvfp4", tmp_path / "vectors")


def edit(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def flip(path, tensor, byte):
    data = bytearray(path.read_bytes())
    size = int.from_bytes(data[:8], "little")
    data[8 + size + json.loads(data[8 : 8 + size])[tensor]["data_offsets"][0] + byte] ^= 1
    path.write_bytes(data)


def test_outside_vectors_all_match(verify, shared_vectors):
    code, output = verify(shared_vectors)
    total = len(json.loads((shared_vectors / "manifest.json").read_text())["cases"])
    assert code == 0, output
    for name in ("oracle", "bitproof"):
        assert re.search(rf"{name} +{total} +0 +0 +0", output)
    assert "torchao-mx-rceil-log2" in output


@pytest.mark.parametrize(
    ("file", "tensor", "byte", "place"),
    [
        ("mxfp8", "mxfp8_e4m3_rceil__normal_32x96_fp32.codes", 100, "[1, 4]"),
        ("linear", "linear_nvfp4_rht_2d_bf16.y", 2 * 35, "[1, 3]"),
    ],
)
def test_one_flipped_bit_is_located(verify, shared_vectors, tmp_path, file, tensor, byte, place):
    copy = shutil.copytree(shared_vectors, tmp_path / "copy", copy_function=shutil.copyfile)
    flip(copy / f"{file}.safetensors", tensor, byte)
    code, output = verify(copy, "--backend", "bitproof")
    case, name = tensor.split(".")
    assert code == 1
    assert re.search(
        rf"oracle: {case}\n +{name}: 1 of \d+ differ. First at {re.escape(place)}", output
    )
    assert f"{file}.safetensors has SHA-256" in output


@pytest.mark.parametrize("name", ["cast", "nvfp4"])
def test_version_1_still_opens(verify, name):
    assert verify(STORED / name)[0] == 0


def test_a_wrong_value_fails_without_a_checksum_too(verify, folder):
    edit(folder, lambda manifest: manifest.pop("sha256"))
    flip(folder / "outputs.safetensors", "packed_t", 1)
    code, output = verify(folder)
    assert code == 1
    assert "packed_t: 1 of" in output


def test_the_suite_takes_golden_files(folder, tmp_path):
    flip(folder / "outputs.safetensors", "packed_t", 1)
    run = run_suite(tmp_path, "--golden", folder, "--backend", "bitproof", "--case", "golden/*")
    assert run.code == 1
    assert {case.id: case.verdict for case in run.report.cases} == {
        "golden/oracle-sha256:outputs.safetensors": "failed",
        "golden/oracle-nvfp4": "failed",
        "golden/bitproof-nvfp4": "failed",
    }


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_saved_on_windows(verify, folder, encoding):
    path = folder / "manifest.json"
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert verify(folder)[0] == 0


def test_a_named_backend_that_compares_nothing_is_not_a_pass(verify, folder):
    code, output = verify(folder, "--backend", "planted:OffersNothing")
    assert code == 3
    assert "offers none" in output


def cut(path):
    path.write_bytes(path.read_bytes()[:-9])


def in_case(**changes):
    return lambda folder: edit(folder, lambda manifest: manifest["cases"][0].update(changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "does not exist"),
        (lambda f: [file.unlink() for file in f.iterdir()], "holds no manifest.json"),
        (lambda f: (f / "manifest.json").unlink(), "manifest.json is missing"),
        (lambda f: (f / "inputs.safetensors").unlink(), "inputs.safetensors is missing"),
        (lambda f: cut(f / "outputs.safetensors"), "outputs.safetensors is truncated"),
        (lambda f: cut(f / "manifest.json"), "not valid JSON"),
        (lambda f: (f / "manifest.json").write_text("[" * 10**6), "nested too deeply"),
        (lambda f: (f / "manifest.json").write_text("[]"), "schema_version is None"),
        (lambda f: edit(f, lambda m: m.update(schema_version=2)), "schema_version is 2"),
        (lambda f: edit(f, lambda m: m.update(cases=[])), "cases: List should have at least 1"),
        (lambda f: edit(f, lambda m: m.update(cases=2 * m["cases"])), "2 cases are named"),
        (in_case(op="nvpf4"), "Did you mean 'nvfp4'"),
        (in_case(op="mxfp8"), "params: format: Field required"),
        (in_case(params={"spec": {"kind": "mx", "bits": 3}}), "'bits'"),
        (in_case(outputs={}), "outputs: Dictionary should have at least 1"),
        (in_case(outputs={"packed": "gone"}), "lacks tensor 'gone'"),
        (in_case(outputs={"pakced": "packed_t"}), "no output 'pakced'"),
        (in_case(inputs={}), "input 'x' is missing"),
        (in_case(file="../outputs.safetensors"), "file: String should match"),
        (in_case(compare="roughly"), "compare: Input should be"),
    ],
)
def test_a_broken_folder_is_named(verify, folder, damage, message):
    damage(folder)
    code, output = verify(folder)
    assert code == 2
    assert message in output
    assert output.count("\n") == 1


def test_gemm_bound_lets_a_sum_round_either_way_only_beside_a_midpoint():
    rng = np.random.default_rng(0)
    inputs = {name: rng.standard_normal((128, 128)).astype(np.float32) for name in ("x", "w")}
    formats = dict.fromkeys(("x_format", "w_format", "dy_format"), "e4m3")
    params = CurrentLinear(recipe="current", out_dtype="bf16", pow2=False, epsilon=0, **formats)
    left, right = (oracle.quantize(x, "current") for x in inputs.values())
    exact = left.exact() @ right.exact().T

    def judge(y):
        Vector("v", "current", params, inputs, {"y": y}, "gemm_bound").judge(Check(), ORACLE)

    # The sums of a sound stack, which are off by half of the bound.
    y = (exact + 2.0**-20 * (abs(left.exact()) @ abs(right.exact()).T)).astype(oracle.BF16)
    assert (y != exact.astype(oracle.BF16)).any()
    judge(y)
    y.view(np.uint16)[0, 0] += 1
    with pytest.raises(Mismatch, match=r"1 of 16384 are out of bounds. First at \[0, 0\]"):
        judge(y)
