"""What the checkpoint suite asks of an export. Each part is made when it is first needed."""

from functools import cached_property

import torch

from bitproof.errors import CannotRun
from bitproof.exports import serving
from bitproof.exports.architecture import Architecture
from bitproof.exports.run import Run
from bitproof.exports.verdicts import Verdict
from bitproof.judge.weights.causes import Blame
from bitproof.stored.checkpoint.export import Export


class Gate:
    def __init__(self, export: Export, device: torch.device) -> None:
        self.export = export
        self._device = device
        self._error = ""

    @cached_property
    def architecture(self) -> Architecture | None:
        try:
            return Architecture(self.export.original.config)
        except CannotRun as error:
            self._error = str(error)
            return None

    @cached_property
    def run(self) -> Run | None:
        """None if the tensors alone settle it, or if the model cannot be built."""
        architecture = self.export.needs_running and self.architecture
        return Run(self.export, architecture, self._device) if architecture else None

    @property
    def blocks(self) -> list[str]:
        return self.run.names if self.run else ["model"] * self.export.needs_running

    @property
    def why_not_run(self) -> str:
        """For a tensor that the run has given no verdict."""
        error = self.run.error if self.run else self._error
        return error or "the text does not reach it, or no server is known to use it"

    def verdicts_of(self, key: str) -> dict[str, Verdict]:
        return self.run.verdicts_of(key) if self.run else {}

    def expects_codes(self, name: str) -> bool:
        return serving.expects_codes(self.export, name, lambda: self.architecture)

    @cached_property
    def fusing_problems(self) -> dict[str, Blame]:
        return serving.fusing_problems(self.export.model)
