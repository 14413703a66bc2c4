"""Low precision ran, in every layer that was meant to have it, and it computed the right thing."""

import math

import pytest
from runs import check_gap
from survey import is_expert

from bitproof.audit.checks.rounding import precision_name
from bitproof.backends import Unsupported
from bitproof.judge.check import Mismatch
from bitproof.recipes import transposes
from bitproof.train.output.state import UNUSED


@pytest.mark.experts
def test_quantized_gemms(check, trainings, recipe):
    """A quantized layer runs one quantized GEMM forward and two backward. Other layers run none."""
    uses = trainings.main(recipe).summary.layers
    # A batch need not send a token to every expert.
    idle = {n for n, use in uses.items() if use.precision == UNUSED and is_expert(n)}
    promised = [name for name in trainings.survey.promised if name not in idle]
    if not promised:
        raise Mismatch("low precision did not run: text reaches no layer that `fp8` covers")
    if all(name in uses and uses[name].forward is None for name in promised):
        raise Unsupported("its GEMMs are not torch operators, so they cannot be counted")
    seen = {name: (use.forward, use.backward) for name, use in uses.items()}
    if why := trainings.survey.experts and trainings.backend.why_no_experts(recipe):
        check.notes["experts, which are not quantized"] = why
    for name in () if why else trainings.survey.experts:
        if (counts := seen.get(name, (0, 0))) != (None, None):
            # Each expert may have GEMMs of its own, or all may share one.
            promised.append(name)
            seen[name] = min(counts[0], 1), min(counts[1], 2)
    want = dict.fromkeys(uses, (0, 0)) | dict.fromkeys(promised, (1, 2))
    want |= {name: seen[name] for name in trainings.survey.experts if None in seen.get(name, ())}
    wrong = [f"{n} has {seen.get(n)}, not {want[n]}" for n in want if seen.get(n) != want[n]]
    check.notes["quantized layers"] = f"{len(promised)} of {len(uses)}"
    if unused := sum(use.precision == UNUSED for use in uses.values()):
        check.notes["layers that the text did not reach"] = str(unused)
    why = "Low precision did not run as promised. Quantized GEMMs, forward and backward: "
    check.at_most("layers with other GEMMs", len(wrong), 0, why + "; ".join(wrong[:3]))


@pytest.mark.experts
def test_gathered_bytes(check, trainings, recipe):
    """The all-gathers move about as many bytes as the codes and scales need.

    Their dtype proves nothing, since FSDP2 sends any group of mixed dtypes as uint8.
    """
    run = trainings.main(recipe)
    world = trainings.ranks
    spec = recipe.weight
    if world == 1 or not trainings.gathers(recipe):
        raise Unsupported("no weights are gathered as codes: not asked for, offered or sharded")
    least = most = 0
    has_experts = not trainings.backend.why_no_experts(recipe)
    for shape, quantized in trainings.survey.gathered:
        rows = world * math.ceil(shape[0] / world)  # with FSDP2's padding
        columns = math.prod(shape[1:])
        if not quantized or (len(shape) == 3 and not has_experts):
            size = rows * columns * (2 if trainings.config.bf16 else 4)
            least += size
            most += size
            continue
        copies = 1 if transposes(spec) else 2
        down, across = (size or math.inf for size in spec.scales[0].tile)
        codes = copies * rows * spec.format.packed_bytes(columns)
        # The slack for scales is a choice: 4 bytes for each tile, with two extra tiles each way.
        matrices, shard = (
            (rows, shape[1:]) if len(shape) == 3 else (world, (rows // world, columns))
        )
        tiles = max((m // down + 2) * (k // across + 2) for m, k in (shard, shard[::-1]))
        least += codes + (copies - 1)
        most += codes + copies * matrices * 4 * tiles
    gathered = run.summary.gathered_bytes
    check.at_most("bytes gathered", gathered, most, "The gather was not low precision")
    if gathered < least:
        raise Mismatch(f"{gathered} bytes were gathered, and codes and scales need {least}")


@pytest.mark.experts
def test_captured_step(check, trainings, backend, recipe):
    """The first steps pass `bitproof audit`, and each layer's GEMMs have the recipe's formats."""
    audit = trainings.main(recipe).audit
    for case in audit.cases:
        kind = case.id.partition("/")[0]
        for measure in case.measures:
            check.measure(f"{kind}: {measure.name}", measure.error or 0, measure.bound)
        check.findings |= set(case.findings) & {finding.id for finding in backend.findings}
    if audit.exit_code:
        raise Mismatch(next((case.message for case in audit.cases if case.failed), audit.cause))
    x, w, dy = (spec.format.name for spec in (recipe.input, recipe.weight, recipe.grad_output))
    formats = {"y": (x, w), "dgrad": (dy, w), "wgrad": (dy, x)}
    covered = {case.id for case in audit.cases if case.covers}
    layers = [name for name in trainings.survey.promised if name in audit.survey.layers]
    if not any(f"layer/{name}" in covered for name in layers):
        raise Mismatch("low precision did not run: the audit judged no quantized layer")
    check.notes["judged layers"] = f"{len(layers)} of {len(trainings.survey.promised)}"
    wrong = [
        f"{gemm} of {name} ran in {found}, and not in {precision_name(*formats[gemm])}"
        for name in layers
        for gemm, found in audit.survey.layers[name].gemms.items()
        if found != precision_name(*formats[gemm])
    ]
    check.at_most("GEMMs in other formats", len(wrong), 0, "; ".join(wrong[:3]))


def test_twin(check, trainings, recipe):
    """The losses are near those of the same run in high precision, but not all equal to them."""
    losses = trainings.main(recipe).losses
    twin = trainings.twin().losses
    check.curve(f"loss: {recipe.name}", losses)
    check.curve("loss: high-precision twin", twin)
    check_gap(check, recipe, "the twin's loss", losses, twin)
    same = sum(a == b for a, b in zip(losses, twin, strict=True))
    check.at_most(
        "steps with the twin's very loss", same, len(twin) - 1, "Low precision did not run"
    )


@pytest.mark.shallow
def test_compiled(check, trainings, recipe):
    """Compiled losses are near eager ones. Fusion moves bf16 roundings, which can change codes."""
    if not trainings.config.torch_compile:
        raise Unsupported("the config has no torch_compile")
    eager = trainings.main(recipe)
    run = trainings.train(trainings.start_compiled(recipe))
    check.notes["compiler"] = "aot_eager" if trainings.traces_only else "inductor"
    check.curve("loss: compiled", run.losses)
    check.curve("loss: eager twin", eager.losses)
    if not run.summary.compiled_graphs:
        raise Mismatch("nothing was compiled")
    if renamed := sorted(run.weights().keys() ^ eager.weights().keys()):
        raise Mismatch(f"compiling changes the names of saved weights, as {renamed[0]}")
    check_gap(check, recipe, "the eager loss", run.losses, eager.losses)
