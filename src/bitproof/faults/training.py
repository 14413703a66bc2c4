"""Faults in a training run. Most patch the trainer when a rank loads them as its backend.

A training that exits with an error fails every check that needs it, though none compared anything.
So each `says` pattern is anchored at the start of a check's own message.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from bitproof.backends.runtime import Runtime
from bitproof.faults import planted
from bitproof.recipes import Recipe

SUITE = "e2e-fp8"


def _only(*checks: str) -> str:
    """A training takes seconds, so the quick level runs only the checks that concern a fault."""
    return " ".join(f"--case {check}" for check in checks)


GRADIENT = _only("gradient/*-accumulated", "gradient/*-packed", "labels/*")
# These checks all read the same training run.
ONE_RUN = _only(
    "quantized_gemms/*", "gathered_bytes/*", "captured_step/*", "outputs/*", "loss_falls/*"
)
# How `quantized_gemms` and `captured_step` report a layer that ran in high precision.
UNQUANTIZED_LAYER = r"^layers with other GEMMs: |^GEMMs in other formats: .* ran in bf16"


class _Patching(Runtime):
    """On a rank, replaces `bitproof.train.<target>` with `instead`. `sound` is the original."""

    target: str

    def __init__(self) -> None:
        if "LOCAL_RANK" in os.environ:
            patcher = patch(f"bitproof.train.{self.target}", lambda *args: self.instead(*args))
            self.sound = patcher.get_original()[0]
            patcher.start()

    def instead(self, *args: Any) -> Any:
        raise NotImplementedError


class _Unguarded(_Patching):
    """Turns off the trainer's own stop on unquantized layers, so the suite has to find them."""

    target = "precision.Precision.require_quantized"

    def instead(self, *args: Any) -> Any:
        pass


@planted(SUITE, GRADIENT, id="F29", source="huggingface/transformers#34191", says="^gradient: ")
class MeanOfMeans(_Patching):
    """Each micro batch's mean loss has the same weight, however few its tokens."""

    target = "loop.Trainer.backward"

    def instead(self, *args: Any) -> Any:
        trainer, batch, _ = args
        parts = trainer.config.gradient_accumulation_steps * trainer.engine.world
        return self.sound(trainer, batch, parts * max(int((batch.targets >= 0).sum()), 1))


@planted(SUITE, GRADIENT, id="F30", source="axolotl-ai-cloud/axolotl#3796", says="^gradient: ")
class PackedSamplesAttend(_Patching):
    """In training, the attention mask spans the whole packed row."""

    target = "model.logits"

    def instead(self, *args: Any) -> Any:
        model, batch = args
        if not model.training:
            return self.sound(model, batch)
        mask = torch.ones_like(batch.input_ids)
        return model(batch.input_ids, mask, batch.position_ids, use_cache=False).logits


@planted(SUITE, GRADIENT, says="^labels: .* tokens are labelled")
class CountsThePrompt(_Patching):
    """The loss is divided by all tokens, and not by the labelled ones."""

    target = "data.batches.Batches.labels"

    def instead(self, *args: Any) -> Any:
        batches, rows = args
        return sum(int(batches.samples.lengths[row].sum()) for row in rows)


@planted(SUITE, ONE_RUN, id="F31", source="pytorch/torchtitan#1359", says=UNQUANTIZED_LAYER)
class LaterPassUnconverts(_Unguarded):
    """A second conversion turns some of the quantized layers back into plain ones."""

    def shard(self, model: nn.Module, layers: Sequence[str], **options: Any) -> None:
        for name, module in model.named_modules():
            if name.endswith("1.mlp.up_proj"):
                module.__class__ = nn.Linear
        super().shard(model, layers, **options)


@planted(SUITE, ONE_RUN, says=UNQUANTIZED_LAYER)
class ConvertsNothing(_Unguarded):
    """Conversion is silently disabled."""

    def convert(self, *args: Any, **options: Any) -> None:
        pass

    def shard(self, model: nn.Module, layers: Sequence[str], **options: Any) -> None:
        super().shard(model, layers, **{**options, "quantized_gather": False})


@planted(SUITE, _only("twin/*"), says="^steps with the twin's .* Low precision did not run")
class ConvertsNothingUnwatched(ConvertsNothing):
    """Conversion is disabled, and the trainer cannot see the GEMMs to count them."""

    target = "gemm_watcher.GemmWatcher.multiplying"

    def instead(self, *args: Any) -> Any:
        return None


@planted(SUITE, ONE_RUN, says="^bytes gathered: .* not low precision")
class GathersWholeWeights(Runtime):
    """The FP8 all-gather is asked for, and weights travel in bf16."""

    def shard(self, model: nn.Module, layers: Sequence[str], **options: Any) -> None:
        super().shard(model, layers, **{**options, "quantized_gather": False})


@planted(SUITE, ONE_RUN, says="^GEMMs in other formats: .* [dw]grad of .* ran in e4m3,")
class TrainsWithAnotherRecipe(Runtime):
    """In a model, gradients are cast to E4M3 where the recipe has E5M2."""

    def convert(
        self, model: nn.Module, recipe: Recipe, skip: Sequence[str], quantized_gather: bool
    ) -> None:
        super().convert(model, replace(recipe, grad_output=recipe.input), skip, quantized_gather)


@planted(SUITE, ONE_RUN, says="^(training|validation) loss: .* did not fall")
class StepsOtherParameters(_Patching):
    """The optimizer's step reaches no weight, as when it is built before sharding."""

    target = "engine.Engine.step"

    def instead(self, *args: Any) -> Any:
        pass


@planted(
    SUITE,
    ONE_RUN,
    id="F33",
    source="pytorch/pytorch#101107",
    says="^missing or unexpected weights: ",
)
class SavesWrapperNames(_Patching):
    """The saved names keep the prefix of the compile wrapper, so a lenient load skips them."""

    target = "output.checkpoint.Saver._write_model"

    def instead(self, *args: Any) -> Any:
        saver = args[0]
        stock = saver.stock
        saver.stock = {name.replace(".mlp.", "._orig_mod.mlp."): at for name, at in stock.items()}
        self.sound(*args)
        saver.stock = stock


@planted(SUITE, _only("compiled/*"), says="^nothing was compiled")
class CompilesNothing(_Patching):
    """`torch_compile` is accepted, and the model runs eagerly."""

    target = "engine.torch.compile"

    def instead(self, *args: Any) -> Any:
        return args[0]


@planted(
    SUITE,
    _only("resume_after_kill/*-delayed-*"),
    id="F32",
    source="NVIDIA/TransformerEngine#123",
    says="^losses after resuming",
)
class ScalesNotRestored(_Patching):
    """Delayed scaling resumes with its amax history, and with a scale of 1."""

    target = "engine.Engine.load"

    def instead(self, *args: Any) -> Any:
        state: dict[str, dict[str, Tensor]] = args[1]
        folder: Path = args[2]
        model = {key: value for key, value in state["model"].items() if not key.endswith(".scale")}
        self.sound(args[0], state | {"model": model}, folder)


@planted(
    SUITE,
    _only("resume_*/*-current-*"),
    id="F34",
    source="huggingface/accelerate#4071",
    says="^(losses after resuming|first loss on one rank)",
)
class ResumesTheFirstShuffle(_Patching):
    """On resuming, the sampler goes back to the order of the first epoch."""

    target = "data.batches.Batches.steps"

    def instead(self, *args: Any) -> Iterator[Any]:
        return self.sound(args[0], replace(args[1], epoch=0))
