"""Decides whether a run covered what was asked of it, from the cases that really ran.

A backend may accept a probe and then decline every real input, so nothing here trusts what a
backend says that it offers. Importing this module loads no torch.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from pydantic import BaseModel

from bitproof.harness.options import Options
from bitproof.harness.suites import FILE_CHECKS
from bitproof.judge.results import Case, Coverage

_MISSING: dict[Coverage | None, str] = {
    "casts": "no cast was compared",
    "quantizer": "no quantizer was compared on real data",
    "weights": "no quantized weight was compared with its original",
    "gemm": "no GEMM was compared",
    "values": "nothing of substance was compared",
    None: "nothing was compared",
}


class Demand(BaseModel, frozen=True):
    """Something that the user asked for. A field that is None fits any case."""

    backend: str | None = None
    recipe: str | None = None
    option: str | None = None  # one of FILE_CHECKS, for the cases of the user's own files
    needs: Coverage | None  # what one of the cases must cover
    under_recipe: bool = False  # a case with no recipe, such as a run in float32, does not count
    required: bool = False  # by --require

    def is_about(self, case: Case) -> bool:
        return (
            self.backend in (None, case.backend)
            and (self.recipe is None or case.recipe in (None, self.recipe))
            and (self.option is None or FILE_CHECKS[self.option] == case.check)
        )

    def is_met_by(self, case: Case, *, narrowed: bool) -> bool:
        """If the user chose the cases, any substance will do, since that is what they asked for."""
        if self.under_recipe and case.recipe is None and not narrowed:
            return False
        if self.needs is None:
            return case.verdict in ("passed", "known") and not case.symptom
        return self.needs in case.covers or (narrowed and "values" in case.covers)

    def __str__(self) -> str:
        parts = self.option and f"--{self.option}", self.recipe, self.backend
        return " on ".join(filter(None, parts)) or "this run"


class Scope(BaseModel):
    """What a run was asked to cover."""

    demands: list[Demand] = []
    offers: list[Demand] = []  # each recipe of each backend, whether or not it was asked for
    narrowed: bool = False  # the user chose the cases, with --case or an option of pytest's
    judges_all: bool = False  # no case may be skipped

    def gaps(self, cases: Sequence[Case]) -> list[str]:
        """For each demand that the cases do not meet, a sentence that says why."""
        found = {}
        for demand, own in self._unmet(self.demands, cases).items():
            if not (self.narrowed and _ran_as_chosen(demand, own)):
                # Of several demands on the same cases, the last is the most specific.
                same = (demand.needs, *(case.id for case in own)) if own else demand
                found[same] = _complaint(demand, own)
        return [*(_unjudged(cases) if self.judges_all else ()), *found.values()]

    def warnings(self, cases: Sequence[Case]) -> list[str]:
        """The recipes that have passing cases and no coverage, and so look better than they are."""
        unmet = self._unmet([] if self.narrowed else self.offers, cases)
        return [
            _complaint(offer, own)
            for offer, own in unmet.items()
            if any(case.ran and case.recipe for case in own)
        ]

    def _unmet(self, wanted: list[Demand], cases: Sequence[Case]) -> dict[Demand, list[Case]]:
        about = {demand: [case for case in cases if demand.is_about(case)] for demand in wanted}
        return {
            demand: own
            for demand, own in about.items()
            if not any(demand.is_met_by(case, narrowed=self.narrowed) for case in own)
        }


def scope_of(
    options: Options, needs: Mapping[str, Coverage], cases: Sequence[Case], *, narrowed: bool
) -> Scope:
    """What a run must cover.

    `needs` has, for each backend that loaded, what shows that it was really checked. `cases` are
    all those of the suite, before any selection.
    """
    suite = options.definition
    require = set(options.require)

    with_recipes = [name for name, kind in needs.items() if kind != "casts"]
    # Where no backend has a quantizer, all that there is of a recipe is its GEMM.
    of_a_recipe: Coverage = suite.needs if with_recipes else "gemm"

    def demand(backend: str | None, recipe: str | None, *, required: bool = False) -> Demand:
        kind = needs[backend] if backend else of_a_recipe if recipe else suite.needs
        under_recipe = suite.has_recipes and kind != "casts"
        return Demand(
            backend=backend, recipe=recipe, needs=kind, under_recipe=under_recipe, required=required
        )

    if not suite.judges_backends:
        return Scope(
            demands=[Demand(needs=suite.needs)], narrowed=narrowed, judges_all=suite.judges_all
        )
    named = [name for name in needs if name in options.backend or require & {"all", name}]
    pairs = [(name, recipe) for name in with_recipes for recipe in options.recipes]
    planned = {(case.backend, case.recipe) for case in cases}

    demands = [demand(name, None, required=bool(require & {"all", name})) for name in named]
    demands += [demand(None, recipe) for recipe in options.recipe]
    demands += [
        demand(name, recipe, required=True)
        for name, recipe in pairs
        if recipe in require or ("all" in require and (name, recipe) in planned)
    ]
    if "native" in require and suite.needs == "quantizer":
        demands += [Demand(backend=name, needs="gemm", required=True) for name in with_recipes]
        if not with_recipes:
            demands.append(Demand(needs="gemm", required=True))
    for option in (option for option in FILE_CHECKS if getattr(options, option)):
        of_each = [Demand(backend=name, option=option, needs=None) for name in named]
        demands += of_each or [Demand(option=option, needs=None)]
    offers = [demand(*pair) for pair in pairs]
    return Scope(demands=demands or [demand(None, None)], offers=offers, narrowed=narrowed)


def _unjudged(cases: Sequence[Case]) -> list[str]:
    """`loaded` is a second look at tensors that other cases judge, so it may leave some out."""
    by_reason = defaultdict(list)
    for case in cases:
        if case.verdict == "skipped" and case.check != "loaded":
            by_reason[case.message].append(case.id)
    return [
        f"{ids[0]}{f' and {len(ids) - 1} more' * (len(ids) > 1)} could not be judged: {reason}"
        for reason, ids in by_reason.items()
    ]


def _ran_as_chosen(demand: Demand, own: Sequence[Case]) -> bool:
    """Someone who repeats one failure, such as that of a cast or an empty tensor, gets its verdict.

    So it is enough that every chosen case compared something. A command that repeats a failure
    also carries the options of the user's files, which its case may not read.
    """
    if not own:
        return demand.option is not None
    return not demand.required and all(case.ran and case.measures for case in own)


def _complaint(demand: Demand, own: Sequence[Case]) -> str:
    """Says what is missing, and what became of the cases that should have covered it."""
    missing = f"{_MISSING[demand.needs]} for {demand}"
    if not own:
        return f"{missing}: it has no case here. See --recipe, --level, --ranks and --case"
    skips = Counter(case.message for case in own if case.verdict == "skipped")
    counts = {
        "were skipped": skips.total(),
        "failed": sum(case.failed for case in own),
        "were excused by a known finding": sum(bool(case.symptom) for case in own),
    }
    said = [f"{count} {what}" for what, count in counts.items() if count]
    if rest := len(own) - sum(counts.values()):
        said.append(f"{rest} compared something else, such as casts or empty tensors")
    reason = f". The usual reason for a skip: {skips.most_common(1)[0][0]}" if skips else ""
    return f"{missing}: of {len(own)} cases, {', '.join(said)}{reason}"
