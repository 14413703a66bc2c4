"""Each law of the whole step passes a sound script, and fails its twin for the true cause."""

import re
import sys
from functools import partial

import pytest
import stepping
import steps
import torch
from audits import assert_passed, first_failure, judged, report_of, warning_ids

from bitproof.audit.capture.laws import full, purity

NOT_THE_DERIVATIVE = "is not the derivative of its forward pass"
# For each script: the kind of case that must judge it, and its faults with their messages.
QUICK = {
    "fused_norm": ("backward", {
        "no-gain": f"Norm {NOT_THE_DERIVATIVE}: the gradient of its argument 1 is off",
        "no-variance": "the gradient of its argument 1 is off",
        "mean": "the gradient of its argument 2 is 32.* times too small",
        "none": "Norm gives its argument 2 no gradient",
        "overwrites": "Norm: its backward pass overwrites the gradient",
    }),
    "bf16_fused_norm": ("backward", {"no-gain": NOT_THE_DERIVATIVE}),
    "overwriting_alone": ("backward", {"shared": "Gate: its backward pass overwrites"}),
    "opaque_kernel": ("backward", {"relu": f"Softplus {NOT_THE_DERIVATIVE}"}),
    "custom_operator": ("backward", {"steep": "bitproof_tests_steep .* 1.1 times too large"}),
    "straight_through": ("backward", {"scale": f"Fp8 {NOT_THE_DERIVATIVE}"}),
    "estimator": ("backward", {"half": "Square .* 2 times too small"}),
    "frozen_layer": ("layer", {"no-graph": "its output has no graph"}),
    "recomputed": ("recompute", {"other-mask": "0.last: when activation checkpointing"}),
    "recomputed_reentrant": ("recompute", {"other-mask": "0.last: when activation checkpointing"}),
    "recomputed_dropout": ("recompute", {"other-mask": "it draws other random numbers"}),
    "compiled": ("compiled", {"sine": "another result than its own graph .* the gradient of"}),
    "compiled_layer": ("layer", {"doubled": "2: y is (1.99|2).* times too large"}),
    "eager_mask": ("causal", {"off-by-one": "sees that token at 100%"}),
    "compiled_mask": ("causal", {"off-by-one": "sees that token at 100%"}),
    "hooked_argument": ("recompute", {"removed": "it is given other arguments"}),
    "kernel_mask": ("attention", {"floats": "sees that token at 100%"}),
    "prefix": ("causal", {"labelled": "sees that token at 47%"}),
    "labels": ("labels", {
        "unshifted": "head: .* the labels are not shifted",
        "twice": "the token 2 places on",
        "flattened": "first token of the next row",
        "rolled": "first token of the same row",
        "softmax": "the result of a softmax",
    }),
    "stream": ("labels", {"twice": "the token 2 places on"}),
    "positions": ("labels", {"bf16": "count up to 319, .* the last 32 become 17 values"}),
    "accumulated": ("labels", {
        "cleared": "cleared before any optimizer gets it",
        "twice": "by 3 times, the number of micro-batches",
    }),
    "from_meta": ("labels", {
        "unwritten": "mix.rates: to_empty .* the forward pass reads it",
        "zeroed": "mix.rates: to_empty .* all zeros",
    }),
    "resumed": ("resume", {
        "schedule": "AdamW-schedule: .* its scheduler is at step 0",
        "weights": "its state was restored, and the weights were not",
        "scale": "the state of a loss scaler, and it was not restored",
    }),
    "lion": ("update", {"shared": "Lion: .* in reverse order"}),
    "muon": ("update", {"plain": "is not orthogonalized"}),
    "own_rule": ("update", {"coupled": "not Lion's: the weight decay goes into the sign"}),
    "own_adam": ("update", {"ahead": "the bias correction is one step ahead"}),
    "adam_with_a_hidden_count": ("update", {"ahead": "the bias correction is one step ahead"}),
    "own_momentum": ("update", {
        "swapped": "its exp_avg and the gradient have each other's weights",
        "undecayed": "its exp_avg never decays",
        "forgotten": "its exp_avg is not carried from step to step",
    }),
    "loader_workers": ("data", {"unsplit": "the 2 workers of a DataLoader give the same batches"}),
    "echoing_sampler": ("data", {"unsplit": "workers of a DataLoader give the same batches"}),
    "windowed": ("causal", dict.fromkeys(("dropped", "off-by-one"), "sees further back")),
    "eager_windowed": ("causal", {"off-by-one": "it has a sliding window, and sees further back"}),
    "alternating_windows": ("causal", dict.fromkeys(("dropped", "wide"), "has a sliding window")),
    "rounded": ("update", {
        "truncates": "on average they end -0.[45]. steps",
        "narrow": "its rounding of the weights is biased",
        "one-seed": "the same random numbers in each step",
    }),
}  # fmt: skip
FULL = {
    "hooked_activation": ("derivative", {"halved": f"step 2, 1: .* {NOT_THE_DERIVATIVE}"}),
    "zero_adapter": ("derivative", {"lost": f"step 2, 1: .* {NOT_THE_DERIVATIVE}"}),
    "singular_values": ("derivative", {"hooked": NOT_THE_DERIVATIVE}),
    "fake_quantized": ("derivative", {"halved": NOT_THE_DERIVATIVE}),
    "changed_behind_autograd": ("derivative", {"data": f"step ., 1: .* {NOT_THE_DERIVATIVE}"}),
    "convolution": ("leak", {"centred": "head: .* depend on later tokens"}),
    "packed": ("leak", {"ignored": "an earlier document in their row"}),
    "packed_and_compiled": ("leak", {"ignored": "an earlier document in their row"}),
    "packed_by_lengths": ("leak", {"off-by-one": "an earlier document in their row"}),
    "balance_loss": ("recompute", {"reentrant": "computes a tensor that is not returned"}),
    "padded": ("leak", {"ignored": "the padding that the attention mask hides"}),
    "clipped": ("gradient", {"twice": r"norm: .* 1\.\d+ times too large", "nan": "finite"}),
}  # fmt: skip
SCRIPTS = QUICK | FULL
FAULTS = [(name, fault) for name, (_, faults) in SCRIPTS.items() for fault in faults]


