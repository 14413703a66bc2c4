"""The audit on the real training stacks. CI runs the rows marked CI, and `nox -s stacks` all."""

import re
import subprocess
import sys

import pytest
from audits import assert_passed, first_failure, torchrun, warning_ids
from helpers import command, read_reports
from packages import HERE, environment

from bitproof.stored.findings import stock_findings

COMMON, ENGINE, TITAN = "requirements.txt", "requirements-engine.txt", "requirements-titan.txt"
NEEDS = {
    "torch": (),
    "titan": (TITAN,),
    "engine": (COMMON, ENGINE),
    "megatron": (COMMON, ENGINE),
    "deepspeed": (COMMON,),
    "trainers": (COMMON,),
    "axolotl": ("requirements-axolotl.txt",),
}
# By script and number of ranks. Each name is one of that script's RUNS.
SOUND = {
    ("torch", 2): "tensor partial column-and-row pipeline tied zero-bubble by-hand",
    ("torch", 4): "tensor hybrid zero-bubble tied",
    ("titan", 2): "fsdp tensor experts fp8",
    ("titan", 4): "hybrid",
    ("engine", 1): "current delayed bf16 layer experts split ops fp8-weights reentrant recomputed "
    "adam adam-halves adam-remainders",
    ("megatron", 2): "fp8 unfused sharded precision-aware tensor tensor-fp8 sequence pipeline "
    "experts split-experts recomputed",
    ("megatron", 4): "sequence-sharded pipeline-experts",
    ("deepspeed", 2): "stage-0 stage-1 stage-2 stage-3 float32-sums offload-2 offload-3",
    ("trainers", 1): "lora dora qlora",
    ("trainers", 2): "lora lightning",
    ("axolotl", 2): "fp8",
}
KNOWN = {
    ("deepspeed", "stage-0"): ["deepspeed-counts-dummy-step"],
    ("axolotl", "fp8"): ["torchao-gather-bf16-policy"],
}
OWN, UNREDUCED = "each rank keeps its own", "was not reduced over the replicas"
GEMM, ADAM = "gemm in the forward pass: .* out of bounds", "the update is not Adam's"
# How the first failure goes on after its step and its rank.
FAULTS = {
    ("torch", 2): {
        "rows": f"blocks.0.mlp.2: y is not the sum .*{OWN}",
        "norms": f"blocks.0.n1.weight: .*{UNREDUCED}",
        "dgrad": f"1: dgrad is not the sum .*{OWN}",
        "divided-twice": "AdamW: the gradient is 4 times too small",
        "shifted": r"1.blocks.1.\S+: the gradient is unrelated",
        "router": f"blocks.0.mlp.router.weight: .*{UNREDUCED}",
        "averaged-experts": r"blocks.0.mlp.expert.\S+: its replicas get one gradient",
        "undivided-experts": r"blocks.0.mlp.expert.\S+: .* 2 times too large",
    },
    ("torch", 4): {"replicas": rf"\S+: .*{UNREDUCED}"},
    ("titan", 2): {
        "strided": "lm_head.weight: .* one rank's shard of it is right",
        "experts": r"layers.1.moe.\S+: .* 2 times too large",
        "fp8": r"layers.0.\S+: y is 1\.0(1[789]|2)\d* times too large",
    },
    ("engine", 1): {
        "layer": f"self_attention.layernorm_qkv: generic_{GEMM}",
        "experts": f"inner.weight0: in group 0, grouped_{GEMM}",
        "split": f"Linear: generic_{GEMM}",
        "fp8-weights": f"0: generic_{GEMM}",
        "cast": "LayerNormMLP: a cast to e4m3 is 1.* times too large",
        "stuck-scales": "LayerNormMLP: underflow takes most of its gradient",
        **dict.fromkeys(("adam", "adam-halves", "adam-remainders"), f"0.weight: {ADAM}"),
    },
    ("megatron", 2): {
        "gemm": f"decoder.layers.0.self_attention.linear_qkv: generic_{GEMM}",
        "overwrite": "output_layer: wgrad_gemm_accum in the backward pass",
        "unreduced": f"embedding.word_embeddings.weight: .*{UNREDUCED}",
        "uncleared": r"embedding.\S+: the gradient of the step before was not cleared",
        "precision-aware": rf"decoder.\S+: {ADAM}",
        "rows": f"decoder.layers.0.self_attention.linear_proj: y is not the sum .*{OWN}",
        "dgrad": f"decoder.layers.1.mlp.linear_fc1: dgrad is not the sum .*{OWN}",
        "norms": rf"\S+norm_weight: .*{UNREDUCED}",
        "embeddings": f"embedding.word_embeddings.weight: .*{UNREDUCED}",
        "unmarked-experts": "norm: gradients are clipped by a norm of .* too small",
        "experts": r"\S+: beside the other parameters', its gradient is 2 times",
    },
    ("deepspeed", 2): {
        "shifted-1": r"blocks.\S+: the gradient is",
        "shifted-3": "embed.weight: .* one rank's shard of it is right",
        "ungathered": r"blocks.\S+: its replicas have drifted apart",
        "stale": "embed.weight: the forward pass read the weight as it was before the update",
        "dummy-steps": "AdamW: its step count is 2 before its first real step",
    },
    ("trainers", 1): {"lightning": "model.head.weight: .* belongs to no optimizer"},
    ("axolotl", 2): {"unreduced": r"model.\S+: the gradient is not what the backward passes made"},
}
CI = {
    ("torch", 2): ("tensor", "zero-bubble", "fault-rows"),
    ("titan", 2): ("tensor", "fault-strided"),
    ("engine", 1): ("layer", "fault-layer"),
    ("megatron", 2): ("sharded", "fault-unreduced"),
    ("deepspeed", 2): ("stage-3", "fault-shifted-3"),
}


