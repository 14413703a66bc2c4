"""Runs the original and the export block by block, each block on the original's input."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from bitproof.errors import CannotRun, brief
from bitproof.exports import limits, rotations
from bitproof.exports.architecture import Architecture
from bitproof.exports.part import Part
from bitproof.exports.rotations import Rotation
from bitproof.exports.routing import fixed_routing
from bitproof.exports.sites import Extras
from bitproof.exports.tokens import LENGTH, tokens_for
from bitproof.exports.trial import Forward, Trial
from bitproof.exports.verdicts import Verdict, Verdicts
from bitproof.judge.check import Mismatch
from bitproof.judge.weights.plain import CHANGED
from bitproof.stored.checkpoint.export import Export

HEAD = "head"  # stands for all that follows the last block
_HEAD_TOKENS = 32  # of each row. Logits are large
_ROTATED = 2.0**-6  # the error of a rotated embedding, which is rounded to bf16 more than once
_TURNED = 0.5  # a rotation changes an embedding by more than this


@dataclass(frozen=True)
class _Call:
    """What a block gets beside its input, such as masks and rotary tables."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Run:
    """Blocks run when their verdicts are first asked for, and always in order."""

    def __init__(self, export: Export, architecture: Architecture, device: torch.device) -> None:
        self.export = export
        self.architecture = architecture
        self.device = device
        self.verdicts = Verdicts()
        self.extras = Extras(export, device)
        self.names = [*architecture.blocks, HEAD]
        self.source = ""  # of the tokens
        self.error = ""  # why the run could not go on
        self._blocks: dict[str, Verdict | str] = {}
        self._steps = self._all_blocks()
        self._calls: dict[str, _Call] = {}
        self._wrap: Callable[[Tensor], Any] = lambda hidden: hidden  # as a block returns it
        self._streams: list[Rotation | None] = [None]  # that the residual may be rotated by

    def block(self, name: str) -> Verdict | str:
        """Its verdict, or why it has none."""
        while name not in self._blocks and not self.error:
            try:
                with torch.no_grad():
                    next(self._steps)
            except Mismatch as mismatch:
                self._blocks[name], self.error = Verdict(problem=mismatch), f"{name} is wrong"
            except CannotRun as error:
                self.error = str(error)
            except Exception as error:  # any family's code may fail on what it is given here
                self.error = f"the model cannot be run block by block: {brief(error)}"
        return self._blocks.get(name, self.error)

    def verdicts_of(self, key: str) -> dict[str, Verdict]:
        """By mark: that of a stored tensor, or those of its experts. All blocks are run first."""
        return self._by_key.get(key, {})

    @cached_property
    def _by_key(self) -> dict[str, dict[str, Verdict]]:
        self.block(HEAD)
        found: dict[str, dict[str, Verdict]] = defaultdict(dict)
        for mark, verdict in self.verdicts.items():
            found[mark.partition(", expert ")[0]][mark] = verdict
        return found

    def _all_blocks(self) -> Iterator[None]:
        architecture, text = self.architecture, self.architecture.text_config
        longest = getattr(text, "max_position_embeddings", None) or LENGTH
        tokens, self.source = tokens_for(self.export.original_folder, text.vocab_size, longest)
        self._tokens = tokens.to(self.device)
        architecture.move_buffers(self.device)
        if self.export.quantization.static_cache or self.export.model.has_attention_extras:
            architecture.watch_attention()
        hidden = self._embed()
        for name, block in architecture.blocks.items():
            call = self._calls.pop(name)

            def forward(x: Tensor, block: nn.Module = block, call: _Call = call) -> Tensor:
                return _first(block(x.clone(), *call.args, **call.kwargs))

            with fixed_routing(block):
                hidden = self._judge(name, self._part(architecture.keys_of(name)), forward, hidden)
            yield
        self._judge_head(hidden)
        yield

    def _part(self, keys: list[str], *, needs_all: bool = True) -> Part:
        return Part(self.export, self.architecture, self.extras, keys, needs_all=needs_all)

    def _embed(self) -> Tensor:
        """The first block's input. It also finds each block's other arguments."""
        architecture, first = self.architecture, self.names[0]
        outside = architecture.keys_of(None)
        tables = [key for key in outside if isinstance(architecture.owner(key), nn.Embedding)]
        embeddings = self._part(tables, needs_all=False)
        self._find_stream(embeddings)
        inputs = []

        def note(name: str, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
            self._calls[name] = _Call(args, kwargs)
            if name == first:
                inputs.append(hidden)
                block = architecture.blocks[name]
                with architecture.holding(self._part(architecture.keys_of(name)).originals):
                    result = type(block).forward(block, hidden.clone(), *args, **kwargs)
                if isinstance(result, tuple):
                    self._wrap = lambda own: (own, *result[1:])
            return self._wrap(hidden)

        head = architecture.model.get_output_embeddings()
        rest = [k for k in outside if k not in tables and architecture.owner(k) is not head]
        originals = embeddings.originals | self._part(rest, needs_all=False).originals
        with architecture.holding(originals), architecture.blocks_replaced(note):
            architecture.model.get_decoder()(input_ids=self._tokens, use_cache=False)
        return inputs[0]

    def _find_stream(self, embeddings: Part) -> None:
        """An embedding may only be rotated. SpinQuant first takes the mean out of each row."""
        for key, (mark, stored) in embeddings.changed.items():
            original = embeddings.originals[key]
            if limits.relative(stored - original, original) < _TURNED:
                self.verdicts.fail(mark, CHANGED)
                continue
            centred = original - original.mean(1, keepdim=True)
            fits = [self._rotation_of(table, stored) for table in (original, centred)]
            error, found = min(fits, key=lambda fit: fit[0])
            check = self.verdicts[mark].check
            check.measure("error of a rotated embedding", error, _ROTATED)
            check.covers.add("values")
            if error > _ROTATED:
                detail = f"the nearest rotation of the original is off by {error:.1%}"
                self.verdicts.fail(mark, CHANGED, detail)
                raise CannotRun(f"{mark} is wrong, so no block's input is known")
            self._streams = [found[0]] if error == fits[0][0] else list(found)

    def _rotation_of(self, table: Tensor, stored: Tensor) -> tuple[float, list[Rotation]]:
        """The error that is left, and the candidates. A second table must follow the first."""
        found = list(filter(None, self._streams))
        found = found or list(rotations.between(table, stored, table.shape[1]))
        return limits.relative(found[0](table) - stored, stored), found

    def _judge_head(self, hidden: Tensor) -> None:
        architecture = self.architecture
        part = self._part(architecture.keys_of(None), needs_all=False)
        if not (part.is_touched or self._streams[0]):
            self._blocks[HEAD] = verdict = Verdict()
            verdict.check.at_most("tensors that differ from the original's", 0, 0)
            return

        def forward(x: Tensor) -> Tensor:
            with architecture.blocks_replaced(lambda *args, **kwargs: self._wrap(x.clone())):
                tokens = self._tokens[:, :_HEAD_TOKENS]
                return architecture.model(input_ids=tokens, use_cache=False).logits

        self._judge(HEAD, part, forward, hidden[:, :_HEAD_TOKENS].contiguous())

    def _judge(self, name: str, part: Part, forward: Forward, hidden: Tensor) -> Tensor:
        """Returns the original's output."""
        with self.architecture.holding(part.originals):
            trial = Trial(part, forward, hidden, is_head=name == HEAD)
            if not trial.output.isfinite().all():
                raise CannotRun(f"the original's {name} gives values that are not finite")
            if len(self._streams) > 1:
                self._streams = [min(self._streams, key=trial.misfit)]
            trial.explain(self._streams[0], self.verdicts)
            self._blocks[name] = trial.compare(name, self._streams[0], self.verdicts)
        return trial.output


def _first(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else result[0]
