"""An audit is green only if it has judged the run: coverage, NaN and infinities, warnings."""

import re

import faulty
import pytest
import torch
from audits import assert_passed, audit, first_failure, report_of, warning_ids
from helpers import read_reports
from parts import batches, loss_of, mlp, train
from torch import nn
from torch.optim import SGD, AdamW

import bitproof
from bitproof.errors import BadInput


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def with_module(function):
    model = mlp()
    model.insert(2, Apply(function))
    train(model, AdamW(model.parameters()))


def attend(x, diagonal):
    hidden = torch.ones(len(x), len(x), dtype=torch.bool).triu(diagonal)
    return (x @ x.T).masked_fill(hidden, -torch.inf).softmax(-1) @ x


def test_the_first_module_that_gives_nan_is_named(tmp_path):
    assert_passed(report_of(tmp_path, with_module, lambda x: attend(x, 1)))
    report = report_of(tmp_path, with_module, lambda x: attend(x, 0))
    assert first_failure(report).startswith("step 1, 2: its forward pass is the first to give NaN")
    assert all(case.follows for case in report.cases[1:] if case.failed)


def test_so_is_one_whose_backward_pass_does(tmp_path):
    report = report_of(tmp_path, with_module, lambda x: x + (x * 0).sqrt())
    assert first_failure(report).startswith("step 1, 2: its backward pass is the first to give")


def under_a_scaler(bad_steps, skips):
    model = mlp()
    optimizer, scaler = AdamW(model.parameters()), torch.amp.GradScaler("cpu")
    for step, batch in enumerate(batches(6)):
        scaler.scale(loss_of(model, batch) * (torch.nan if step in bad_steps else 1)).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer) if skips else optimizer.step()
        scaler.update()
        optimizer.zero_grad()


def test_a_loss_scaler_excuses_only_the_steps_that_it_skips(tmp_path):
    assert_passed(report_of(tmp_path, under_a_scaler, {1}, True))
    failure = first_failure(report_of(tmp_path, under_a_scaler, {1}, False))
    assert "No loss scaler skips that step" in failure
    report = report_of(tmp_path, under_a_scaler, range(6), True)
    assert report.exit_code == 3
    assert "does a loss scaler skip every step?" in report.cause


def test_a_run_with_no_optimizer_step_is_not_green(tmp_path):
    report = report_of(tmp_path, lambda: loss_of(mlp(), batches(1)[0]).backward(), fail_under=0)
    assert report.counts()["passed"]
    assert report.exit_code == 3


def standing_still():
    model = mlp()
    train(model, AdamW(model.parameters(), 0))


def test_a_warning_fails_under_strict_unless_it_is_allowed(tmp_path):
    report = report_of(tmp_path, standing_still)
    assert (report.exit_code, warning_ids(report)) == (0, {"weights-never-move"})
    report = report_of(tmp_path, standing_still, strict=True)
    assert [case.id for case in report.cases if case.failed] == ["warning/weights-never-move"]
    assert_passed(report_of(tmp_path, standing_still, strict=True, allow="weights-never-move"))
    assert report_of(tmp_path, standing_still, strict=True, allow="no-gradient").exit_code == 1


def head_by_hand():
    model = mlp()

    def step_head():
        for p in model[3].parameters():
            p.data -= 0.1 * p.grad
            p.grad = None

    train(model, SGD(model[:3].parameters(), 0.1), after_step=step_head)


def test_the_floor_moves_and_what_was_not_judged_is_a_skipped_case(tmp_path, capsys):
    audit(tmp_path, head_by_hand)
    report, junit = read_reports(tmp_path / "audit")
    assert report.exit_code == 3
    skipped = {case.id for case in report.cases if case.verdict == "skipped"}
    assert skipped == {"gradient/3.weight", "gradient/3.bias"}
    assert sum(case.is_skipped for case in junit) == 2
    last_line = capsys.readouterr().out.splitlines()[-1]
    assert re.match("NOT JUDGED .* Coverage: 66.6% of 6 trained weights", last_line)
    assert report_of(tmp_path, head_by_hand, fail_under=66).exit_code == 0
    assert report_of(tmp_path, head_by_hand, fail_under=67).exit_code == 3
    assert report_of(tmp_path, faulty.untied, True, fail_under=0).exit_code == 1


def test_one_unexplained_gradient_among_many_is_not_green(tmp_path):
    def script():
        model = nn.Sequential(*(mlp(seed=seed) for seed in range(6)))
        spoil = lambda: model[2][0].bias.grad.mul_(1000)  # noqa: E731
        train(model, SGD(model.parameters(), 1e-4), before_step=spoil)

    report = report_of(tmp_path, script)
    assert report.survey.coverage.trained.percent > 95
    assert report.exit_code == 3
    assert report.cause.endswith("--allow gradient/2.0.bias")
    assert report_of(tmp_path, script, fail_under=90).exit_code == 0


@pytest.mark.parametrize("floor", [-1, 101, float("nan")])
def test_a_floor_that_is_no_percentage_is_refused(tmp_path, floor):
    with pytest.raises(BadInput, match="percentage"), bitproof.audited(tmp_path, fail_under=floor):
        pass


def test_a_run_whose_gemms_are_all_hidden_is_not_green(tmp_path):
    class Hidden(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, a, b):
            ctx.saved = x, a, b = [t.detach().numpy() for t in (x, a, b)]
            return torch.from_numpy(x @ a @ b)

        @staticmethod
        def backward(ctx, dy):
            (x, a, b), dy = ctx.saved, dy.numpy()
            return None, torch.from_numpy(x.T @ dy @ b.T), torch.from_numpy((x @ a).T @ dy)

    model = Apply(lambda x: Hidden.apply(x, model.a, model.b))
    model.a, model.b = (nn.Parameter(torch.randn(32, 32) / 6) for _ in "ab")
    report = report_of(tmp_path, train, model, AdamW(model.parameters()))
    assert report.exit_code == 3
    assert report.cause.startswith("only 0% of 2 weights of linear layers")


def test_the_report_says_where_the_layout_came_from(tmp_path):
    assert report_of(tmp_path, faulty.untied, False).survey.layout == ["inferred from the run"]
    layout = report_of(tmp_path, faulty.flat_master_not_copied, False).survey.layout
    assert "master weights inferred from their values" in layout
