"""However a batch is divided, a step has the gradient of plain transformers on single samples.

One float32 SGD step at a rate of 1 subtracts the gradient from the weights, where it can be read.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from runs import HIGH_PRECISION
from sample_model import rows

from bitproof.backends import Unsupported
from bitproof.errors import BadInput
from bitproof.judge.check import Mismatch
from bitproof.oracle import bounds
from bitproof.train.data.batches import IGNORED
from bitproof.train.data.samples import prepare
from bitproof.train.model import check_isolation, load_model

PER_RANK = 4
ONE_STEP = HIGH_PRECISION | {
    "bf16": False,
    "tf32": False,
    "max_steps": 1,
    "optimizer": "sgd",
    "learning_rate": 1,
    "lr_scheduler": "constant",
    "weight_decay": 0,
    "max_grad_norm": 0,
    "eval_steps": None,
    "val_set_size": None,
    "test_datasets": None,
    "pretraining_dataset": None,
    "qat": None,
    "use_eaft": False,
    "save_strategy": "no",
    "sample_packing": False,
    "eval_sample_packing": False,
    "pad_to_sequence_len": False,
    "gradient_accumulation_steps": 1,
}


@dataclass
class Reference:
    """One step's samples, and what plain transformers makes of them, one at a time."""

    file: Path  # the samples, tokenized
    tokenizer: object
    model: torch.nn.Module  # with its gradients
    loss: float
    terms: int  # in the longest sums


def reference(trainings):
    """Takes the first samples of the config's data, in the order of its files."""
    if trainings.reference:
        return trainings.reference
    count = PER_RANK * trainings.ranks
    in_order = {"val_set_size": 0, "test_datasets": [], "shuffle_merged_datasets": False}
    config = trainings.config.model_copy(update=in_order | {"max_steps": count})
    data = prepare(config)
    if len(data.train) < count:
        raise Unsupported(f"it needs {count} samples")
    model = load_model(config, data.tokenizer, None).eval()
    described = model.config.get_text_config()
    for key, value in vars(described).items():
        if isinstance(value, float) and value and re.search("drop|jitter", key):
            raise Unsupported(f"the model is random in training: its {key} is {value}")
    model.to(trainings.backend.device)
    samples = data.train
    labels = sum(int(samples.labelled[samples.span(i)].sum()) for i in range(count))
    total = 0.0
    lines = []
    for span in map(samples.span, range(count)):
        ids = torch.tensor(samples.tokens[span], device=model.device).long()
        labelled = torch.tensor(samples.labelled[span], device=model.device)
        logits = model(ids[None]).logits[0, :-1]
        loss = F.cross_entropy(logits, ids[1:], reduction="none")[labelled[1:]].sum() / labels
        loss.backward()
        total += loss.item()
        row = {"input_ids": ids.tolist(), "labels": ids.where(labelled, IGNORED).tolist()}
        lines.append(json.dumps(row))
    file = trainings.scratch / "one-step.jsonl"
    file.write_text("\n".join(lines))
    # The longest sums run over the step's tokens and over the vocabulary.
    terms = int(samples.lengths[:count].sum()) + described.vocab_size
    trainings.reference = Reference(file, data.tokenizer, model.cpu(), total, terms)
    return trainings.reference


def one_step(trainings, split):
    want = reference(trainings)
    if split == "packed" and not trainings.config.sample_packing:
        try:
            check_isolation(want.model)
        except BadInput as error:
            raise Unsupported(f"the config does not pack, and could not: {error}") from None
    flags = {
        "one_rank": {"num_processes": 1, "micro_batch_size": PER_RANK * trainings.ranks},
        "ranks": {"micro_batch_size": PER_RANK},
        "accumulated": {"micro_batch_size": 1, "gradient_accumulation_steps": PER_RANK},
        "packed": {"micro_batch_size": PER_RANK, "sample_packing": True},
    }[split]
    return trainings.train(split, **ONE_STEP | flags, datasets=[{"path": str(want.file)}])


@pytest.mark.parametrize("split", ["one_rank", "ranks", "accumulated", "packed"])
def test_gradient(check, trainings, split):
    run = one_step(trainings, split)
    expected = reference(trainings)
    (step,) = run.summary.steps
    try:  # A file's names need not be the model's: each expert is saved under a name of its own.
        after = load_model(trainings.config, expected.tokenizer, run.folder).state_dict()
    except BadInput as error:
        raise Mismatch(f"the saved model does not load: {error}") from None
    error = size = weights = 0.0  # squared norms of the error, the gradient and the new weights
    for name, weight in expected.model.named_parameters():
        before = weight.detach().double().numpy()
        want = 0 * before if weight.grad is None else weight.grad.double().numpy()
        error += np.sum((before - after[name].numpy() - want) ** 2)
        size += np.sum(want**2)
        weights += np.sum((before - want) ** 2)
    relative = bounds.summation_error(expected.terms, bounds.FLOAT32_BITS)
    norm = np.sqrt(size)
    why = "It is not the gradient of the mean over all labelled tokens, each sample on its own"
    check.at_most("gradient", np.sqrt(error), relative * norm + bounds.UNIT * np.sqrt(weights), why)
    check.at_most("grad norm", abs(step.grad_norm - norm), relative * norm)
    check.at_most("loss", abs(step.loss - expected.loss), relative * expected.loss)


def test_labels(check, trainings, model, options):
    """The loss counts each answer and its EOS, and no token of a prompt or of the padding."""
    if model == "config":
        raise Unsupported("only for the built-in data")
    count = PER_RANK * trainings.ranks
    tokenizer = reference(trainings).tokenizer
    answers = [row["output"] for row in rows(options.seed)]
    run = one_step(trainings, "packed")
    want = sum(len(tokenizer.encode(a, add_special_tokens=False)) + 1 for a in answers[:count])
    got = run.summary.steps[0].tokens
    check.at_most("labels", abs(got - want), 0, f"{got} tokens are labelled, and not {want}")
