"""What an audit costs a Llama's step."""

from statistics import median

import pytest
import torch
import transformers
from sample_model import REAL_SHAPES, SMALL_SHAPES
from timing import OURS, peak, record, seconds

import bitproof
from bitproof.report import files

SMALL = SMALL_SHAPES | {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4}
# An audit keeps samples for each layer, so depth costs it more than width does.
SHAPES = {"small": SMALL, "ten-times": SMALL | {"num_hidden_layers": 41}, "smollm2": REAL_SHAPES}
ROUNDS = {"small": 5, "ten-times": 3, "smollm2": 3}
# In its first step the audit finds the model, and the full level measures its memory.
STEPS = {"quick": ("audited first", "audited"), "full": (None, "audited in full")}


def training(size, device, seed):
    """In FP8, on 512 tokens."""
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(**SHAPES[size], tie_word_embeddings=True, use_cache=False)
    model = transformers.LlamaForCausalLM(config).to(device)
    bitproof.convert(model, "current", skip=["lm_head"])
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def step():
        ids = torch.randint(config.vocab_size, (1, 512), device=device)
        # Many CPUs are so slow in bf16 that it would hide the audit's cost.
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type != "cpu"):
            loss = model(ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    step()
    return model, step


def test_unaudited_steps(check, backend, options, tmp_path):
    """The hooks cost the same for any model, so they show most beside a small one."""
    device = backend.device
    _, step = training("small", device, options.seed)
    times = {OURS: [], "before the audited step": [], "after it": []}
    for _ in range(9):
        alone = [seconds(step, device) for _ in range(3)]
        with bitproof.audited(tmp_path, steps=(6, 6)):
            watched = [seconds(step, device) for _ in range(11)]
        alone += [seconds(step, device) for _ in range(2)]
        for found, some in zip(times.values(), (alone, watched[:5], watched[6:]), strict=True):
            found.append(median(some))
    record(check, times, dict.fromkeys(times, ""))
    (report,) = files.read(tmp_path / "audit/report.json").values()
    check.at_most("other steps that were judged", len(set(report.survey.steps) ^ {6}), 0)


@pytest.mark.parametrize("size", SHAPES)
def test_audit(check, backend, size, options, tmp_path):
    """`bitproof` is the step with no audit, so each ratio is a cost."""
    device = backend.device
    model, step = training(size, device, options.seed)

    def one_round(measure):
        found = {OURS: measure(step, device)}
        for level, names in STEPS.items():
            with bitproof.audited(tmp_path, steps=len(names), level=level):
                found |= {name: measure(step, device) if name else step() for name in names}
        return {name: value for name, value in found.items() if name}

    rounds = [one_round(seconds) for _ in range(ROUNDS[size])]
    peaks = one_round(peak)
    times = {name: [found[name] for found in rounds] for name in peaks}
    record(check, times, {name: f"peak {value / 2**20:.0f} MiB" for name, value in peaks.items()})
    (report,) = files.read(tmp_path / "audit/report.json").values()
    linear = sum(isinstance(module, torch.nn.Linear) for module in model.modules())
    check.at_most("layers that were not judged", linear - len(report.survey.layers), 0)
