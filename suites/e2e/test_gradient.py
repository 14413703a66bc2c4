"""However a batch is divided, a step has the gradient of plain transformers on single samples.

One float32 SGD step at a rate of 1 subtracts the gradient from the weights, where it can be read.
"""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from runs import HIGH_PRECISION
from sample_model import rows

from bitproof.backends import Unsupported
from bitproof.judge.check import Mismatch
from bitproof.oracle import bounds
from bitproof.train.model import load_model
from bitproof.train.samples import prepare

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
    "test_datasets": None,
    "save_strategy": "no",
    "sample_packing": False,
    "pad_to_sequence_len": False,
    "gradient_accumulation_steps": 1,
}


def reference(trainings, count):
    """Runs the first `count` samples through plain transformers, one at a time.

    Returns the model with its gradients, the mean loss, the number of unused samples, and the
    number of terms in the longest sums.
    """
    config = trainings.config.model_copy(update={"val_set_size": 0, "test_datasets": []})
    data = prepare(config)
    if len(data.train) <= count:
        raise Unsupported(f"it needs more than {count} samples")
    model = load_model(config, data.tokenizer, None).eval()
    samples = data.train
    if any(isinstance(v, float) and v and "drop" in k for k, v in vars(model.config).items()):
        raise Unsupported("the model has dropout")
    model.to(trainings.backend.device)
    labels = sum(int(samples.labelled[samples.span(i)].sum()) for i in range(count))
    total = 0.0
    for span in map(samples.span, range(count)):
        ids, labelled = (
            torch.tensor(a[span], device=model.device) for a in (samples.tokens, samples.labelled)
        )
        logits = model(ids[None].long()).logits[0, :-1]
        loss = (
            F.cross_entropy(logits, ids[1:].long(), reduction="none")[labelled[1:]].sum() / labels
        )
        loss.backward()
        total += loss.item()
    # The longest sums run over the step's tokens and over the vocabulary.
    terms = int(samples.lengths[:count].sum()) + model.config.vocab_size
    return model.cpu(), total, len(samples) - count, terms


@pytest.mark.parametrize("split", ["one_rank", "ranks", "accumulated", "packed"])
def test_gradient(check, trainings, split):
    count = PER_RANK * trainings.ranks
    if trainings.reference is None:
        trainings.reference = reference(trainings, count)
    model, loss, rest, terms = trainings.reference
    flags = {
        "one_rank": {"num_processes": 1, "micro_batch_size": count},
        "ranks": {"micro_batch_size": PER_RANK},
        "accumulated": {"micro_batch_size": 1, "gradient_accumulation_steps": PER_RANK},
        "packed": {"micro_batch_size": PER_RANK, "sample_packing": True},
    }[split]
    run = trainings.train(split, **ONE_STEP | flags, val_set_size=rest)
    (step,) = run.summary.steps
    after = run.weights()
    error = size = weights = 0.0  # squared norms of the error, the gradient and the new weights
    for name, weight in model.named_parameters():
        before = weight.detach().double().numpy()
        want = 0 * before if weight.grad is None else weight.grad.double().numpy()
        if name not in after:
            raise Mismatch(f"the saved model has no {name}")
        error += np.sum((before - after[name] - want) ** 2)
        size += np.sum(want**2)
        weights += np.sum((before - want) ** 2)
    relative = bounds.summation_error(terms, bounds.FLOAT32_BITS)
    norm = np.sqrt(size)
    why = "It is not the gradient of the mean over all labelled tokens, each sample on its own"
    check.at_most("gradient", np.sqrt(error), relative * norm + bounds.UNIT * np.sqrt(weights), why)
    check.at_most("grad norm", abs(step.grad_norm - norm), relative * norm)
    check.at_most("loss", abs(step.loss - loss), relative * loss)


def test_labels(check, trainings, model, options):
    """The loss counts each answer and its EOS, and no token of a prompt or of the padding."""
    if model == "config":
        raise Unsupported("only for the built-in data")
    count = PER_RANK * trainings.ranks
    tokenizer = prepare(trainings.config).tokenizer
    answers = [row["output"] for row in rows(options.seed)]
    flags = {"micro_batch_size": PER_RANK, "sample_packing": True}
    run = trainings.train("packed", **ONE_STEP | flags, val_set_size=len(answers) - count)
    want = sum(len(tokenizer.encode(a, add_special_tokens=False)) + 1 for a in answers[:count])
    got = run.summary.steps[0].tokens
    check.at_most("labels", abs(got - want), 0, f"{got} tokens are labelled, and not {want}")
