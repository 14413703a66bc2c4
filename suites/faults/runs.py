"""Runs the ordinary suites on planted faults, with the command that a user would type."""

import re
import shlex
import subprocess
import sys
from importlib.util import find_spec

from bitproof.backends import Unsupported
from bitproof.report import files

SOUND = "bitproof"  # the backend with no fault planted, which joins every run


class Runs:
    """Starting a suite takes seconds, so faults with the same suite and options share one run."""

    def __init__(self, faults, options):
        self.faults = faults
        self.options = options
        self.reports = {}  # by the arguments of `bitproof check`

    def cases(self, fault, backend=None):
        """The cases in this fault's run: the fault's own, or those of `backend` if given."""
        if fault.suite == "xla" and not find_spec("torch_xla"):
            problem = RuntimeError if "all" in self.options.require else Unsupported
            raise problem("the xla suite needs torch-xla: run these in the TPU image, with -k xla")
        arguments = self._arguments(fault)
        if arguments not in self.reports:
            self.reports[arguments] = self._run(arguments)
        report = self.reports[arguments]
        if report.cause:
            raise RuntimeError(f"{shlex.join(arguments)} did not finish: {report.cause}")
        return [case for case in report.cases if case.backend == (backend or fault.backend)]

    def catches(self, fault):
        """The cases that failed with the message that this fault must cause."""
        failed = (case for case in self.cases(fault) if case.verdict == "failed")
        return [case for case in failed if re.search(fault.says, case.message)]

    def _arguments(self, fault):
        """The arguments of `bitproof check`. At full level, they select the whole quick suite."""
        return fault.suite, *shlex.split("" if self.options.full else fault.options)

    def _run(self, arguments):
        backends = [SOUND, *(f.backend for f in self.faults if self._arguments(f) == arguments)]
        results = self.options.folder / "runs" / "-".join(re.findall(r"\w+", " ".join(arguments)))
        command = [sys.executable, "-P", "-m", "bitproof", "check", *arguments]
        command += ["--results", results, "--seed", str(self.options.seed)]
        command += ["--backend", ",".join(backends), "--device", self.options.device]
        if self.options.simulate and not {"xla", "--simulate"} & set(arguments):
            command += ["--simulate", self.options.simulate]
        subprocess.run(command, check=False)
        return files.read(results)[arguments[0]]
