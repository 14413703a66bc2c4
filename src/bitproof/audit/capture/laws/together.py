"""All laws of one level, as one."""

from collections.abc import Callable
from contextlib import ExitStack

import torch.distributed as dist
from torch import Tensor, nn

from bitproof.audit.capture import internals, taps
from bitproof.audit.capture.laws import Backward, Law, Scene, Visit
from bitproof.audit.capture.laws.applying import Applications, Follower
from bitproof.audit.capture.laws.attention import Attention
from bitproof.audit.capture.laws.blanks import Blanks, Emptied
from bitproof.audit.capture.laws.casts import Casts
from bitproof.audit.capture.laws.compiled import Compiled
from bitproof.audit.capture.laws.escapes import Escapes
from bitproof.audit.capture.laws.full import Full
from bitproof.audit.capture.laws.functions import Functions
from bitproof.audit.capture.laws.gradients import Boundaries, Overwriting, Severing
from bitproof.audit.capture.laws.leaks import Leaks
from bitproof.audit.capture.laws.loading import Loading
from bitproof.audit.capture.laws.operators import Operators
from bitproof.audit.capture.laws.preview import Preview
from bitproof.audit.capture.laws.recomputation import Recomputation
from bitproof.audit.capture.laws.replay import Stage
from bitproof.audit.capture.laws.segments import Segments
from bitproof.audit.capture.laws.sums import Sums
from bitproof.audit.capture.laws.tokens import Tokens


class Laws(Law):
    def __init__(
        self,
        scene: Scene,
        stage: Stage,
        emptied: Emptied,
        name: Callable[[nn.Module], str],
        *,
        full: bool,
    ) -> None:
        super().__init__(scene)
        self.compiled = Compiled(scene, stage)
        self._full: Full | None = None
        self._boundaries = Boundaries(scene)
        tokens, leaks = Tokens(scene), Leaks(scene)
        self.preview = Preview(scene, stage, tokens, leaks)
        followers: list[Follower] = [Functions(scene), Operators(scene, stage)]
        self.applications = Applications(scene, followers)
        self._laws: list[Law] = [
            self.applications,
            self.compiled,
            tokens,
            Attention(scene, tokens),
            Severing(scene),
            Overwriting(scene),
            Recomputation(scene),
            Casts(scene),
            Sums(scene),
            Loading(scene),
            Blanks(scene, emptied, name),
        ]
        if full:
            segments, escapes = Segments(scene), Escapes(scene)
            self._full = Full(scene, segments, leaks, escapes)
            self._laws += [self._full, segments, leaks, escapes]
            followers += [segments, leaks, escapes]

    def start(self, hooks: ExitStack) -> None:
        for law in self._laws:
            law.start(hooks)

    def stop(self, *, for_good: bool) -> None:
        if self._full and (for_good or not internals.has_compiled()):
            taps.keep_on(False)
        taps.rest()

    def new_step(self, step: int) -> None:
        for law in self._laws:
            law.new_step(step)

    def end_step(self) -> None:
        for law in self._laws:
            law.end_step()

    def stepped(self) -> None:
        """A watched step has ended, on every rank."""
        if self._full:
            self._full.stepped()

    def entered(self, visit: Visit, module: nn.Module, inputs: list[Tensor]) -> None:
        for law in self._laws:
            law.entered(visit, module, inputs)

    def left(
        self, visit: Visit, module: nn.Module, inputs: list[Tensor], outputs: list[Tensor]
    ) -> None:
        for law in self._laws:
            law.left(visit, module, inputs, outputs)

    def backward(self, begun: Backward) -> None:
        for law in self._laws:
            law.backward(begun)
        if self._full and dist.is_available() and dist.is_initialized():
            self._boundaries.backward(begun)
