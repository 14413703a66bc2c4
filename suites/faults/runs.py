"""Runs the ordinary suites on planted faults, with the command that a user would type."""

import re
import shlex
import subprocess
import sys
from importlib.util import find_spec

from bitproof.backends import Unsupported
from bitproof.report import files

SOUND = "bitproof"


class Runs:
    """Starting a suite takes seconds, so faults with the same suite and options share one run."""

    def __init__(self, faults, options):
        self.faults, self.options, self.reports = faults, options, {}

    def cases(self, fault, backend=None):
        """Those of the fault's run, on the fault or on another backend."""
        if fault.suite == "xla" and not find_spec("torch_xla"):
            problem = RuntimeError if "all" in self.options.require else Unsupported
            raise problem("the xla suite needs torch-xla: run these in the TPU image, with -k xla")
        words = self._words(fault)
        if words not in self.reports:
            self.reports[words] = self._run(words)
        report = self.reports[words]
        if report.cause:
            raise RuntimeError(f"{shlex.join(words)} did not finish: {report.cause}")
        return [case for case in report.cases if case.backend == (backend or fault.backend)]

    def catches(self, fault):
        """The cases that failed a comparison, and in the way that this fault must show."""
        failed = (case for case in self.cases(fault) if case.verdict == "failed")
        return [case for case in failed if re.search(fault.says, case.message)]

    def _words(self, fault):
        """At full level, each fault meets every recipe and world size of the quick suite."""
        return fault.suite, *shlex.split("" if self.options.full else fault.options)

    def _run(self, words):
        backends = [SOUND, *(f.backend for f in self.faults if self._words(f) == words)]
        results = self.options.folder / "runs" / "-".join(re.findall(r"\w+", " ".join(words)))
        command = [sys.executable, "-P", "-m", "bitproof", "check", *words, "--results", results]
        command += ["--backend", ",".join(backends), "--device", self.options.device]
        subprocess.run([*command, "--seed", str(self.options.seed)], check=False)
        return files.read(results)[words[0]]
