"""A quantized all-gather is right on the inputs of public bugs, and on any split of any spec."""

import random

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch.distributed.tensor import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import bitproof
from bitproof.formats import E4M3
from bitproof.parallel import all_gather_quantized
from bitproof.parallel.gather import QuantizedShard, Split
from bitproof.parallel.traffic import Traffic
from bitproof.quant.elements import decode
from bitproof.quant.ops import flatten
from bitproof.recipes import RECIPES, FloatScaling, MXScaling, NVFP4Scaling, as_spec, is_stochastic


def same(got, want):
    pairs = zip(flatten(got), flatten(want), strict=True)
    return got.shape == want.shape and all(torch.equal(a, b) for a, b in pairs)


def constant_shards(values, rows, columns, spec, group=None, **options):
    group = group or dist.group.WORLD
    whole = torch.tensor(values).repeat_interleave(rows)[:, None].repeat(1, columns)
    return all_gather_quantized(whole.chunk(2)[group.rank()], spec, group, **options), whole


def _two_ranks():
    """The F numbers are those of the planted faults in docs/faults.md."""
    q, whole = constant_shards([1.0, 8.0], 16, 32, "current")  # F15
    assert 1 / q.scales["scale_inv"].item() == pytest.approx(56)
    assert torch.allclose(q.dequantize(), whole)

    for values in ([torch.nan, 2.0], [2.0, torch.nan]):  # F17
        q, _ = constant_shards(values, 16, 32, FloatScaling(convention="torchao"))
        assert q.scales["scale"].isnan().all()
        # Under this recipe the amax skips a NaN, and the codes keep it.
        q, whole = constant_shards(values, 16, 32, "current")
        assert torch.equal(decode(q.codes, E4M3).isnan(), whole.isnan())

    q, whole = constant_shards([1.0, 16.0], 32, 64, "mxfp8")  # F18
    assert q.scales["scale_e8m0"].tolist() == [[119, 119]] * 32 + [[123, 123]] * 32
    assert torch.equal(q.dequantize(), whole)

    q, whole = constant_shards([1.0, 16.0], 48, 32, "mxfp8", columnwise=True)  # F20
    assert q.scales["scale_e8m0"].tolist() == [[119, 123, 123]] * 32
    assert same(q, bitproof.quantize(whole, "mxfp8", columnwise=True))

    with pytest.raises(ValueError, match=r"shards of \[24, 24\] rows cut a block"):
        constant_shards([1.0, 2.0], 24, 32, "nvfp4", columnwise=True)
    with pytest.raises(ValueError, match=r"shards of \[3, 3\] rows cut a byte"):
        constant_shards([1.0, 2.0], 3, 32, MXScaling(format="e2m1"), columnwise=True)


def test_two_ranks_agree_on_scales_and_keep_nan():
    on_ranks(2, _two_ranks)


def _tensor_axis():
    group = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")).get_group("tp")
    q, whole = constant_shards([1.0, 8.0], 16, 32, "current", group)
    return q.scales["scale_inv"].item() * 448, same(q, bitproof.quantize(whole, "current"))


def test_the_amax_is_shared_along_the_axis_that_splits_the_tensor():
    assert on_ranks(4, _tensor_axis) == [(pytest.approx(8), True)] * 4


def _uneven():
    sizes = []
    for rows in (64, 2):
        whole = torch.randn(rows, 16)
        split = Split.chunks(rows, dist.group.WORLD)
        shard = QuantizedShard(
            whole.split(split.rows)[dist.get_rank()], as_spec("current"), False, split
        )
        assert same(shard.gather(), bitproof.quantize(whole, "current"))
        sizes.append(len(shard.payload))
    return sizes


def test_uneven_and_empty_shards_send_payloads_of_one_size():
    assert on_ranks(3, _uneven) == [[22 * 16 + 4, 16 + 4]] * 3  # the codes, and room for the scale


def _any_split():
    rng = random.Random(0)
    specs = [s for recipe in RECIPES.values() for s in recipe.specs if not is_stochastic(s)]
    specs = [
        *dict.fromkeys(specs),
        NVFP4Scaling(convention="torchao"),
        FloatScaling(tile=(None, 1)),
        MXScaling(format="e2m1"),
    ]
    for spec in specs * 10:
        columnwise = rng.random() < 0.5
        unit = 1
        if columnwise:
            unit = 16 if isinstance(spec, NVFP4Scaling) else spec.format.codes_per_byte
        rows = [unit * rng.choice([0, 1, rng.randrange(200 // unit)]) for _ in range(2)]
        rows.append(rng.choice([0, rng.randrange(200)]))
        whole = torch.randn(sum(rows), rng.randrange(150)) * torch.rand(sum(rows), 1) ** 4
        own = whole.split(rows)[dist.get_rank()]
        got = all_gather_quantized(own, spec, dist.group.WORLD, columnwise=columnwise)
        assert same(got, bitproof.quantize(whole, spec, columnwise=columnwise)), (spec, rows)


def test_any_split_of_any_spec():
    on_ranks(3, _any_split)


def _coalesced():
    sent = [torch.ones(3), torch.ones(64, dtype=torch.uint8), torch.ones(2)]
    with Traffic() as traffic:
        gathered = torch.ops._c10d_functional.all_gather_into_tensor_coalesced(
            sent, 1, dist.group.WORLD.group_name
        )
    for tensor in gathered:
        torch.ops._c10d_functional.wait_tensor(tensor)
    return [(transfer.dtype, transfer.bytes) for transfer in traffic.transfers]


def test_codes_that_travel_with_their_scales_are_not_counted_as_wide():
    """Transformer Engine gathers blocks so. gloo cannot, hence the group that moves nothing."""
    dist.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    try:
        assert _coalesced() == [(torch.float32, 20), (torch.uint8, 64)]
    finally:
        dist.destroy_process_group()
