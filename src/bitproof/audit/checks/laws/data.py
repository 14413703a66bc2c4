"""`data/…`: replicas get samples of their own, tokens weigh the same, and no value is lost."""

import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

from bitproof.audit.checks.copies import Loss
from bitproof.audit.checks.ledger import Fault, Ledger
from bitproof.audit.events import Updates
from bitproof.audit.events.laws import Batch, Blank, Fetched, Narrowed, TokenWeights
from bitproof.judge.claims import require

_APART = 0.01  # token weights that differ by less are the same
_DTYPES = {"bf16": ml_dtypes.bfloat16, "fp16": np.float16}
_MOST = 4096  # of what a block of ranks lists. More add nothing


@dataclass(frozen=True)
class Weighed:
    """Some tokens of one pass that all weigh the same."""

    loss: float  # the pass's value. Ranks that split layers have the same
    count: int
    weight: float


@dataclass
class Diet:
    """What some ranks trained on in one step."""

    batches: dict[int, list[int]] = field(default_factory=dict)  # by a hash: two ranks that had it
    weighed: Counter[Weighed] = field(default_factory=Counter)
    passes: int = 0  # of one rank
    is_simple: bool = True  # each pass has one cross entropy, with one weight, and all one update
    is_alone: bool = True  # and that is all of its loss
    is_summed: bool = True  # each loss is a sum, so that a half is no weight that it was given

    @classmethod
    def joining(cls, parts: Iterable["Diet"]) -> "Diet":
        whole = cls()
        for part in parts:
            for key, ranks in part.batches.items():
                whole.batches[key] = [*whole.batches.get(key, []), *ranks][:2]
            whole.weighed += part.weighed
            whole.passes = max(whole.passes, part.passes)
            whole.is_simple &= part.is_simple
            whole.is_alone &= part.is_alone
            whole.is_summed &= part.is_summed
        whole.batches = {key: whole.batches[key] for key in sorted(whole.batches)[:_MOST]}
        if len(whole.weighed) > _MOST:
            whole.weighed, whole.is_simple = Counter(dict(whole.weighed.most_common(_MOST))), False
        return whole