def row(where, name, *more):
    mark = pytest.mark.long if name in CI.get(where, ()) else pytest.mark.slow
    label = "-".join(map(str, (*where, name)))
    return pytest.param(
        where, name, *more, id=label, marks=[mark, pytest.mark.xdist_group(where[0])]
    )


@pytest.fixture(scope="session")
def with_packages(pytestconfig):
    return lambda *files: environment(pytestconfig.cache.mkdir("stacks"), *files)


@pytest.fixture(scope="session")
def audited(request, tmp_path_factory, with_packages):
    """Importing a stack takes longer than a run, so one launch does all the selected runs."""
    given = (getattr(item, "callspec", None) for item in request.session.items)
    selected = [own.params for own in given if own and "where" in own.params]
    folders = {}

    def results(where, name):
        if where not in folders:
            script, ranks = where
            folder = folders[where] = tmp_path_factory.mktemp(script)
            launcher = torchrun(ranks) if ranks > 1 else [sys.executable]
            names = [own["name"] for own in selected if own["where"] == where]
            words = *launcher, HERE / f"with_{script}.py", folder, *names
            subprocess.run(words, env=with_packages(*NEEDS[script]), cwd=folder, check=True)
        return folders[where] / name

    return results


def report_in(folder):
    return read_reports(folder / "audit")[0]


@pytest.mark.parametrize(
    ("where", "name"), [row(where, name) for where in SOUND for name in SOUND[where].split()]
)
def test_a_sound_run_is_judged_whole_and_keeps_its_bits(audited, where, name):
    report = report_in(folder := audited(where, name))
    assert_passed(report)
    # axolotl does average each rank's loss over its own tokens.
    assert warning_ids(report) == ({"mean-of-means"} if where[0] == "axolotl" else set())
    assert report.survey.steps == [1, 2, 3]
    assert [file.read_text() for file in folder.glob("same-bits-*")] == ["True"] * where[1]
    known = {finding for case in report.cases for finding in case.findings}
    assert known == set(KNOWN.get((where[0], name), ()))


@pytest.mark.parametrize(
    ("where", "name", "says"),
    [row(where, f"fault-{name}", says) for where in FAULTS for name, says in FAULTS[where].items()],
)
def test_a_fault_fails_with_its_weight_or_layer_named(audited, where, name, says):
    assert re.match(rf"step \d(, rank \d)?, {says}", first_failure(report_in(audited(where, name))))


@pytest.mark.parametrize(("where", "name"), [row(("torch", 2), "fault-untied")])
def test_tied_weights_that_two_stages_train_apart_get_a_warning(audited, where, name):
    assert warning_ids(report_in(audited(where, name))) == {"untied"}


@pytest.mark.parametrize(("where", "name"), [row(("megatron", 2), "fault-unrecognised")])
def test_a_version_that_is_not_recognised_is_not_judged(audited, where, name):
    report = report_in(audited(where, name))
    assert (report.exit_code, report.survey.coverage.trained.judged) == (3, 0)
    assert "does not recognise version 0.16.1 of megatron-core" in report.cause


@pytest.mark.slow
def test_the_audit_reads_the_scales_of_each_recipe_of_transformer_engine(with_packages):
    words = sys.executable, HERE / "engine_layouts.py"
    assert len(subprocess.check_output(words, env=with_packages(COMMON, ENGINE)).split()) == 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "script", "preamble"),
    [
        (
            "deepspeed",
            "deepspeed",
            "import deepspeed.comm.torch as t; t.build_shm_op = lambda: None",
        ),
        ("megatron-core", "megatron", "import engine_on_cpu"),
    ],
)
def test_the_reproducer_of_a_stacks_fault_fails(with_packages, tmp_path, package, script, preamble):
    (finding,) = (own for own in stock_findings() if own.package == package)
    (file := tmp_path / "reproducer.py").write_text(f"{preamble}\n{finding.reproducer}")
    words, env = [*torchrun(finding.ranks), file], with_packages(*NEEDS[script])
    done = subprocess.run(words, env=env, capture_output=True, text=True)
    assert finding.reproducer.splitlines()[-1] in done.stderr
    assert "AssertionError" in done.stderr


@pytest.mark.parametrize(
    ("suite", "options", "least"),
    [
        pytest.param("numerics", ["--recipe=delayed,current"], 300, marks=pytest.mark.slow),
        pytest.param("e2e-fp8", ["--recipe=delayed", "--ranks=1"], 10, marks=pytest.mark.slow),
    ],
)
def test_our_backend_for_transformer_engine_passes(with_packages, tmp_path, suite, options, least):
    backend = "--backend=engine_backend:Backend"
    words = command("check", suite, backend, *options, "--results", tmp_path)
    subprocess.run(words, env=with_packages(COMMON, ENGINE), check=True)
    assert read_reports(tmp_path / suite)[0].counts()["passed"] >= least
