"""Low precision ran, in every layer that was meant to have it, and it computed the right thing."""

import math
from functools import partial

import numpy as np
from runs import check_gap
from safetensors.torch import load_file
from survey import is_expert

from bitproof import oracle
from bitproof.backends import Unsupported
from bitproof.judge.arrays import to_numpy
from bitproof.judge.check import Check, Mismatch
from bitproof.judge.step import GEMMS, check_step
from bitproof.oracle.steps import Parameters
from bitproof.recipes import is_stochastic, transposes
from bitproof.train.state import UNUSED

FROM_FLOAT32 = "torchao-gather-bf16-policy"


def test_quantized_gemms(check, trainings, recipe):
    """A quantized layer runs one quantized GEMM forward and two backward. Other layers run none."""
    uses = trainings.main(recipe)[0].summary.layers
    # A batch need not send a token to every expert.
    idle = {n for n, use in uses.items() if use.precision == UNUSED and is_expert(n)}
    promised = [name for name in trainings.survey.promised if name not in idle]
    if not promised:
        raise Mismatch("low precision did not run: text reaches no layer that `fp8` covers")
    if all(name in uses and uses[name].forward is None for name in promised):
        raise Unsupported("its GEMMs are not torch operators, so they cannot be counted")
    seen = {name: (use.forward, use.backward) for name, use in uses.items()}
    want = dict.fromkeys(uses, (0, 0)) | dict.fromkeys(promised, (1, 2))
    wrong = [f"{n} has {seen.get(n)}, not {want[n]}" for n in want if seen.get(n) != want[n]]
    check.notes["quantized layers"] = f"{len(promised)} of {len(uses)}"
    if unused := sum(use.precision == UNUSED for use in uses.values()):
        check.notes["layers that the text did not reach"] = str(unused)
    why = "Low precision did not run as promised. Quantized GEMMs, forward and backward: "
    check.at_most("layers with other GEMMs", len(wrong), 0, why + "; ".join(wrong[:3]))


def test_gathered_bytes(check, trainings, recipe):
    """The all-gathers move about as many bytes as the codes and scales need.

    Their dtype proves nothing, since FSDP2 sends any group of mixed dtypes as uint8.
    """
    run, _ = trainings.main(recipe)
    world = trainings.ranks
    spec = recipe.weight
    if world == 1 or not trainings.gathers(recipe):
        raise Unsupported("no weights are gathered as codes: not asked for, offered or sharded")
    least = most = 0
    for shape, quantized in trainings.survey.gathered:
        rows = world * math.ceil(shape[0] / world)  # with FSDP2's padding
        columns = math.prod(shape[1:])
        if not quantized:
            size = rows * columns * (2 if trainings.config.bf16 else 4)
            least += size
            most += size
            continue
        copies = 1 if transposes(spec) else 2
        down, across = (size or math.inf for size in spec.scales[0].tile)
        codes = copies * rows * spec.format.packed_bytes(columns)
        # The slack for scales is a choice: 4 bytes for each tile, with two extra tiles each way.
        shard = rows // world, columns
        tiles = max((m // down + 2) * (k // across + 2) for m, k in (shard, shard[::-1]))
        least += codes + (copies - 1)
        most += codes + copies * world * 4 * tiles
    gathered = run.summary.gathered_bytes
    check.at_most("bytes gathered", gathered, most, "The gather was not low precision")
    if gathered < least:
        raise Mismatch(f"{gathered} bytes were gathered, and codes and scales need {least}")


@np.errstate(all="ignore")
def test_captured_step(check, trainings, backend, recipe):
    """In step 1, the last block's y, dgrad and wgrad match the oracle on the captured inputs.

    If gradients are rounded stochastically, only y is compared.
    """
    _, file = trainings.main(recipe)
    tensors = {name: to_numpy(tensor) for name, tensor in load_file(file).items()}
    layers = [name for name in trainings.survey.promised if f"{name}.x" in tensors]
    if not layers:
        raise Mismatch("low precision did not run: no quantized layer was captured")
    for layer in layers:
        master = tensors[f"{layer}.weight"]
        against = partial(compare, backend=backend, recipe=recipe, tensors=tensors, layer=layer)
        weight = master.astype(tensors[f"{layer}.x"].dtype)
        # A quantized all-gather may quantize the float32 shard, and not its bf16 copy.
        either = trainings.gathers(recipe) and weight.dtype != master.dtype
        if either and not holds(against, w=weight) and holds(against, w=master):
            weight = master
            check.notes["weights"] = "quantized from their float32 shards"
            check.findings |= {FROM_FLOAT32} & {finding.id for finding in backend.findings}
        against(check, w=weight)


def holds(comparison, **reference):
    """Whether a comparison would pass. It leaves no measure in the case."""
    try:
        comparison(Check(), **reference)
    except Mismatch:
        return False
    return True


def compare(check, backend, recipe, tensors, layer, w):
    x, dy = tensors[f"{layer}.x"], tensors[f"{layer}.dy"]
    bias = tensors.get(f"{layer}.bias")
    compared = ("y",) if is_stochastic(recipe.grad_output) else GEMMS
    check_step(
        check,
        oracle.Linear(recipe),
        x,
        Parameters(w, None if bias is None else bias.astype(x.dtype)),
        dy,
        {name: tensors[f"{layer}.{name}"] for name in compared},
        modes=backend.layer_modes(recipe),
        rounds_before_bias=backend.rounds_before_bias,
        only=compared,
        label=lambda name: f"{name} of {layer}",
    )


def test_twin(check, trainings, recipe):
    """The losses are near those of the same run in high precision, but not all equal to them."""
    losses = trainings.main(recipe)[0].losses
    twin = trainings.twin().losses
    check.curve(f"loss: {recipe.name}", losses)
    check.curve("loss: high-precision twin", twin)
    check_gap(check, recipe, "the twin's loss", losses, twin)
    same = sum(a == b for a, b in zip(losses, twin, strict=True))
    check.at_most(
        "steps with the twin's very loss", same, len(twin) - 1, "Low precision did not run"
    )


def test_compiled(check, trainings, recipe):
    """Compiled losses are near eager ones. Fusion moves bf16 roundings, which can change codes."""
    if not trainings.config.torch_compile:
        raise Unsupported("the config has no torch_compile")
    flags = trainings.low_precision(recipe) | {"torch_compile": True}
    eager, _ = trainings.main(recipe)
    run = trainings.train(f"{recipe.name}-compiled", **flags)
    check.curve("loss: compiled", run.losses)
    check.curve("loss: eager twin", eager.losses)
    if not run.summary.compiled_graphs:
        raise Mismatch("nothing was compiled")
    if renamed := sorted(run.weights().keys() ^ eager.weights().keys()):
        raise Mismatch(f"compiling changes the names of saved weights, as {renamed[0]}")
    check_gap(check, recipe, "the eager loss", run.losses, eager.losses)
