"""`labels/MODULE`, `causal/MODULE` and `leak/MODULE`: a model that predicts tokens cannot see them.

What is meant comes from the run. A model must be causal only where its labels are its own inputs,
shifted.
"""

from dataclasses import dataclass

import numpy as np

from bitproof.audit.checks.ledger import Ledger
from bitproof.audit.events import Array
from bitproof.audit.events.laws import LOSS, Labels, Reach, Read, Source, TwoSoftmaxes
from bitproof.judge.claims import require

_SHIFTS = 1, 0, 2, 3, 4, -1
_TELLING = 8  # positions at which the input differs from its neighbours
_AGREEMENT = 0.9
_ONE_HOT = 0.3  # the least share of a row's gradient that its label has. Smoothing lowers it
_LEAK = 1e-4  # of a tangent's size where it belongs. Sound attention gives exactly 0
_SOURCES: dict[Source, str] = {
    "later": "later tokens. Is the causal mask off by one, or does a layer mix over the whole row?",
    "document": "an earlier document in their row.",
    "padding": "the padding that the attention mask hides.",
}
TRANSFORMERS_LEAK = "transformers-packing-leaks"


@dataclass(frozen=True)
class _Head:
    """Logits whose labels are the inputs, `shift` places on."""

    label: str
    shift: int
    text: Read
    targets: Array  # [batch, length], with -1 where there is none
    is_batch_first: bool


