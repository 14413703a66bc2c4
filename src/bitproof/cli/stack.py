"""Opens the backends that `--backend` and `--device` name, for the commands that run no suite."""

from argparse import Namespace

from bitproof import simulate
from bitproof.devices import check_simulation, open_device
from bitproof.harness.suites import SUITES
from bitproof.judge.backend import BackendUnderTest, open_backends
from bitproof.report import terminal
from bitproof.stored.findings import stock_findings


def open_stack(
    args: Namespace, *, skip_broken: bool = False
) -> tuple[list[BackendUnderTest], dict[str, str]]:
    """The backends that load, and why the others do not. The defaults are those of `numerics`."""
    suite = SUITES["numerics"]
    check_simulation(args.simulate, args.device)
    if args.simulate:
        simulate.install(args.simulate)
    device = open_device(args.device)
    backends, absent = open_backends(
        args.backend,
        suite.backends,
        suite.methods,
        device,
        stock_findings(),
        skip_broken=skip_broken,
    )
    for backend in backends:
        terminal.warn(backend.warnings())
    return backends, absent
