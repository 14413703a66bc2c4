"""An audit catches faults in plain scripts, names them, and passes the scripts without them."""

import re

import faulty
import odd
import pytest
import ranked
from audits import assert_passed, audit, first_failure, judged, report_of, warning_ids
from helpers import read_reports
from ranks import on_ranks

# Each script, and how its first failure begins.
ALONE = {
    "fused_accumulation_overwrites": "step 1, weight: .* call 2 of the layer .* overwrote",
    "accumulation_overwrites_constants": "step 1, weight: .* call 2 of the layer .* overwrote",
    "offload_loses_a_pass": "step 1, 0.weight: .* stops short of backward pass 2 of 2",
    "offload_loses_two_elements": "step 1, parameter0: .* stops short of backward pass 2 of 2",
    "cached_codes_get_a_new_scale": "step 1, 0: y is .* times too small: a scale that decodes",
    "dummy_step_is_counted": "step 1, Adam: its step count is 1 before its first real step",
    "loss_scale_missing": "step 1, SGD: the gradient is 1024 times too small: .* a loss scale",
    "not_cleared": "step 2, parameter0: the gradient of the step before was not cleared",
    "masters_not_copied": "step 2, 0.weight: .* as it was before the update",
    "flat_master_not_copied": "step 2, 0.weight: .* as it was before the update",
    "muon_on_stale_codes": r"step 2, \d: y is computed with the weight of step 1",
    "compiled_on_stale_weights": r"step 2, \S*\d.weight: .* as it was before the update",
    "empty_template": r"step 2, Adam: .* was not restored \(exp_avg, exp_avg_sq, step\)",
    "distributed_resume_loses_state": "step 2, Adam: .* was not restored",
    "wrong_scale_in_wgrad": "step 1, 2: wgrad is .* times too small",
    "scale_points_the_wrong_way": "step 1, 0: underflow takes most of its weight",
    "cleared_inside_accumulation": "step 1, 0.weight: .* only the last 1 of them",
    "clipped_before_unscaling": "step 1, AdamW: .* while it still has the loss scale",
    "norm_overflows_in_one_step": "step 2, SGD: clipping sets all of its gradients to zero",
    "untied_by_to_empty": "step 1, 2.weight: it was tied to 0.weight, and moving the model",
    "never_unscaled": "step 1, AdamW: the gradient is 65536 times too large",
    "one_gradient_twice": "step 1, 0.bias: .* counted twice",
    "left_out_of_the_optimizer": r"step 1, 0.\w+: it gets gradients, but belongs to no optimizer",
    "frozen_weight_decays": "step 2, 0.weight: it is frozen, and the optimizer changed it",
    "untied": "step 1, 2.weight: it was tied to 0.weight",
    "bias_correction_is_ahead": "step 2, 0.weight: .* the bias correction is one step ahead",
    "update_is_undone": "step 2, 0.weight: the last update was undone",
    "lenient_load_skips_all": "step 1, 0.weight: it was not restored: .* _orig_mod.0.weight",
    "eps_underflows_in_fp16": "step 1, 0.weight: the weight is no longer finite",
    "torchs_own_fused_sgd": "step 1, 0.weight: .* torch's fused SGD",
    "stale_codes_under_small_updates": r"step [23], 2: y is computed with the weight of step",
    "one_pass_lacks_the_loss_scale": "step 1, SGD: one backward pass lacks the loss scale",
    "flat_gradients_in_another_order": "step 1, 0.weight: the gradient is unrelated",
    "last_tensor_is_passed_over": "step 1, 3.bias: .* passes it over",
    "moments_are_not_stored": "step 1, 0.weight: .* its moments are zero after the step",
    "recomputation_forgets_its_dropout": "step 1, 0: when activation checkpointing runs it again",
    "transposed_weight_is_zero": "step 1, 2: underflow takes most of its weight, so dgrad is wrong",
    "parameter_is_replaced": "step 2, 2.weight: it gets gradients, but belongs to no optimizer",
    "first_weights_are_loaded_after_each_step": "step 3, 0.weight: the last update was undone",
    "bias_gradient_is_a_mean": "step 1, 2: the bias gradient is off by 97.9%",
    "one_gradient_is_negated": "step 1, 2.weight: .* has the wrong sign",
    "state_is_loaded_in_another_order": "step 2, AdamW: its parameters are in another order",
}
# These may be meant, and so get a warning.
DOUBTFUL = {
    "optimizer_is_rebuilt_in_each_step": "new-optimizer",
    "two_optimizers_share_a_layer": "two-optimizers",
    "checkpointing_cuts_off_a_layer": "no-gradient",
    "masters_are_cut_to_bf16": "weights-cut",
    "clipped_too_late": "clipping-late",
}
ON_RANKS = {
    "compiled_on_gathered_codes": r"step 1, .*0.2: y is (1.9|2).* times too large",
    "frozen_weight_is_wrapped": "step 1, rank 0, 0.weight: it was frozen, and is trained",
    "replicas_are_not_reduced": "step 1, rank 1, 0.weight: .* not reduced over the replicas",
    "one_element_is_not_reduced": "step 1, rank 1, parameter0: .* not reduced over the replicas",
    "averaged_twice": "step 1, AdamW: the gradient is 2 times too small: the number of ranks",
    "clipped_by_a_local_norm": "step [12], 0.weight: .* each rank clips by a norm of its own",
    "last_pass_is_not_synchronized": "step 1, rank 1, 0.weight: its gradient differs",
    "replicas_start_apart": "step 1, rank 1, 0.weight: its replicas .* start apart",
    "learning_rates_differ": "step 2, rank 1, 0.weight: its replicas have drifted apart",
    "unreduced_beside_an_all_to_all": "step 1, rank 1, 0.weight: .* not reduced over the replicas",
    "unreduced_beside_a_class_named_local_sgd": "step 1, rank 1, 0.weight: .* not reduced",
    "broadcast_in_place_of_an_average": "step 1, rank 1, 0.weight: .* not reduced",
    "router_beside_experts_is_not_reduced": "step 1, rank 1, router.weight: .* not reduced",
    "wrong_scale_in_a_layer_that_shares_its_amax": "step 1, rank 0, 0: y is .* times too large",
    "replica_beside_split_layers_drifts": r"step 2, rank 1, 0.weight: its replicas have drifted",
    "norm_between_split_layers_is_not_reduced": r"step 1, rank 1, 1.weight: .* was not reduced",
    "all_reduce_stays_off": "step 1, rank 0, 0.weight: the last backward pass did not reduce",
    "optimizer_is_built_before_sharding": r"step 1, \S+: it gets gradients, but belongs to no",
}
# With the exit code in high precision. No GEMM of the second is seen, so its coverage is too low.
UNREPEATABLE = {"compiled_with_a_collective": 0, "compiled_and_split": 3}
SOUND_WARNINGS = {
    "broadcast_in_place_of_an_average": {"local-sgd", "weights-changed"},
}
ODD = [f for f in vars(odd).values() if getattr(f, "__module__", None) == "odd"]


