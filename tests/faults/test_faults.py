"""Each fault from a public report is caught by one chosen case. `nox -s faults` runs them all."""

import csv
import re

import pytest
from helpers import SHARED, run_suite

from bitproof.faults import all_faults

FAULTS = {fault.id or fault.name: fault for fault in all_faults()}
# The suite with its options, and for each fault a case that catches it.
GROUPS = {
    "numerics": {
        "F01": "quantize/{}-current.e4m3-negative-fp32",
        "F02": "quantize/{}-current.e4m3-subnormal-fp32",
        "F03": "dequantize/{}-mxfp8.e4m3.rceil",
        "F04": "quantize/{}-mxfp8.e5m2.rceil-subnormal-fp32",
        "F05": "quantize/{}-mxfp8.e4m3.rceil-nan-bf16",
        "F06": "quantize/{}-current.e4m3-normal-bf16",
        "F07": "quantize/{}-mxfp8.e4m3.rceil-scale_edges-fp32",
        "F08": "quantize/{}-nvfp4.e2m1.1x16.hadamard-zeros-bf16",
        "F09": "stochastic_cast/{}-e4m3",
        "F10": "cast_fp32_edges/{}-e4m3",
        "F11": "scale_layout/{}-mxfp8-3x4",
        "F12": "scale_layout/{}-block-258x9",
        "F13": "linear/{}-current-fp32-no_bias",
        "F14": "recompute/{}-delayed-non_reentrant",
        "F41": "gemm_any_scale/{}-block-fprop",
        "F42": "micro_batches/{}-delayed",
        "F43": "gemm_output_scale/{}-current-fprop",
        "F44": "grouped_linear/{}-mxfp8-one_padded-bf16",
        "F45": "grouped_linear/{}-mxfp8-whole_blocks-bf16",
    },
    "all-gather --ranks 4": {
        "F15": "gather/{}-current-input-whole_blocks-4ranks",
        "F16": "gather_in_subgroup/{}-current-tp-4ranks",
        "F17": "gather_special/{}-mxfp8-nan-4ranks",
        "F18": "gather/{}-mxfp8-input-cut_blocks-4ranks",
        "F19": "gather/{}-current-input-ragged-4ranks",
        "F20": "gather/{}-mxfp8-input-cut_blocks-4ranks",
    },
    "all-gather --ranks 2": {
        "F37": "combination/{}-current-gather+twice-2ranks",
        "F38": "combination/{}-current-offload+accum-2ranks",
        "F39": "combination/{}-current-gather+frozen-2ranks",
        "F40": "combination/{}-current-Nx1+tied-2ranks",
    },
    "grad-norm --ranks 2": {
        "F21": "layout/{}-meshes-tensor_parallel-2ranks-p2",
        "F22": "layout/{}-groups-plain_shards-2ranks-p2",
        "F23": "layout/{}-meshes-pipeline-2ranks-p1",
        "F24": "rank_without_gradients/{}-meshes-uneven-2ranks",
        "F25": "norm_as_number/{}-meshes-uneven-2ranks-p2",
        "F26": "dtype_and_magnitude/{}-meshes-fsdp-2ranks-bf16",
        "F27": "dtype_and_magnitude/{}-meshes-fsdp-2ranks-huge_fp16",
        "F28": "parameter_list/{}-meshes-fsdp-2ranks-generator",
    },
    "e2e-fp8": {
        "F29": "gradient/{}-small-accumulated",
        "F30": "gradient/{}-small-packed",
        "F31": "quantized_gemms/{}-current-small",
        "ConvertsNothing": "quantized_gemms/{}-current-small",
    },
    "e2e-fp8 --ranks 2": {
        "F32": "resume_after_kill/{}-delayed-shallow",
        "F33": "outputs/{}-current-small",
        "F34": "resume_on_other_ranks/{}-current-small",
    },
    "xla --ranks 2": {"F35": "training/{}-2ranks", "F36": "training/{}-2ranks"},
}
MARKS = {
    "all-gather --ranks 2": pytest.mark.long,
    "e2e-fp8": pytest.mark.slow,
    "xla --ranks 2": [pytest.mark.xla, pytest.mark.slow],
    "e2e-fp8 --ranks 2": pytest.mark.slow,
}


@pytest.mark.parametrize("group", [pytest.param(g, marks=MARKS.get(g, ())) for g in GROUPS])
def test_each_is_caught_for_the_right_reason(tmp_path, group):
    faults = {case.format(FAULTS[key].backend): FAULTS[key] for key, case in GROUPS[group].items()}
    suite, *options = group.split()
    options += ["--backend", ",".join(fault.backend for fault in faults.values())]
    run = run_suite(tmp_path, *options, *(f"--case={case}" for case in faults), suite=suite)
    assert run.code == 1, run.output
    for case in map(run.case, faults):
        assert case.verdict == "failed", f"{case.id}: {case.message}"
        assert re.search(faults[case.id].says, case.message), f"{case.id}: {case.message}"


def test_real_faults_have_the_sources_of_the_outside_list():
    if not (file := SHARED / "faults.tsv").is_file():
        pytest.skip("the outside list is absent (../shared/faults.tsv)")
    rows = csv.DictReader(file.read_text().splitlines(), delimiter="\t")
    sources = {row["id"]: row["source"] for row in rows}
    planted = {fault.id: fault.source for fault in all_faults() if fault.id}
    assert planted.items() <= sources.items()
    assert planted.keys() <= {key for cases in GROUPS.values() for key in cases}
