"""The suites, and what the harness has to know about each."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import bitproof
from bitproof.errors import CannotRun
from bitproof.judge.results import Coverage

# Each option that names files of the user's, and the check that judges them.
FILE_CHECKS = {"tensors": "tensor", "golden": "golden", "model": "gemm_model"}
TRAINING_RECIPES = ("delayed", "current", "rowwise", "block", "mxfp8", "nvfp4")
# XLA compiles a graph for each spec, shape and dtype. That takes minutes for a long sum, and up to
# 20 s for a layer with block scales. Other values cost nothing, so every family of inputs is kept.
_QUICK_TO_COMPILE = (
    *(f"{check}/*" for check in ("available", "cast_*", "stochastic_cast", "quantize", "buffers")),
    *(f"{check}/*" for check in ("dequantize", "delayed_update", "scale_layout", "gemm_nan")),
    *(f"{check}/*" for check in FILE_CHECKS.values()),
    *(f"{check}/*-current*" for check in ("recompute", "frozen", "gradient_accumulation")),
    "shape/*-ragged",
    "gemm_exact/*-few_rows-*",
    "gemm_bounded/*-current-*",
    "linear/*-bf16-bias",
    "layernorm_linear/*-current-*-bf16",
)


@dataclass(frozen=True)
class Suite:
    folder: str  # under suites/
    backends: tuple[str, ...] = ("bitproof", "torchao", "transformer_engine")  # without --backend
    recipes: tuple[str, ...] = TRAINING_RECIPES  # without --recipe
    methods: tuple[str, ...] = ("quantize",)  # a backend needs one of these
    takes: tuple[str, ...] = ("ranks",)  # of the options that only some suites have
    required: tuple[str, ...] = ()  # those of them that it cannot do without
    needs: Coverage = "values"  # what shows that a backend, or one of its recipes, was checked
    judges_backends: bool = True  # otherwise they are only its peers or its tools
    judges_all: bool = False  # a case that is skipped is a part of the user's files left unjudged
    one_world: bool = False  # it runs on the largest of --ranks alone
    ranks: tuple[int, ...] = ()  # the world sizes of its cases, unless --ranks names others
    timeouts: tuple[float, float] = (600, 600)  # seconds for a case, at quick and at full level
    # When its ranks are XLA devices, which the cases start themselves, and not torchrun's.
    xla_ranks: Literal["never", "on_request", "always"] = "never"
    simulates: bool = True  # it takes --simulate
    needs_trainer: bool = False  # it runs `bitproof train`, and so needs the `train` extra
    needs_layers: bool = False  # a backend that has only a recipe's quantizer cannot take part
    spreads_over_cores: bool = False  # it has many small cases, which several processes can share
    # Globs of the cases that the quick level runs on XLA, if it cannot run them all there.
    quick_on_xla: tuple[str, ...] = ("*",)
    # For each backend, slow imports that it makes on first use. Ranks get them ready-made.
    preload: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def has_recipes(self) -> bool:
        return "quantize" in self.methods


SUITES = {
    "numerics": Suite(
        "numerics",
        backends=("bitproof", "torchao", "torch", "transformer_engine"),
        recipes=(*TRAINING_RECIPES, "mxfp4"),
        takes=("tensors", "golden", "model"),
        needs="quantizer",
        spreads_over_cores=True,
        quick_on_xla=_QUICK_TO_COMPILE,
    ),
    "grad-norm": Suite(
        "grad_norm",
        backends=("bitproof", "torch"),
        methods=("clip_grad_norm", "fsdp2_clip_grad_norm", "xla_strategy"),
        ranks=(1, 2, 3, 4),
        timeouts=(30, 120),
        xla_ranks="on_request",
    ),
    "all-gather": Suite(
        "all_gather",
        ranks=(2, 3, 4),
        timeouts=(60, 600),
        preload={"torchao": ("torch._inductor.codegen.triton",)},
    ),
    "e2e-fp8": Suite(
        "e2e",
        backends=("bitproof",),
        takes=("config", "ranks"),
        one_world=True,
        timeouts=(900, 3600),
        needs_trainer=True,
        needs_layers=True,
    ),
    "checkpoint": Suite(
        "checkpoint",
        backends=(),
        methods=(),
        takes=("quantized", "original", "load"),
        required=("quantized", "original"),
        needs="weights",
        judges_all=True,
        judges_backends=False,
        timeouts=(3600, 3600),
        simulates=False,
    ),
    "xla": Suite(
        "xla",
        backends=("bitproof",),
        methods=("xla_strategy",),
        timeouts=(300, 300),
        xla_ranks="always",
        simulates=False,
    ),
    "bench": Suite(
        "bench",
        takes=(),
        judges_backends=False,
        timeouts=(1800, 1800),
        simulates=False,
        needs_trainer=True,
    ),
    "faults": Suite(
        "faults", backends=("bitproof",), judges_backends=False, timeouts=(3600, 36_000)
    ),
}


def suites_folder() -> Path:
    """It is inside the package when that came from a wheel, and else at the checkout's root."""
    package = Path(bitproof.__file__).parent
    for folder in (package / "suites", package.parents[1] / "suites"):
        if (folder / "pytest.ini").is_file():
            return folder
    raise CannotRun(f"the suites are missing from {package}: reinstall bitproof")
