"""What code written for Lightning's XLAFSDPStrategy relies on. torch-xla is a mock here."""

import sys
from unittest.mock import Mock

import mock_xla
import pytest
import torch
from torch import nn

from bitproof.parallel.xla import launch
from bitproof.parallel.xla_fsdp import (
    XLAAccelerator,
    XLAFSDPStrategy,
    XLAPrecision,
    _activation_checkpointing_auto_wrapper,
    _XLAFSDPBackwardSyncControl,
)


@pytest.fixture(autouse=True)
def xla(monkeypatch, tmp_path):
    return mock_xla.install(monkeypatch, tmp_path)


def test_an_optimizer_must_hold_shards():
    every_device = XLAAccelerator.get_parallel_devices(XLAAccelerator.auto_device_count())
    strategy = XLAFSDPStrategy(accelerator=XLAAccelerator(), parallel_devices=every_device)
    assert strategy.num_processes == 4
    layer = nn.Linear(3, 5)
    optimizer = torch.optim.SGD(layer.parameters())
    with pytest.raises(ValueError, match="does not seem to reference any XLAFSDP parameter"):
        strategy.setup_optimizer(optimizer)
    layer.weight._is_sharded = True
    assert strategy.setup_optimizer(optimizer) is optimizer


@pytest.mark.parametrize("enabled", [True, False])
def test_only_a_wrapped_model_can_hold_back_its_gradients(enabled):
    control = XLAFSDPStrategy()._backward_sync_control
    assert type(control) is _XLAFSDPBackwardSyncControl
    with pytest.raises(TypeError, match="is wrapped in `XlaFullyShardedDataParallel`"):
        control.no_backward_sync(nn.Linear(3, 5), True)
    model = mock_xla.Wrapper(nn.Linear(3, 5))
    with control.no_backward_sync(model, enabled):
        assert model.no_sync.return_value.__enter__.call_count == enabled


def test_clipping_by_value_is_refused():
    with pytest.raises(NotImplementedError, match="does not support to clip gradients by value"):
        XLAFSDPStrategy().clip_gradients_value(nn.Linear(3, 5), None, 0.5)


def test_the_cluster_is_asked_for_ranks_only_after_launch():
    strategy = XLAFSDPStrategy()
    answers = {"global_rank": 5, "local_rank": 2, "node_rank": 1, "world_size": 6}
    cluster = Mock(**{f"{name}.return_value": n for name, n in answers.items()})
    strategy.cluster_environment = cluster
    assert [getattr(strategy, name) for name in answers] == [0, 0, 0, 1]
    assert not cluster.method_calls  # asking would start the runtime, and no launch could follow
    strategy._launched = True
    assert {name: getattr(strategy, name) for name in answers} == answers


def test_policies_and_precision_become_arguments_of_fsdp(xla):
    plain = XLAFSDPStrategy(reshard_after_forward=False)._parse_fsdp_kwargs()
    assert plain == {"reshard_after_forward": False, "compute_dtype": torch.float32}
    strategy = XLAFSDPStrategy(
        auto_wrap_policy={nn.Linear},
        activation_checkpointing_policy={nn.GELU},
        precision=XLAPrecision("bf16-true"),
    )
    arguments = strategy._parse_fsdp_kwargs()
    assert arguments == strategy._parse_fsdp_kwargs()
    assert arguments.pop("compute_dtype") is torch.bfloat16
    policy = arguments.pop("auto_wrap_policy")
    assert policy.func is xla.distributed.fsdp.wrap.transformer_auto_wrap_policy
    assert policy.keywords == {"transformer_layer_cls": {nn.Linear}}
    (wrapper,) = arguments.values()
    assert wrapper.func is _activation_checkpointing_auto_wrapper
    assert wrapper(nn.GELU()).module is xla.distributed.fsdp.checkpoint_module.return_value
    assert type(wrapper(nn.ReLU()).module) is nn.ReLU


def test_a_checkpointing_policy_is_a_set_and_excludes_a_wrapper():
    both = XLAFSDPStrategy(activation_checkpointing_policy={nn.GELU}, auto_wrapper_callable=id)
    with pytest.raises(ValueError, match="cannot set both"):
        both._parse_fsdp_kwargs()
    with pytest.raises(TypeError, match="must be a set"):
        XLAFSDPStrategy(activation_checkpointing_policy="GELU")._parse_fsdp_kwargs()


@pytest.mark.parametrize("given", [4, "4", [0, 1, 2, 3], "0, 1,2,3"])
def test_the_accelerator_names_each_device(given):
    assert XLAAccelerator.get_parallel_devices(given) == [torch.device("xla", i) for i in range(4)]


@pytest.mark.parametrize("given", [0, 1, 8, -1, [1], [], "all", "", None])
def test_the_accelerator_refuses_devices_that_a_launch_would_not_use(given):
    with pytest.raises(ValueError, match="uses all 4 XLA devices"):
        XLAAccelerator.parse_devices(given)


def test_the_accelerator_is_unavailable_without_torch_xla(monkeypatch):
    assert XLAAccelerator.is_available()
    monkeypatch.setitem(sys.modules, "torch_xla._internal", None)
    assert (XLAAccelerator.is_available(), XLAAccelerator.auto_device_count()) == (False, 0)


def test_every_rank_refuses_a_value_whose_size_overflows(xla, monkeypatch):
    xla.runtime.world_size.return_value = 2
    monkeypatch.setattr(launch, "_TOO_LARGE", 10_000)
    monkeypatch.setattr(launch, "_gather", lambda x: torch.stack([x, x]))
    assert launch.exchange("small") == ["small"] * 2
    with pytest.raises(ValueError, match="2 GiB or more"):
        launch.exchange("x" * 20_000)