@pytest.mark.parametrize(("name", "says"), ALONE.items(), ids=ALONE)
def test_a_fault_in_one_process(tmp_path, name, says):
    script = getattr(faulty, name)
    assert_passed(report_of(tmp_path, script, False))
    assert re.match(says, first_failure(report_of(tmp_path, script, True)))


@pytest.mark.parametrize(("name", "says"), DOUBTFUL.items(), ids=DOUBTFUL)
def test_a_doubtful_script_gets_a_warning(tmp_path, name, says):
    assert not report_of(tmp_path, getattr(faulty, name), False).warnings
    report = report_of(tmp_path, getattr(faulty, name), True)
    assert_passed(report)
    assert report.survey.steps
    assert says in warning_ids(report)


def test_a_fault_fails_in_a_run_with_no_optimizer(tmp_path):
    assert report_of(tmp_path, faulty.cached_codes_with_no_optimizer, False).exit_code == 3
    failure = first_failure(report_of(tmp_path, faulty.cached_codes_with_no_optimizer, True))
    assert re.match("step 1, 0: y is .* times too small: a scale that decodes", failure)


def test_the_weights_of_an_optimizer_that_never_steps_are_not_judged(tmp_path):
    assert_passed(report_of(tmp_path, faulty.second_optimizer_never_steps, False))
    report = report_of(tmp_path, faulty.second_optimizer_never_steps, True)
    assert (report.exit_code, warning_ids(report)) == (3, {"idle-optimizer"})
    assert judged(report, "update") == {"0.weight", "0.bias"}
    assert (report.survey.coverage.trained.judged, report.survey.coverage.trained.total) == (2, 6)


