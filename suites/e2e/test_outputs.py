"""A run's output files exist and load with stock tools, and its loss falls."""

import numpy as np
import pytest
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from bitproof.backends import Unsupported
from bitproof.errors import brief
from bitproof.judge.check import Mismatch
from bitproof.train.output.state import STATE

MIN_STEPS = 20


@pytest.mark.experts
def test_outputs(check, trainings, recipe):
    run = trainings.main(recipe)
    trust = trainings.config.trust_remote_code
    try:
        transformers.AutoTokenizer.from_pretrained(run.folder, trust_remote_code=trust)
        model, info = transformers.AutoModelForCausalLM.from_pretrained(
            run.folder, output_loading_info=True, trust_remote_code=trust
        )
    except (OSError, ValueError, RuntimeError) as error:
        raise Mismatch(f"the saved model does not load: {brief(error)}") from None
    odd = sorted({*info["missing_keys"], *info["unexpected_keys"]})
    check.at_most("missing or unexpected weights", len(odd), 0, ", ".join(odd[:3]))
    check.at_most("weights not finite", sum(not p.isfinite().all() for p in model.parameters()), 0)
    run.file(f"checkpoint-{trainings.steps}/{STATE}")
    events = EventAccumulator(str(run.file("runs/*/events.out.tfevents.*"))).Reload()
    for tag in ("train/loss", "train/grad_norm", "train/learning_rate", "train/train_loss"):
        if tag not in events.Tags()["scalars"]:
            raise Mismatch(f"the TensorBoard events have no {tag}")
    logged = np.float32([events.Scalars("train/train_loss")[-1].value])
    check.same_bits("train/train_loss", logged, np.float32([np.mean(run.losses)]))


@pytest.mark.experts
def test_loss_falls(check, trainings, recipe):
    """The loss falls from the first third of the steps to the last, and on the validation rows."""
    run = trainings.main(recipe)
    check.curve(f"loss: {recipe.name}", run.losses)
    if trainings.steps < MIN_STEPS:
        raise Unsupported(f"under {MIN_STEPS} steps, a fall cannot be told from noise")
    third = trainings.steps // 3
    pairs = {"training": (np.mean(run.losses[:third]), np.mean(run.losses[-third:]))}
    if held_out := run.summary.eval_loss:
        pairs["validation"] = held_out[0], held_out[trainings.steps]
    for name, (before, after) in pairs.items():
        check.at_most(f"{name} loss", after, np.nextafter(before, 0), "The loss did not fall")
