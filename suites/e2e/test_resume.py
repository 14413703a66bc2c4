"""A run that resumes from a checkpoint continues as if it had never stopped."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from runs import check_gap

from bitproof.backends import Unsupported
from bitproof.judge.check import Mismatch
from bitproof.recipes import DelayedScaling
from bitproof.train.output.folder import STAGING
from bitproof.train.output.state import STATE, checkpoints


def send(process, number):
    """Sends a signal to the launcher and its ranks."""
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    for pid in (*map(int, children), process.pid):
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def killed_while_saving(process, folder, after):
    """Kills the run in the middle of a save, once it has a checkpoint of step `after` or later.

    Returns False if the run ends first.
    """

    def half_way():
        with suppress(OSError):  # the trainer may rename a folder while it is being listed
            steps = [int(f.name.removeprefix("checkpoint-")) for f in checkpoints(folder)]
            staged = [f for f in folder.glob(f"{STAGING}*") if not (f / STATE).exists()]
            begun = any(any(f.iterdir()) for f in staged)
            return begun and max(steps, default=0) >= after
        return False

    while process.is_alive():
        if half_way():
            send(process, signal.SIGSTOP)
            time.sleep(0.05)
            if half_way():
                send(process, signal.SIGKILL)
                process.join()
                return True
            send(process, signal.SIGCONT)
        time.sleep(0.002)
    return False


@pytest.mark.shallow
@pytest.mark.under("delayed")  # the only recipe with a state to restore
def test_resume_after_kill(check, trainings, recipe):
    """A run that is killed during a save, and resumed, ends with the bits of an unbroken run."""
    if trainings.common["device"] != "cpu" and not trainings.common["deterministic"]:
        raise Unsupported("with `deterministic: false`, two runs on a GPU need not have equal bits")
    unbroken = trainings.main(recipe)
    name = f"{recipe.name}-killed"
    flags = trainings.low_precision(recipe) | {
        "save_steps": max(trainings.steps // 10, 1),
        "save_total_limit": 0,
        "auto_resume_from_checkpoints": True,
    }
    if trainings.config.fsdp_config:
        flags["fsdp_config.state_dict_type"] = "FULL_STATE_DICT"
    process = trainings.start(name, **flags)
    if not killed_while_saving(process, trainings.scratch / name, max(trainings.steps // 2, 1)):
        raise Mismatch(f"the run ended before a save was seen: {trainings.output(name)[-2000:]}")
    run = trainings.train(name, **flags)
    check.notes["resumed from step"] = str(run.summary.resumed_from)
    if not run.summary.resumed_from:
        raise Mismatch("the run started again, and did not resume")
    check.same_bits("losses after resuming", np.array(run.losses), np.array(unbroken.losses))
    weights = run.weights()
    for key, want in unbroken.weights().items():
        check.same_bits("weights after resuming", weights[key], want)


def test_resume_on_other_ranks(check, trainings, recipe):
    """A checkpoint of several ranks resumes on one, which accumulates all their micro batches."""
    unbroken = trainings.main(recipe)
    alone = trainings.on_one_rank()
    every = trainings.common["save_steps"]
    start = (trainings.steps - 1) // every * every or trainings.steps
    run = trainings.train(
        f"{recipe.name}-resharded",
        **trainings.low_precision(recipe),
        **alone,
        resume_from_checkpoint=unbroken.file(f"checkpoint-{start}"),
    )
    got, want = (np.array(r.losses[start:]) for r in (run, unbroken))
    # The first loss has the same bits, except that delayed scales change with each micro batch,
    # and that a sum of more than two terms depends on their order.
    if alone["gradient_accumulation_steps"] <= 2 and not isinstance(recipe.input, DelayedScaling):
        check.same_bits("first loss on one rank", got[:1], want[:1])
    check_gap(check, recipe, "the unbroken run's loss", got, want)
