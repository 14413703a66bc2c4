"""The number of steps, the learning rates, and when to evaluate and save, as axolotl has them."""

import numpy as np
import pytest

from bitproof.train.config.migration import from_version_1
from bitproof.train.config.schema import Config
from bitproof.train.data.batches import Batches
from bitproof.train.data.samples import Samples
from bitproof.train.schedule import Schedule


def batches(count, *, version_1=False, **keys):
    """Each of the samples fills a row."""
    config = Config(base_model="m", learning_rate=1, sequence_len=2, **keys)
    tokens = np.ones(2 * count, np.int32)
    samples = Samples(tokens, tokens > 0, 2 * np.arange(count), np.full(count, 2))
    return Batches(samples, from_version_1(config) if version_1 else config, 0, 1, training=True)


def schedule(count, **keys):
    rows = batches(count, **keys)
    return Schedule(rows.config, rows.steps_per_epoch, last_step_share=rows.last_step_share)


@pytest.mark.parametrize(
    ("keys", "total", "before"),
    [
        ({"num_epochs": 3}, 31, 33),
        ({"num_epochs": 0.25, "sample_packing": True}, 2, 3),
        ({"num_epochs": 3, "sample_packing": True}, 30, 30),
    ],
)
def test_only_the_whole_run_is_rounded(keys, total, before):
    assert schedule(1001, micro_batch_size=100, **keys).total == total
    assert schedule(1001, micro_batch_size=100, version_1=True, **keys).total == before


def test_a_constant_tail_needs_a_lowest_rate():
    def rates(**keys):
        plan = schedule(100, warmup_steps=0, **keys)
        return [plan.learning_rate(step) for step in range(1, 101)]

    assert rates(cosine_constant_lr_ratio=0.5) == rates()
    assert set(rates(cosine_constant_lr_ratio=0.5, cosine_min_lr_ratio=0.1)[50:]) == {0.1}
    assert set(rates(cosine_constant_lr_ratio=0.5, version_1=True)[50:]) == {0}


@pytest.mark.parametrize(
    ("keys", "due"),
    [
        ({}, [25, 50, 75, 100]),
        ({"num_epochs": 2}, [*range(13, 100, 13), 100]),
        ({"version_1": 1}, [100]),
    ],
)
def test_times_per_epoch_are_shares_of_the_run(keys, due):
    plan = schedule(1000, max_steps=100, evals_per_epoch=4, saves_per_epoch=4, **keys)
    assert [step for step in range(1, 101) if plan.saves(step)] == due
    assert [step for step in range(1, 101) if plan.evaluates(step)] == due


@pytest.mark.parametrize(
    ("keys", "warmup", "before"),
    [({"max_steps": 50}, 5, 5), ({"max_steps": 1000}, 10, 100), ({"warmup_steps": 0}, 0, 10)],
)
def test_the_warm_up_is_a_share_of_the_epochs_or_of_max_steps_if_that_is_less(keys, warmup, before):
    assert schedule(100, warmup_ratio=0.1, **keys).warmup == warmup
    assert schedule(100, warmup_ratio=0.1, version_1=True, **keys).warmup == before


def test_only_a_curriculum_keeps_the_rows_in_order():
    keys = {"sample_packing": True, "sample_packing_sequentially": True}
    in_order = list(range(20))
    assert batches(20, **keys).order(0) != in_order
    assert batches(20, curriculum_sampling=True, **keys).order(0) == in_order
    assert batches(20, version_1=True, **keys).order(0) == in_order


def test_rows_are_padded_to_a_multiple():
    assert batches(1, pad_to_multiple_of=24).collate([[0]]).input_ids.shape == (1, 24)
