"""A run that is cut off loses nothing."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from runs import check_gap

from bitproof.judge.check import Mismatch
from bitproof.recipes import DelayedScaling
from bitproof.train.state import STATE


def send(process, number):
    """To the launcher and its ranks."""
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    for pid in (*map(int, children), process.pid):
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def killed_while_saving(process, folder, after):
    """Once there is a checkpoint of step `after` or later, and another is half written."""

    def half_way():
        with suppress(OSError):  # the folder is renamed as we look
            folders = [f for f in folder.iterdir() if f.is_dir() and f.name != "runs"]
            whole = [f for f in folders if (f / STATE).exists()]
            steps = [int(f.name[11:]) for f in whole if f.name.startswith("checkpoint-")]
            begun = any(any(f.iterdir()) for f in folders if f not in whole)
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


@pytest.mark.also("delayed")
def test_resume_after_kill(check, trainings, recipe):
    """Killed inside a save in the second half, it ends with the bits of an unbroken run."""
    unbroken, name = trainings.main(recipe)[0], f"{recipe.name}-killed"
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
    """One rank accumulates the micro batches of all, so its first loss is the very same."""
    unbroken, config, ranks = trainings.main(recipe)[0], trainings.config, trainings.ranks
    every = trainings.common["save_steps"]
    start = (trainings.steps - 1) // every * every or trainings.steps
    run = trainings.train(
        f"{recipe.name}-resharded",
        **trainings.low_precision(recipe),
        num_processes=1,
        gradient_accumulation_steps=ranks * config.gradient_accumulation_steps,
        resume_from_checkpoint=unbroken.file(f"checkpoint-{start}"),
    )
    got, want = (np.array(r.losses[start:]) for r in (run, unbroken))
    # Delayed scales move with each micro batch, and a sum of more than two depends on its order.
    if ranks * config.gradient_accumulation_steps <= 2 and not isinstance(
        recipe.input, DelayedScaling
    ):
        check.same_bits("first loss on one rank", got[:1], want[:1])
    check_gap(check, recipe, "the unbroken run's loss", got, want)
