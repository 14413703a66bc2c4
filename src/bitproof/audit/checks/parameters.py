"""`parameters/NAME`, at the first step: frozen parameters are still frozen, and tied ones tied."""

import numpy as np

from bitproof.audit.checks.ledger import Ledger
from bitproof.audit.events import Thawed, Tie, same
from bitproof.judge.claims import require

_BF16 = 2.0**-7  # the model may have been cast since


def check_thawed(ledger: Ledger, event: Thawed) -> None:
    frozen = event.frozen.dense()
    # A fresh layer's bias of zeros equals the frozen one's by chance.
    telling = event.same_place or np.unique(frozen[~np.isnan(frozen)]).size > 1
    if telling and same(event.now.dense(), frozen, _BF16):
        problem = (
            "it was frozen, and is trained: it was replaced by a copy that requires a gradient, as "
            "when a layer is converted or its weight is wrapped"
        )
        ledger.fail("parameters", event.name, problem)


def check_tie(ledger: Ledger, event: Tie) -> None:
    (first, name), (a, b) = event.names, event.samples
    if not (event.kept or (a and b and same(a.dense(), b.dense()))):
        if a and a.held.any() and not event.assigned:
            problem = f"it was tied to {first}, and moving the model, as to_empty does, untied it"
            ledger.fail("parameters", name, f"{problem}. Tie it again afterwards")
        elif a and a.held.any():
            ledger.warn("untied", name)
        return
    problem = f"it was tied to {first}, and is now a copy of it that is trained on its own"
    if finding := ledger.findings.get(event.finding or ""):
        problem += f". The cause is a known finding, {finding.headline(None)}"
    else:
        problem += ", as when a layer is converted, sharded or moved"
    with ledger.case("parameters", name) as check:
        check.findings |= {finding.id} if finding and not event.kept else set()
        require(check, "a tied parameter stays so", event.kept, problem)
