"""The strategy before launch: how it reads its arguments, and what it refuses."""

import pytest
import torch
from models import Block, build

from bitproof.errors import brief


def equal(check, name, got, want):
    check.at_most(name, got != want, 0, f"It is {got!r}, and not {want!r}")


def test_fsdp_arguments(check, strategy):
    policies = {"auto_wrap_policy": {Block}, "activation_checkpointing_policy": {Block}}
    instance = strategy(**policies, precision="bf16-true", flatten_parameters=True)
    first, second = instance._parse_fsdp_kwargs(), instance._parse_fsdp_kwargs()
    names = {"auto_wrap_policy", "auto_wrapper_callable", "compute_dtype", "flatten_parameters"}
    equal(check, "arguments", set(first), names)
    equal(check, "arguments, read again", second, first)
    equal(check, "compute_dtype of bf16-true", first["compute_dtype"], torch.bfloat16)
    equal(
        check,
        "arguments by default",
        strategy()._parse_fsdp_kwargs(),
        {"compute_dtype": torch.float32},
    )
    wraps = [first["auto_wrap_policy"](m, recurse=False, unwrapped_params=1) for m in build()]
    equal(check, "layers that are wrapped", wraps, [True, True, False])


def test_ranks_before_launch(check, strategy):
    instance = strategy()
    ranks = instance.global_rank, instance.local_rank, instance.node_rank, instance.world_size
    equal(check, "ranks and world size", ranks, (0, 0, 0, 1))


# For each misuse: the exception, a part of its message, and the misuse, given the strategy class.
REFUSALS = {
    "two_wrappers": (
        ValueError,
        "cannot set both",
        lambda new: new(
            activation_checkpointing_policy={Block}, auto_wrapper_callable=print
        )._parse_fsdp_kwargs(),
    ),
    "policy_no_set": (
        TypeError,
        "must be a set",
        lambda new: new(activation_checkpointing_policy=[Block])._parse_fsdp_kwargs(),
    ),
    "no_sync_unwrapped": (TypeError, "wrapped", lambda new: new().no_backward_sync(build())),
    "clip_by_value": (
        NotImplementedError,
        "by value",
        lambda new: new().clip_gradients_value(build(), None, 1.0),
    ),
}


@pytest.mark.parametrize("misuse", REFUSALS)
def test_refusal(check, strategy, misuse):
    kind, words, attempt = REFUSALS[misuse]
    raised = None
    try:
        attempt(strategy)
    except Exception as error:
        raised = error
    wrong = not (isinstance(raised, kind) and words in str(raised))
    got = brief(raised) if raised else "nothing"
    check.at_most("refusal", wrong, 0, f"Expected a {kind.__name__} with {words!r}, got {got}")