class DataChecks:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._batches: list[bytes] = []
        self._has_tokens = False
        self._weights: dict[int, list[TokenWeights]] = defaultdict(list)
        self._diet = Diet()
        self._has_stepped = False  # an optimizer has taken the gradients of the passes so far
        self._losses: list[float] = []
        self._chunks: list[float] = []  # the losses of the latest passes with a cross entropy
        self._divided_in: int | None = None
        self._shared_in: int | None = None  # the last step in which two ranks had one batch

    def batch(self, event: Batch) -> None:
        varied = [own for own in event.inputs if np.unique(own).size > 1]
        self._has_tokens |= any(own.dtype.kind in "iu" for own in varied)
        self._batches += [own.tobytes() for own in varied]

    def fetched(self, event: Fetched) -> None:
        problem = (
            f"the {event.workers} workers of a DataLoader give the same batches. Is an "
            "IterableDataset not split among them, or do they draw from copies of one generator?"
        )
        with self.ledger.case("data", "workers") as check:
            require(check, "each worker has samples of its own", not event.is_repeated, problem)

    def token_weights(self, event: TokenWeights) -> None:
        self._weights[event.number].append(event)

    def pass_ended(self, number: int, loss: Loss) -> None:
        self._losses += [loss.value] * loss.exists
        events = self._weights.pop(number, [])
        found = [own for event in events if (own := _weighed(event, loss))]
        # A chunked loss has a pass for each chunk. A last one, from their sum, hands that on.
        hands_on = not events and math.isclose(loss.value, sum(self._chunks), rel_tol=2**-7)
        self._chunks = [*self._chunks, loss.value] if events else []
        if loss.exists and loss.finite and not (loss.trial or hands_on):
            self._diet.weighed.update(found)
            self._diet.is_simple &= not self._has_stepped
            self._diet.passes += 1
            self._diet.is_alone &= loss.parts == 1
            self._diet.is_summed &= loss.terms > 1
            self._diet.is_simple &= len(events) == len(found) == 1 and events[0].weights is not None

    def updates(self, _: Updates) -> None:
        self._has_stepped = bool(self._diet.passes)

    def end_step(self) -> Diet:
        self._has_stepped, self._chunks = False, []
        diet, self._diet = self._diet, Diet()
        if self._batches and self._losses:
            # Dropout makes the losses of equal tokens differ. Equal floats may have other targets.
            losses = b"" if self._has_tokens else np.array(self._losses).tobytes()
            diet.batches = {zlib.crc32(b"".join([*self._batches, losses])): [self.ledger.rank or 0]}
        self._batches, self._losses, self._has_tokens = [], [], False
        self._weights.clear()
        return diet

    def judge(self, diet: Diet, ranks: int, factor: float | None, *, crossing: bool) -> None:
        """`diet` is of all ranks. `factor` takes the sum of their passes to the gradient."""
        if ranks > 1 and diet.batches and not crossing:
            self._check_batches(diet)
        weighed = Counter(set(diet.weighed)) if crossing else diet.weighed
        weights = [own.weight for own in weighed]
        if not weights:
            return
        means = [own.count * own.weight for own in weighed]
        if max(weights) > (1 + _APART) * min(weights) and max(means) < (1 + _APART) * min(means):
            self.ledger.warn_of_most(
                "mean-of-means", max(weights) / min(weights), "by up to {:.3g} times"
            )
        is_sum = factor and all(math.isclose(own * factor, 1, rel_tol=_APART) for own in weights)
        if factor and factor > 0 and diet.is_simple and not is_sum:
            total = factor * sum(own.count * own.weight * n for own, n in weighed.items())
            self._check_total(diet, total, weighed.total() // max(diet.passes, 1))

    def _check_total(self, diet: Diet, total: float, ranks: int) -> None:
        """The weights of a step's tokens add up to 1 in a mean."""
        counts = {"micro-batches": diet.passes, "ranks": ranks}
        counts |= (
            {"micro-batches times ranks": diet.passes * ranks} if min(counts.values()) > 1 else {}
        )
        for ratio in (total, 1 / total):
            causes = [
                what
                for what, n in counts.items()
                if n > 1 and math.isclose(ratio, n, rel_tol=_APART / 2)
            ]
            cause = f"{round(ratio)} times, the number of {' and of '.join(causes)}"
            if causes and total > 1:
                self.ledger.warn("summed-means", cause)
            elif causes and diet.is_alone and (len(causes) == 1 or ratio > 2.5 or diet.is_summed):
                self._divided_twice(cause)
            elif causes:
                self.ledger.warnings["divided-twice"].clear()  # this names all causes
                self.ledger.warn("divided-twice", cause)

    def _divided_twice(self, cause: str) -> None:
        step, before, self._divided_in = self.ledger.step, self._divided_in, self.ledger.step
        if before == step - 1:
            problem = f"the gradient is smaller than that of the mean over its tokens by {cause}"
            self.ledger.fail(
                "gradient", "loss", Fault(f"{problem}. It is divided by that twice", step=before)
            )

    def _check_batches(self, diet: Diet) -> None:
        pair = next((ranks for ranks in diet.batches.values() if len(ranks) > 1), None)
        step, before = self.ledger.step, self._shared_in
        self._shared_in = step if pair else None
        if pair and before != step - 1:
            return self.ledger.skip("data", "batches", "two ranks had one batch, in one step alone")
        problem = (
            f"ranks {pair[0]} and {pair[1]} train on the same samples, step after step. Does the "
            "loader lack a DistributedSampler, or do the ranks draw from one seed?"
            if pair
            else ""
        )
        with self.ledger.case("data", "batches") as check:
            require(
                check, "replicas get samples of their own", not pair, Fault(problem, step=before)
            )
        return None

    def narrowed(self, event: Narrowed) -> None:
        values = event.values.astype(np.float64)
        if not (values % 1 == 0).all() or np.mean(np.diff(values) == 1) < 0.9:
            return
        kept = np.unique(
            values.astype(np.float32).astype(_DTYPES[event.element]).astype(np.float64)
        )
        problem = (
            f"it casts whole numbers that count up to {values.max():g}, such as positions, to "
            f"{event.element}, where the last {np.unique(values).size} become {kept.size} values. "
            "Keep them in float32, outside autocast"
        )
        with self.ledger.case("data", event.label, "cast") as check:
            require(
                check, "a cast keeps integers apart", kept.size == np.unique(values).size, problem
            )

    def blank(self, event: Blank) -> None:
        what = (
            "it is all zeros, and the forward pass multiplies by it"
            if event.is_zeroed
            else "the forward pass reads it"
        )
        problem = (
            f"to_empty gave it new memory, nothing has computed or loaded it since, and {what}. "
            "Initialize it after to_empty. A checkpoint holds no buffer that is not persistent"
        )
        self.ledger.fail("data", event.name, problem)


def _weighed(event: TokenWeights, loss: Loss) -> Weighed | None:
    if event.weights is None:
        assert event.count is not None
        is_sum = loss.terms > 1 and loss.factor > 0 and event.count.item() > 0
        return Weighed(loss.value, int(event.count.item()), loss.factor) if is_sum else None
    weights = event.weights.astype(np.float64)
    weights = weights[weights != 0]
    if not (weights.size and 0 < weights.max() < (1 + _APART) * weights.min()):
        return None
    return Weighed(loss.value, weights.size, float(weights.mean()))
