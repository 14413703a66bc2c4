"""What an audit costs a Llama's step, and what judging costs at the shapes of a large one."""

from collections import defaultdict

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
# What the audit does in each step of a round. It finds the model in the first that it judges.
STEPS = ("not audited", "audited first", "audited", "audited", "not audited", "not audited")


@pytest.mark.parametrize("size", SHAPES)
def test_audit(check, backend, size, options, tmp_path):
    """In FP8, on 512 tokens. `bitproof` is the step with no audit, so each ratio is a cost."""
    device = backend.device
    torch.manual_seed(options.seed)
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

    def one_round(measure):
        alone = [measure(step, device) for _ in range(2)]
        with bitproof.audited(tmp_path, steps=(2, 4)):
            watched = [measure(step, device) for _ in STEPS]
        alone += [measure(step, device) for _ in range(2)]
        found = defaultdict(list)
        for name, value in [*zip(STEPS, watched, strict=True), *((OURS, v) for v in alone)]:
            found[name].append(value)
        return {name: sorted(values)[(len(values) - 1) // 2] for name, values in found.items()}

    step()
    rounds = [one_round(seconds) for _ in range(ROUNDS[size])]
    peaks = one_round(peak)
    times = {name: [found[name] for found in rounds] for name in peaks}
    record(check, times, {name: f"peak {value / 2**20:.0f} MiB" for name, value in peaks.items()})
    (report,) = files.read(tmp_path / "audit/report.json").values()
    linear = sum(isinstance(module, torch.nn.Linear) for module in model.modules())
    check.at_most("layers that were not judged", linear - len(report.survey.layers), 0)
