"""The command-line options of a suite. Any other argument goes to pytest."""

import argparse
import os
import shlex
from pathlib import Path
from typing import Literal, NoReturn

from pydantic import BaseModel

from bitproof import cluster
from bitproof.backends import BUILT_IN
from bitproof.cluster import MAX_RANKS, Cluster
from bitproof.devices import SIMULATED_GPUS, check_simulation, default_device
from bitproof.errors import BadInput, unknown
from bitproof.files import expand_user
from bitproof.harness.suites import SUITES, Suite
from bitproof.judge.results import HARMS, Case, Harm
from bitproof.recipes import RECIPES

_PATHS = ("tensors", "golden", "config", "findings", "quantized", "original")


class Options(BaseModel):
    suite: str
    backend: list[str] = []
    recipe: list[str] = []
    device: str = "cpu"
    simulate: str | None = None
    level: Literal["quick", "full"] = "quick"
    seed: int = 0
    require: list[str] = []
    results: Path = Path("results")
    timeout: float = 600
    case: list[str] = []
    tensors: Path | None = None
    golden: Path | None = None
    config: Path | None = None
    findings: Path | None = None
    no_findings: bool = False
    fail_on: Harm = HARMS[-1]
    model: str | None = None
    quantized: Path | None = None
    original: Path | None = None
    load: bool = False
    ranks: list[int] = []
    cluster: Cluster = Cluster()

    @property
    def definition(self) -> Suite:
        return SUITES[self.suite]

    @property
    def folder(self) -> Path:
        return self.results / self.suite

    @property
    def full(self) -> bool:
        return self.level == "full"

    @property
    def has_xla_ranks(self) -> bool:
        """Whether the cases run on XLA devices, which they start themselves."""
        when = self.definition.xla_ranks
        return when == "always" or (when == "on_request" and "xla" in self.device)

    @property
    def recipes(self) -> list[str]:
        """The names of the selected recipes."""
        selected = self.recipe or (*self.definition.recipes, *self.require)
        return [name for name in RECIPES if name in selected and self.definition.has_recipes]

    @property
    def files(self) -> list[Path]:
        """The user's files that the run reads."""
        return [path for name in _PATHS if (path := getattr(self, name))]

    @property
    def forks_trainings(self) -> bool:
        """Whether they are forks of a process that has the imports. CUDA state cannot be forked."""
        return self.definition.one_world and self.device == "cpu" and not self.full

    def repeat(self, case: Case) -> str:
        """The command that runs one case again."""
        words = ["bitproof", "check", self.suite, "--seed", str(self.seed)]
        if case.backend and case.backend not in ("oracle", "file"):
            words += ["--backend", case.backend]
        if case.recipe and (self.recipe or case.recipe not in self.definition.recipes):
            words += ["--recipe", case.recipe]
        for name, value in self.model_dump(exclude_defaults=True).items():
            if name in ("device", "simulate", "level", "model", *_PATHS):
                words += [f"--{name}", str(value)]
            elif name in ("no_findings", "load"):
                words.append(f"--{name.replace('_', '-')}")
        if self.ranks:
            words += ["--ranks", ",".join(map(str, self.ranks))]
        return shlex.join([*words, "--case", case.id])


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(message)


def names(text: str) -> list[str]:
    """A comma-separated list."""
    found = [name.strip() for name in text.split(",") if name.strip()]
    if not found:
        raise argparse.ArgumentTypeError("expected one or more names")
    return found


def _counts(text: str) -> list[int]:
    if not all(word.isdecimal() and 0 < int(word) <= MAX_RANKS for word in names(text)):
        raise argparse.ArgumentTypeError(f"expected counts in 1..{MAX_RANKS}, not {text!r}")
    return [int(word) for word in names(text)]


def add_stack_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend",
        type=names,
        action="extend",
        default=[],
        metavar="NAME",
        help=f"{', '.join(BUILT_IN)} or pkg.module:Class; repeatable (default: all that apply)",
    )
    parser.add_argument(
        "--device", default=default_device(), help="cpu, cuda, cuda:N or xla (default: %(default)s)"
    )
    parser.add_argument(
        "--simulate",
        metavar="GPU",
        help=f"{', '.join(SIMULATED_GPUS)}: on a CPU, take the paths that this GPU would",
    )