def script_of(name):
    return getattr(stepping if hasattr(stepping, name) else steps, name)


def bits_of(model):
    tensors = *model.state_dict().values(), torch.get_rng_state()
    return [tensor.flatten().view(torch.uint8).numpy().tobytes() for tensor in tensors]


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_sound_script_is_judged_and_keeps_its_bits(tmp_path, name):
    script, found = script_of(name), []
    report = report_of(tmp_path, lambda: found.append(bits_of(script())), level="full")
    assert_passed(report)
    assert judged(report, SCRIPTS[name][0]), report.survey.unseen
    assert report.survey.coverage.derivative.percent == 100, report.survey.unseen
    assert warning_ids(report) <= {"rounded-updates", "lost-updates"}
    assert found == [bits_of(script())]


@pytest.mark.parametrize(("name", "fault"), FAULTS)
def test_a_fault_fails_for_its_cause(tmp_path, name, fault):
    level = "full" if name in FULL else "quick"
    report = report_of(tmp_path, script_of(name), fault, level=level)
    assert re.search(SCRIPTS[name][1][fault], first_failure(report))


@pytest.mark.parametrize(
    ("name", "fault", "warning"),
    [
        ("accumulated", "means", r"\[mean-of-means\] .* by up to 3.75 times"),
        ("accumulated", "summed", r"\[summed-means\] .* 3 times, the number of micro-batches"),
        ("beside_an_idle_optimizer", "summed", r"\[summed-means\] .* 3 times, the number of micro"),
        ("chunked", "summed", r"\[summed-means\] .* 4 times"),
        ("lion", "unsaved", r"\[unsaved-state\]"),
        ("lion", "fixed-rate", r"\[rate-ignored\]"),
    ],
)
def test_what_may_be_meant_gets_a_warning(tmp_path, name, fault, warning):
    report = report_of(tmp_path, script_of(name), fault)
    assert_passed(report)
    assert re.match(warning, *report.warnings)


