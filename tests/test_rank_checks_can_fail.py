"""Every check that runs on ranks catches a planted fault, for the right reason."""

import re

import pytest
from helpers import ROOT, run_suite

# fault, check, the rest of the case's id, and what the failure must say
GRAD_NORM = [
    ("counts_replicas", "layout", "meshes-tensor_parallel-2ranks-p2", "error of the norm"),  # F21
    ("averages_ranks", "layout", "meshes-fsdp-2ranks-p2", "error of the norm"),  # F22
    ("clips_each_stage", "layout", "meshes-pipeline-2ranks-p1", "error of the norm"),  # F23
    ("returns_partial", "norm_as_number", "meshes-uneven-2ranks-p2", "norm: 0.5 is"),  # F25
    ("keeps_bf16", "dtype_and_magnitude", "meshes-fsdp-2ranks-bf16", "error of the norm"),  # F26
    ("squares_in_fp16", "dtype_and_magnitude", "meshes-fsdp-2ranks-huge_fp16", "inf for"),  # F27
    ("exhausts_generator", "parameter_list", "meshes-fsdp-2ranks-generator", "clipped"),  # F28
    ("keeps_bf16", "many_elements", "meshes-fsdp-2ranks", "error of the norm"),
    ("signed_maximum", "inf_norm", "meshes-fsdp-2ranks", " for 12"),
    ("max_drops_nan", "nonfinite", "meshes-uneven-2ranks-nan-pinf", "with nan on rank 1"),
    ("scales_up", "below_threshold", "meshes-fsdp-2ranks", "below the threshold"),
    ("returns_early", "rank_without_gradients", "groups-uneven-2ranks", "0: left waiting"),  # F24
]
ALL_GATHER = [
    ("UnsharedAmax", "gather", "current-input-whole_blocks-4ranks", "scale_inv of block"),  # F15
    ("UnsharedAmax", "sequence_parallel", "nvfp4-column-64x128x128-4ranks", "y against a BF16"),
    ("AmaxOverWorld", "gather_in_subgroup", "current-tp-4ranks", "scale_inv of block"),  # F16
    ("AmaxDropsNaN", "gather_special", "rowwise-nan-4ranks", "expected nan"),  # F17
    ("GathersScalePadding", "gather", "mxfp8-input-cut_blocks-4ranks", "got 0x00"),  # F18
    ("KeepsShardPadding", "gather", "current-input-ragged-4ranks", "has shape (88, 160)"),  # F19
    ("IgnoresCuts", "gather", "mxfp8-input-cut_blocks-4ranks", "columnwise:"),  # F20
    ("GathersInHighPrecision", "sequence_parallel", "block-row-512x128x192-4ranks", "not low"),
    ("GathersInHighPrecision", "fsdp", "mxfp8-whole_blocks-4ranks", "not low precision"),
    ("GathersInHighPrecision", "fsdp", "current-bf16-4ranks", "not low precision"),
    ("GathersStaleWeights", "fsdp", "current-whole_blocks-4ranks", "step 1: y"),
    ("SumsGradients", "fsdp", "current-hsdp-4ranks", "grad against the oracle"),
    ("Unties", "tied_weights", "block-embedding-4ranks", "no longer tied"),
]
SUITES = {"grad-norm": (GRAD_NORM, 2), "all-gather": (ALL_GATHER, 4)}


@pytest.mark.parametrize("suite", SUITES)
def test_each_check_catches_a_fault(tmp_path, suite):
    rows, world = SUITES[suite]
    says = {f"{check}/planted_ranks:{fault}-{rest}": text for fault, check, rest, text in rows}
    backends = ",".join(f"planted_ranks:{row[0]}" for row in rows)
    cases = (f"--case={case}" for case in says)
    run = run_suite(tmp_path, "--backend", backends, "--ranks", world, *cases, suite=suite)
    assert run.code == 1, run.output
    missed = [c for c in run.report.cases if c.verdict != "failed" or says[c.id] not in c.message]
    assert not missed, "\n".join(f"{case.id} {case.verdict}: {case.message}" for case in missed)

    files = (ROOT / "suites" / suite.replace("-", "_")).glob("test_*.py")
    checks = re.findall(r"^def test_(\w+)", "".join(file.read_text() for file in files), re.M)
    assert set(checks) - {"available"} == {row[1] for row in rows}