def results_folder(arguments: list[str]) -> Path:
    """This option is read on its own, so that even wrong use replaces an earlier run's report."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--results", default=os.environ.get("BITPROOF_RESULTS") or "results")
    return expand_user(parser.parse_known_args(arguments)[0].results)


def parser() -> argparse.ArgumentParser:
    made = _Parser(
        prog="bitproof check SUITE",
        description=f"Run a suite ({', '.join(SUITES)}). Other options go to pytest.",
        allow_abbrev=False,
    )
    add_stack_arguments(made)
    add = made.add_argument
    add("--recipe", type=names, action="extend", metavar="NAME", help=", ".join(RECIPES))
    add("--level", choices=["quick", "full"], help="default: quick")
    add("--seed", type=int, help="default: 0")
    add(
        "--require",
        type=names,
        action="extend",
        nargs="?",
        const=["all"],
        metavar="NAME",
        help="fail if this backend or recipe is unavailable, or with 'native' if a GEMM is "
        "emulated or simulated; alone, it requires every selected recipe of every selected backend",
    )
    add("--results", metavar="DIR", help="reports go to DIR/SUITE (default: results)")
    add(
        "--ranks",
        type=_counts,
        action="extend",
        metavar="N",
        help="world sizes (default: 1 to 4, and one for each GPU)",
    )
    add("--timeout", type=float, metavar="S", help="a case that takes longer counts as a hang")
    add("--case", action="append", metavar="GLOB", help="only the cases with this id")
    add("--tensors", metavar="PATH", help="numerics: also quantize this safetensors file or folder")
    add("--golden", metavar="DIR", help="numerics: also compare with these golden files")
    add("--model", metavar="NAME_OR_DIR", help="numerics: also run the GEMM shapes of this model")
    add("--config", metavar="FILE", help="e2e-fp8: check this training config instead")
    add("--findings", metavar="FILE", help="known findings of your own")
    add("--no-findings", action="store_true", help="let bitproof's known findings fail")
    add(
        "--fail-on",
        choices=HARMS[1:],
        help="the least harm that fails a case (default: any other bits than the oracle's)",
    )
    add("--quantized", metavar="DIR", help="checkpoint: the exported model")
    add("--original", metavar="DIR", help="checkpoint: the model that it was made from")
    add("--load", action="store_true", help="checkpoint: also load it through transformers")
    cluster.add_arguments(made)
    return made


def parse(suite: str, arguments: list[str]) -> tuple[Options, list[str]]:
    """The options, and the arguments that are left for pytest."""
    parsed, rest = parser().parse_known_args(arguments)
    given = {name: value for name, value in vars(parsed).items() if value is not None}
    if given.get("model") == "":
        raise BadInput("--model is empty")
    for name in given.keys() & _PATHS:
        if not given[name]:
            raise BadInput(f"--{name} is empty")
        given[name] = expand_user(given[name])
    given |= {"suite": suite, "results": results_folder(arguments)}
    options = Options.model_validate(given | {"cluster": cluster.from_arguments(parsed)})
    if parsed.timeout is None:  # on XLA, a case may have to start the chips and compile a graph
        options.timeout = SUITES["xla" if options.has_xla_ranks else suite].timeouts[options.full]
    if missing := [name for name in options.definition.required if not getattr(options, name)]:
        raise BadInput(f"{suite} needs {' and '.join(f'--{name} DIR' for name in missing)}")
    if not options.definition.backends:  # it needs no accelerator, even in the image for one
        asked = any(word.partition("=")[0] == "--device" for word in arguments)
        options.device = options.device if asked and "xla" not in options.device else "cpu"
    _settle_ranks(options)
    check_simulation(options.simulate, options.device)
    if options.simulate and not options.definition.simulates:
        raise BadInput(f"{suite} needs the real device: leave out --simulate")
    options.backend = list(dict.fromkeys(options.backend))
    for name in options.recipe:
        if name not in RECIPES:
            raise unknown("recipe", name, RECIPES)
    if not 0 <= options.seed < 2**63:
        raise BadInput(f"--seed {options.seed} is not in 0..2^63")
    if not options.timeout > 0:
        raise BadInput(f"--timeout {options.timeout} is not above 0")
    return options, rest


def drop_unused(options: Options) -> list[str]:
    """Take out the options that mean nothing to this suite, and return a warning for each.

    They are no error, since nox gives the same options to each of several sessions.
    """
    suite = options.definition
    of_some = dict.fromkeys(name for other in SUITES.values() for name in other.takes)
    unused = [name for name in of_some if name not in suite.takes]
    unused += [] if suite.backends else ["backend"]
    warnings = []
    for name in unused if suite.has_recipes else [*unused, "recipe"]:
        if getattr(options, name):
            warnings.append(f"{options.suite} ignores --{name}")
            setattr(options, name, Options.model_fields[name].get_default())
    for name in () if suite.has_recipes else ("native", *RECIPES):
        if name in options.require:
            warnings.append(f"{options.suite} has no recipes, and ignores --require {name}")
            options.require = [other for other in options.require if other != name]
    if suite.one_world and len(options.ranks) > 1:
        warnings.append(f"{options.suite} runs only the largest of --ranks, {max(options.ranks)}")
    return warnings


def _settle_ranks(options: Options) -> None:
    """Reconcile --ranks with torchrun's options."""
    nodes, per_node = options.cluster.nnodes, options.cluster.nproc_per_node
    if nodes > 1 and not options.definition.ranks:
        raise BadInput(f"{options.suite} runs on one machine: leave out --nnodes")
    if per_node and set(options.ranks) - {nodes * per_node}:
        raise BadInput(f"--ranks differs from {nodes} nodes of {per_node} (--nproc-per-node)")
    options.ranks = [nodes * per_node] if per_node else sorted(set(options.ranks))
    for world in options.ranks:
        if world % nodes or world > MAX_RANKS:
            raise BadInput(f"{world} ranks do not fit {nodes} equal nodes, or exceed {MAX_RANKS}")