@pytest.mark.parametrize("script", [steps.beside_an_idle_optimizer, steps.chunked])
def test_these_passes_add_up_to_one_mean(tmp_path, script):
    assert_passed(report := report_of(tmp_path, script))
    assert not report.warnings


@pytest.mark.parametrize(
    ("script", "warning", "problem"),
    [
        (steps.reversal, "changed-gradient", f"Reverse {NOT_THE_DERIVATIVE}"),
        (steps.sharpness_aware, "discarded-passes", "cleared before any optimizer gets it"),
    ],
)
def test_a_warning_is_no_cover_for_a_fault(tmp_path, script, warning, problem):
    report = report_of(tmp_path, script, level="full")
    assert_passed(report)
    assert warning in warning_ids(report)
    assert problem in first_failure(report_of(tmp_path, script, "fault"))


def test_a_hidden_step_count_is_fitted_in_later_steps(tmp_path):
    script = stepping.adam_with_a_hidden_count
    assert_passed(report_of(tmp_path, script, None, 12, steps=(10, 12)))
    stuck = report_of(tmp_path, script, "stuck", 12, steps=(10, 12))
    assert "the bias correction is" in first_failure(stuck)


def test_a_variant_of_adam_may_be_meant_and_is_not_green(tmp_path):
    report = report_of(tmp_path, stepping.own_adam, "uncorrected")
    assert report.exit_code == 3
    assert re.search("bias correction is left out.* --allow", *report.survey.unseen)


def test_a_kernel_with_state_is_not_called_again(tmp_path):
    report = report_of(tmp_path, steps.stateful_kernel, level="full")
    assert_passed(report)
    assert len(steps.CALLS) == 6
    assert any(
        "Counted" in own and "may not be called again" in own for own in report.survey.unseen
    )


@pytest.mark.parametrize("gain", [1, 0.5])
def test_ligers_kernels_are_called_again_though_their_code_names_other_state(tmp_path, gain):
    class Kernel(torch.autograd.Function):
        __module__ = "liger_kernel.ops.softplus"

        @staticmethod
        def forward(ctx, x):
            assert not isinstance(x, torch.distributed.ProcessGroup)
            ctx.save_for_backward(x)
            return steps._softplus(x)

        @staticmethod
        def backward(ctx, dy):
            return gain * dy * ctx.saved_tensors[0].sigmoid()

    report = report_of(tmp_path, steps.regress, lambda x, weight: Kernel.apply(x * weight))
    found = {case.verdict for case in report.cases if case.id.endswith("-Kernel")}
    assert found == {"passed" if gain == 1 else "failed"}


def _counts():
    global COUNT
    COUNT = 1


def _helper(x):
    return torch.relu(x)


@pytest.mark.parametrize(
    ("function", "is_pure"),
    [
        (lambda x: _helper(x).sum(), True),
        (lambda x: _counts(), False),
        (lambda x: torch.distributed.all_reduce(x), False),
        (lambda x: torch.manual_seed(0), False),
        (lambda x: SCRIPTS.clear(), False),
        (lambda x, seen=[]: seen.append(x), False),
        (lambda x: print(x), False),
    ],
)
def test_which_code_is_pure(function, is_pure):
    assert purity.is_pure(function) == is_pure


