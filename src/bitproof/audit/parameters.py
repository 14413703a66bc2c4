"""Checks, at the first step, that frozen parameters are still frozen and tied ones still tied."""

from collections.abc import Collection

from bitproof.audit.history import History, Spot
from bitproof.audit.models import Models, Slot
from bitproof.audit.sampling import local, same, sample
from bitproof.judge.ledger import Ledger, require

UNTIES = "torchao-gather-unties"
_BF16 = 2.0**-7  # the model may have been cast since


def check_history(
    ledger: Ledger, history: History, models: Models, trained: Collection[int]
) -> None:
    """`trained` has the ids of the parameters that backward passes have reached."""

    def slot_at(spot: Spot) -> Slot | None:
        module = spot.module()
        return None if module is None else models.slot(module, spot.attribute)

    for thawed in history.thawed:
        slot = slot_at(thawed.spot)
        if (
            slot
            and id(slot.tensor()) in trained
            and same(sample(slot.tensor()), thawed.values, _BF16)
        ):
            problem = (
                "it was frozen, and is trained: it was replaced by a copy that requires a "
                "gradient, as when a layer is converted or its weight is wrapped"
            )
            with ledger.case("parameters", models.slot_name(slot)) as check:
                require(check, "a frozen parameter stays so", False, problem)
    for tie in history.ties:
        first, second = map(slot_at, tie)
        if first and second and first is not second and first.place.model is second.place.model:
            _check_tie(ledger, models, first, second, trained)


def _check_tie(
    ledger: Ledger, models: Models, first: Slot, second: Slot, trained: Collection[int]
) -> None:
    a, b = first.tensor(), second.tensor()
    if a is None or b is None or a.shape != b.shape or not {id(a), id(b)} <= set(trained):
        return
    name = models.slot_name(second)
    if a is not b and not same(sample(a), sample(b)):
        if (part := local(a)) is not None and part.numel():
            ledger.warn("these were tied to another parameter, and no longer are", name)
        return
    problem = (
        f"it was tied to {models.slot_name(first)}, and is now a copy of it that is trained on its "
        "own, as when a layer is converted, sharded or moved"
    )
    inner = (getattr(tensor, "_local_tensor", tensor) for tensor in (a, b))
    with ledger.case("parameters", name) as check:
        if a is not b and any("DynamicFloat8" in type(tensor).__name__ for tensor in inner):
            check.findings.add(UNTIES)
        else:
            require(check, "a tied parameter stays so", a is b, problem)