def test_a_failure_can_be_allowed(tmp_path):
    report = report_of(tmp_path, faulty.one_gradient_twice, True, allow="gradient/0.b*")
    assert_passed(report)
    assert warning_ids(report) == {"allowed"}
    assert report.warnings[0].endswith(": gradient/0.bias")
    assert report_of(tmp_path, faulty.one_gradient_twice, True, allow="update/*").exit_code == 1


def _audit_all(results):
    for name in [*ON_RANKS, *UNREPEATABLE, "replicas_are_seeded_apart"]:
        for fault in (False, True):
            audit(results / f"{name}-{fault}", getattr(ranked, name), fault)


@pytest.fixture(scope="module")
def ranked_results(tmp_path_factory):
    results = tmp_path_factory.mktemp("ranked")
    on_ranks(2, _audit_all, results)
    return results


@pytest.mark.long
@pytest.mark.parametrize(("name", "says"), ON_RANKS.items(), ids=ON_RANKS)
def test_a_fault_between_ranks(ranked_results, name, says):
    sound, wrong = (read_reports(ranked_results / f"{name}-{f}/audit")[0] for f in (False, True))
    assert_passed(sound)
    assert warning_ids(sound) == SOUND_WARNINGS.get(name, set())
    assert re.match(says, first_failure(wrong))


@pytest.mark.long
def test_weights_that_may_be_replicas_are_not_judged(ranked_results):
    results = (ranked_results / f"replicas_are_seeded_apart-{f}/audit" for f in (False, True))
    sound, unreduced = (read_reports(folder)[0] for folder in results)
    assert_passed(sound)
    assert unreduced.exit_code == 3
    assert "seeded differently? If that is meant: --allow" in unreduced.survey.unseen[0]


@pytest.mark.long
@pytest.mark.parametrize("name", UNREPEATABLE)
def test_quantized_layers_that_cannot_be_run_again_are_not_green(ranked_results, name):
    results = (ranked_results / f"{name}-{is_quantized}/audit" for is_quantized in (False, True))
    plain, quantized = (read_reports(folder)[0] for folder in results)
    assert plain.exit_code == UNREPEATABLE[name], plain.cause or plain.cases[0].message
    assert quantized.exit_code == 3
    doubt = "its low-precision layers are not judged"
    assert [doubt in str(own.survey.unseen) for own in (plain, quantized)] == [False, True]


def test_updates_that_are_rounded_away_get_a_warning(tmp_path, capsys):
    assert not report_of(tmp_path, faulty.no_master_weights, False).warnings
    report = report_of(tmp_path, faulty.no_master_weights, True)
    assert_passed(report)
    assert report.survey.lost_updates > 0.9
    assert "most updates are rounded away" in "".join(capsys.readouterr())


def test_what_follows_from_a_failure_is_grouped_under_it(tmp_path):
    first, *others = (
        c for c in report_of(tmp_path, faulty.offload_loses_a_pass, True).cases if c.failed
    )
    assert [case.follows for case in others] == [first.id] * 5


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("script", ODD, ids=lambda script: script.__name__)
def test_an_odd_script_raises_no_alarm(tmp_path, script):
    assert_passed(report_of(tmp_path, script, steps=100))