SETTINGS = {
    "Adadelta": {"weight_decay": 0.1},
    "Adafactor": {"weight_decay": 0.1},
    "Adagrad": {"lr_decay": 0.1, "initial_accumulator_value": 0.01},
    "Adamax": {"weight_decay": 0.1},
    "ASGD": {"t0": 1},
    "Muon": {"lr": 0.02, "adjust_lr_fn": "match_rms_adamw"},
    "NAdam": {"weight_decay": 0.1, "decoupled_weight_decay": True},
    "RAdam": {"betas": (0.9, 0.9), "weight_decay": 0.1},
    "RMSprop": {"centered": True, "momentum": 0.5, "maximize": True},
    "Rprop": {},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_each_optimizer_of_torch_is_replayed(tmp_path, name, monkeypatch):
    def overshoots(params, *args, **kwargs):
        before = [weight.clone() for weight in params]
        functional(params, *args, **kwargs)
        for weight, old in zip(params, before, strict=True):
            weight.lerp_(old, -0.3)

    kind = getattr(torch.optim, name)
    script = partial(stepping.stepped_by, partial(kind, **SETTINGS[name]), steps=8)
    report = report_of(tmp_path, script, steps=8)
    assert_passed(report)
    assert not report.survey.unseen
    module = sys.modules[kind.__init__.__module__]
    functional = getattr(module, name.lower())
    monkeypatch.setattr(module, name.lower(), overshoots)
    assert f"not {name}'s" in first_failure(report_of(tmp_path, script))


def test_sparse_adam_is_replayed(tmp_path):
    def script():
        model = torch.nn.Embedding(16, 8, sparse=True)
        optimizer = torch.optim.SparseAdam(model.parameters())
        steps.fit(model, lambda: model(torch.randint(16, (8,))).square().sum(), optimizer)

    report = report_of(tmp_path, script, level="full")
    assert_passed(report)
    assert not report.survey.unseen


def after_a_pass_on_subnormals():
    """A pipeline finds its shapes by a pass on memory that was never written."""
    tiny = torch.randn(3, 2, 2, 16, 16, generator=torch.manual_seed(0)).mul(1e-40).bfloat16()
    torch.nn.functional.scaled_dot_product_attention(*tiny, is_causal=True)
    steps.labels()


def test_attention_on_subnormals_is_no_fault(tmp_path):
    assert_passed(report := report_of(tmp_path, after_a_pass_on_subnormals))
    assert judged(report, "attention")


@pytest.mark.parametrize("script", [steps.labels, after_a_pass_on_subnormals])
def test_a_wrong_attention_kernel_fails(tmp_path, script):
    name = "_scaled_dot_product_flash_attention_for_cpu"

    def forgets_scale(keys, *args, **kwargs):
        return real.call_boxed(keys, *args, **kwargs | {"scale": 0.3})

    real = torch.library.get_kernel(f"aten::{name}", "CPU")
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, forgets_scale, "CPU", with_keyset=True)
        report = report_of(tmp_path, script)
    assert re.search("kernel's y is .* from its definition", first_failure(report))


def test_a_long_sum_in_16_bits_gets_a_warning_with_its_size(tmp_path):
    def script(dtype):
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8)).to(dtype)
        steps.fit(model, lambda: model(torch.randn(4096, 8, dtype=dtype)).float().mean())

    report = report_of(tmp_path, script, torch.bfloat16)
    assert any(re.match(r"\[short-sums\] .* \d\d% in layer norm", own) for own in report.warnings)
    assert "short-sums" not in warning_ids(report_of(tmp_path, script, torch.float32))


def test_the_full_level_says_what_memory_it_lacks(tmp_path, monkeypatch):
    monkeypatch.setattr(full, "free_memory", lambda device: 0)
    report = report_of(tmp_path, steps.labels, level="full")
    assert report.exit_code == 3
    assert re.search(r"needs about \d+ MiB more on cpu, and 0 MiB are free", report.cause)


def test_a_quick_audit_says_what_the_full_one_adds(tmp_path, capsys):
    report = report_of(tmp_path, steps.fused_norm)
    assert "--level full would add" in capsys.readouterr().out
    assert report.survey.detects["backward"] == 0.001
    assert "What judged each module" in (tmp_path / "audit/report.html").read_text()
