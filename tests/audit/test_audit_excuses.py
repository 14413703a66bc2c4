"""Each way in which an audit lets something pass, beside a real fault with the same condition."""

import re

import pytest
import torch
import torch.nn.functional as F
from audits import assert_passed, first_failure, judged, report_of, warning_ids
from parts import Fp8Linear, batches, encode, loss_of, mlp, train
from torch import nn
from torch.optim import SGD, AdamW


def misread(grad):
    """As from a bucket, at the wrong offset."""
    grad.copy_(grad.flatten().roll(77).view_as(grad))


# What a script may do to a gradient, and how the report describes that.
CHANGES = {
    "some elements are set to zero": lambda p: p.grad[len(p) // 2 :].zero_(),
    "it is clipped by value": lambda p: p.grad.clamp_(-p.grad.std(), p.grad.std()),
    "only its signs are kept": lambda p: p.grad.sign_(),
    "weight decay of 0.1 is added": lambda p: p.grad.add_(p.detach(), alpha=0.1),
    "an L1 penalty of 0.01 is added": lambda p: p.grad.add_(p.detach().sign(), alpha=0.01),
    "each row is centred": lambda p: p.grad.sub_(p.grad.mean(1, keepdim=True)),
    "it is scaled to a norm of 1": lambda p: p.grad.div_(p.grad.norm()),
}


def changing(*changes):
    model = mlp()

    def before_step():
        for change in changes:
            change(model[0].weight)
            change(model[2].weight)

    train(model, SGD(model.parameters(), 0.01), before_step=before_step)


@pytest.mark.parametrize("text", CHANGES)
def test_a_change_is_described_and_hides_no_wrong_gradient(tmp_path, text):
    report = report_of(tmp_path, changing, CHANGES[text])
    assert_passed(report)
    assert [change.partition(": ")[2] for change in report.survey.changes] == [text]
    report = report_of(tmp_path, changing, lambda p: misread(p.grad), CHANGES[text])
    assert report.exit_code
    assert not {"0.weight", "2.weight"} & judged(report, "gradient")


def clipping_all(by_hand, factor):
    """Clipping leaves the rest with a norm of nearly 1, since `small` adds little."""
    model = nn.Sequential(mlp(), small := nn.Linear(32, 32))
    optimizer = SGD(model.parameters(), 0.01)
    for batch in batches(3):
        (100 * loss_of(model[0], batch) + 0.1 * loss_of(small, batch)).backward()
        for weight in small.parameters():
            weight.grad *= factor
        if by_hand:
            norm = torch.stack([weight.grad.norm() for weight in model.parameters()]).norm()
            for weight in model.parameters():
                weight.grad /= norm
        else:
            nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("by_hand", [False, True])
def test_clipping_all_weights_to_a_norm_hides_no_factor_on_a_few(tmp_path, by_hand):
    assert_passed(report_of(tmp_path, clipping_all, by_hand, 1))
    assert re.match(
        r"step 1, 1\.\w+: beside", first_failure(report_of(tmp_path, clipping_all, by_hand, 2))
    )


def test_weight_decay_does_not_stand_in_for_the_gradient(tmp_path):
    report = report_of(tmp_path, changing, lambda p: p.grad.copy_(0.1 * p.detach()))
    assert "unrelated" in first_failure(report)


def test_noise_is_not_judged_until_the_offered_option_allows_it(tmp_path):
    noise = lambda p: p.grad.add_(torch.randn_like(p))  # noqa: E731
    report = report_of(tmp_path, changing, noise)
    assert report.exit_code == 3
    offered = report.survey.unseen[0].partition("If that is meant: ")[2].split()[1::2]
    assert sorted(offered) == ["gradient/0.weight", "gradient/2.weight"]
    assert_passed(report_of(tmp_path, changing, noise, allow=offered))


@pytest.mark.parametrize("unrelated", [lambda p: torch.randn_like(p), lambda p: p.T @ p])
def test_an_unrelated_operator_excuses_nothing(tmp_path, unrelated):
    report = report_of(tmp_path, changing, lambda p: misread(p.grad), unrelated)
    assert "unrelated" in first_failure(report)


def test_one_dropped_gradient_gets_a_warning_and_the_wrong_sign_fails(tmp_path):
    report = report_of(tmp_path, changing, lambda p: p.grad.zero_())
    assert_passed(report)
    assert "dropped-gradient" in warning_ids(report)
    model = mlp()
    flip = lambda: [p.grad.neg_() for p in model.parameters()]  # noqa: E731
    report = report_of(tmp_path, lambda: train(model, SGD(model.parameters()), before_step=flip))
    assert "opposite sign" in first_failure(report)


def two_passes(model, target, inputs, signs, fault):
    """With the fault, `target` keeps only what the first pass made."""
    optimizer = SGD(model.parameters(), 0.01)
    for _ in range(3):
        (signs[0] * model(inputs[0]).sum()).backward()
        first = target.grad.clone()
        (signs[1] * model(inputs[1]).sum()).backward()
        if fault:
            target.grad = first
        optimizer.step()
        optimizer.zero_grad()


def test_a_lost_pass_is_not_taken_for_a_mask(tmp_path):
    model = nn.Sequential(nn.Embedding(16, 32), nn.Tanh(), nn.Linear(32, 32))
    script = two_passes, model, model[0].weight, torch.arange(16).view(8, 2).T, (1, 1)
    assert_passed(report_of(tmp_path, *script, False))
    assert "backward pass 2 of 2" in first_failure(report_of(tmp_path, *script, True))


def test_terms_that_cancel_are_judged(tmp_path):
    model = mlp()[:3]
    script = two_passes, model, model[2].bias, batches(1)[0], (1, -1)
    assert_passed(report_of(tmp_path, *script, False))
    assert "backward pass 2 of 2" in first_failure(report_of(tmp_path, *script, True))


@pytest.mark.parametrize("trials", [3, 40])
@pytest.mark.parametrize("fault", [False, True])
def test_trial_passes_do_not_use_up_the_audit(tmp_path, trials, fault):
    def script():
        model = mlp()
        for batch in batches(trials, 5):
            loss_of(model, batch).backward()
        model.zero_grad()
        spoil = (lambda: misread(model[0].weight.grad)) if fault else None
        train(model, AdamW(model.parameters()), before_step=spoil)

    report = report_of(tmp_path, script)
    assert report.survey.steps == [1, 2, 3]
    if fault:
        assert first_failure(report).startswith("step 1, 0.weight: the gradient is unrelated")
    else:
        assert_passed(report)


def test_two_optimizers_hide_no_wrong_gradient(tmp_path):
    def script():
        model = mlp()
        body, head = AdamW(model[:3].parameters()), AdamW(model[2:].parameters())
        before = lambda: (misread(model[2].weight.grad), head.step())  # noqa: E731
        train(model, body, before_step=before, after_step=head.zero_grad)

    assert "2.weight: the gradient is unrelated" in first_failure(report_of(tmp_path, script))


BESIDE_THE_PRODUCT = {
    "a logged mean": lambda layer, x, y: (x.abs().mean(), y)[1],
    "a ReLU": lambda layer, x, y: F.relu(y),
    "a GELU": lambda layer, x, y: F.gelu(y),
}


@pytest.mark.parametrize("name", BESIDE_THE_PRODUCT)
def test_other_work_in_a_layer_hides_no_wrong_scale(tmp_path, name):
    def script(gain):
        class Layer(Fp8Linear):
            def weight_codes(self):
                codes, scale = encode(self.weight.detach())
                return codes, scale / gain

            def forward(self, x):
                return BESIDE_THE_PRODUCT[name](self, x, super().forward(x))

        model = mlp(Layer)
        train(model, AdamW(model.parameters()))

    assert_passed(report_of(tmp_path, script, 1))
    assert first_failure(report_of(tmp_path, script, 2)).startswith("step 1, 0: y is")


class StochasticAdamW(AdamW):
    """It steps a float32 copy, and rounds that to bf16 at random."""

    gain = 1

    @torch.no_grad()
    def step(self):
        group = self.param_groups[0]
        for p in group["params"]:
            state = self.state[p]
            count = state["step"] = state.get("step", torch.tensor(0.0)) + 1
            m, v = (state.setdefault(k, torch.zeros(p.shape)) for k in ("exp_avg", "exp_avg_sq"))
            m.lerp_(p.grad.float(), 0.1)
            v.lerp_(p.grad.float() ** 2, 0.001)
            update = m / (1 - 0.9**count) / ((v / (1 - 0.999**count)).sqrt() + group["eps"])
            bits = (p.float() - self.gain * group["lr"] * update).view(torch.int32)
            p.copy_(((bits + torch.randint_like(bits, 1 << 16)) & -(1 << 16)).view(torch.float32))


@pytest.mark.parametrize("gain", [1, 2])
def test_stochastic_rounding_passes_and_a_step_that_is_too_long_does_not(tmp_path, gain):
    model = mlp().bfloat16()
    optimizer = StochasticAdamW(model.parameters(), 3e-3, weight_decay=0)
    optimizer.gain = gain
    report = report_of(tmp_path, train, model, optimizer, 12, steps=12)
    assert ("0.weight" in judged(report, "update"), report.exit_code == 0) == (gain == 1,) * 2