class LabelChecks:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._heads: list[_Head] = []
        self._reaches: list[Reach] = []

    def labels(self, event: Labels) -> None:
        labelled = event.share > 0
        if not labelled.any() or np.mean(event.share[labelled] > _ONE_HOT) < _AGREEMENT:
            return
        flat = np.where(labelled, event.largest, -1)
        for text in event.texts:
            targets = flat.reshape(len(text.ids), -1)
            targets = np.pad(
                targets, [(0, 0), (0, text.ids.shape[1] - targets.shape[1])], constant_values=-1
            )
            for first, (ids, own) in (
                (True, (text.ids, targets)),
                (False, (text.ids.T, targets.T)),
            ):
                if (shift := _shift(ids, own)) is not None:
                    self._heads.append(_Head(event.label, shift, text, targets, first))
                    return

    def reach(self, event: Reach) -> None:
        self._reaches.append(event)

    def two_softmaxes(self, _: TwoSoftmaxes) -> None:
        problem = (
            "cross entropy is given the result of a softmax, and applies its own. Pass the logits"
        )
        self.ledger.fail("labels", LOSS, problem)

    def end_step(self) -> None:
        heads, reaches, self._heads, self._reaches = self._heads, self._reaches, [], []
        shifts = {head.shift for head in heads}
        for head in heads:
            self._check_shift(head, shifts)
            if head.shift > 0 and head.is_batch_first:
                self._check_causal(head)
                self._check_windows(head)
        for reach in reaches:
            reached = {label for label, _ in reach.sizes}
            own = (h for h in heads if h.is_batch_first and np.array_equal(h.text.ids, reach.ids))
            if found := max(
                own, key=lambda head: (head.shift > 0, head.label in reached), default=None
            ):
                self._check_leaks(reach, found)

    def _check_shift(self, head: _Head, shifts: set[int]) -> None:
        is_causal = bool(head.text.sees_next) and not any(
            seen.any() for _, seen in head.text.sees_next
        )
        if head.shift == 0 and not is_causal:  # as in an autoencoder
            return
        if head.shift > 1 and len(shifts) > 1:  # several heads predict several tokens
            return
        problems = {
            -1: "each position is trained to predict the token before its own",
            0: "each position is trained to predict its own token: the labels are not shifted",
        }
        problem = problems.get(head.shift) or (
            f"each position is trained to predict the token {head.shift} places on. Are the labels "
            "shifted both by the data and by the loss?"
        )
        with self.ledger.case("labels", head.label) as check:
            require(check, "labels are shifted once", head.shift == 1, problem)
            ids, targets = head.text.ids, head.targets
            wrapped = _wrapping(ids, targets) if head.is_batch_first else None
            problem = (
                f"the last position of a row is trained to predict the first token of {wrapped}"
            )
            require(check, "labels stay in their row", not wrapped, problem)

    def _check_causal(self, head: _Head) -> None:
        counted = head.targets[:, :-1] >= 0
        for label, seen in head.text.sees_next:
            share = np.broadcast_to(seen, counted.shape)[counted].mean()
            problem = (
                f"the model is trained to predict the next token, and this attention sees that "
                f"token at {share:.0%} of the positions. Is its causal mask missing, or off by one?"
            )
            with self.ledger.case("causal", label) as check:
                require(check, "it does not see the next token", share == 0, problem)

    def _check_windows(self, head: _Head) -> None:
        # The last padding on a row's left may have a label, and a mask that hides everything.
        keeps = {
            window: (seen & (head.targets[:, window.size :] >= 0)).sum(axis=1).max() <= 1
            for window, seen in head.text.sees_beyond
        }
        problem = (
            "it has a sliding window, and sees further back. Does the window reach the mask or "
            "the kernel, and is it off by one?"
        )
        for window, is_kept in keeps.items():
            if is_kept or window.is_exact or not any(keeps.values()):
                with self.ledger.case("causal", window.label, "window") as check:
                    require(check, "it keeps to its window", is_kept, problem)

    def _check_leaks(self, reach: Reach, head: _Head) -> None:
        logits = [sizes for label, sizes in reach.sizes if label == head.label][-1:]
        if reach.lost or not logits:
            self.ledger.skip("leak", head.label, reach.lost or "no tangent reached its logits")
            return
        for k, (source, (start, spared)) in enumerate(reach.sources.items()):
            read = spared & (head.targets >= 0)
            if not (read.any() and (source != "later" or head.shift > 0)):
                continue
            shares = [(label, _share(sizes[k], start, read)) for label, sizes in reach.sizes]
            share = _share(logits[0][k], start, read)
            first = next((label for label, own in shares if own > _LEAK), head.label)
            with self.ledger.case("leak", first if share > _LEAK else head.label, source) as check:
                check.measure("share of a change that arrives", share, _LEAK)
                problem = (
                    f"its output is the first in which tokens depend on {_SOURCES[source]} "
                    f"At the logits, {share:.2%} of a change arrives"
                )
                if source == "document" and reach.suspect:
                    problem += f". {reach.suspect}: {TRANSFORMERS_LEAK}"
                require(check, "nothing leaks", share <= _LEAK, problem)
                self.ledger.detects("leak", _LEAK)


def _share(sizes: Array, start: Array, read: Array) -> float:
    whole = sizes[start].max(initial=0)
    return float(sizes[read].max() / whole) if whole else 0.0


def _shift(ids: Array, targets: Array) -> int | None:
    """By how many places the labels are ahead of the inputs, if they are the inputs at all."""
    if ids.shape[1] < 4:
        return None
    padded = np.pad(ids, [(0, 0), (1, 4)], constant_values=-2)
    ahead = {shift: padded[:, 1 + shift : 1 + shift + ids.shape[1]] for shift in _SHIFTS}
    for shift, tokens in ahead.items():
        other = ahead[0 if shift == 1 else 1]
        telling = (targets >= 0) & (tokens >= 0) & (tokens != other)
        if telling.sum() >= _TELLING and np.mean(targets[telling] == tokens[telling]) >= _AGREEMENT:
            return shift
    return None


def _wrapping(ids: Array, targets: Array) -> str | None:
    """Rows that are cut from one stream do go on in the next, and the last has a label too."""
    first, last = ids[:, 0], targets[:, -1]
    if len(ids) >= 3 and last[-1] < 0 and (last[:-1] == first[1:]).all():
        return "the next row. Are the labels flattened before they are shifted?"
    if len(set(first)) >= 3 and (last == first).all():
        return "the same row. Are the labels rolled?"
    return None
