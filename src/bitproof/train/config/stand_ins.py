"""What `bitproof check e2e-fp8 --config` runs in place of the user's own training."""

from pathlib import Path

from bitproof.train.config import notes
from bitproof.train.config.document import read_document
from bitproof.train.config.resolve import Resolver
from bitproof.train.config.schema import Config

MAX_STEPS = 30
# The suite leaves these keys out of its runs, for the reason given.
UNSET = {
    "every run starts afresh": "resume_from_checkpoint auto_resume_from_checkpoints",
    "the suite saves and evaluates when its checks need it": "save_only_model save_strategy "
    "saves_per_epoch eval_strategy evals_per_epoch",
    "the suite's ranks form one group": "dp_shard_size dp_replicate_size",
    "the checks count the gradients of every layer": "unfrozen_parameters",
    "the suite sets keys that the file may lack": "strict",
}


def steps_of(config: Config) -> int:
    return min(config.max_steps or MAX_STEPS, MAX_STEPS)


def stand_ins(path: Path) -> list[str]:
    """One sentence for each thing that the suite replaces, ignores or overrides in this config.

    Raises `BadInput` if the trainer refuses the config. It loads no torch, model or data.
    """
    resolver = Resolver()
    config = resolver.resolve(read_document(path, resolver.notes), {})
    resolver.refuse_if_any(path)
    said = [
        "bitproof's trainer runs in place of axolotl, and no axolotl code is checked",
        "each case runs the FP8 layer of its own backend. axolotl's is torchao's tensorwise layer, "
        "which only `--backend torchao --recipe current` runs",
        notes.MEAN_OF_RANKS,
    ]
    return [f"{sentence}." for sentence in (*said, *resolver.notes, *_overrides(config))]


def _overrides(config: Config) -> list[str]:
    said = []
    if config.max_steps != (steps := steps_of(config)):
        asked = (
            f"{config.max_steps} steps" if config.max_steps else f"{config.num_epochs:g} epoch(s)"
        )
        said.append(f"max_steps: the whole schedule runs in {steps} steps, in place of {asked}")
    saving = "the suite saves and evaluates when its checks need it"
    others = {
        saving: f"{UNSET[saving]} save_steps eval_steps",
        "runs are written to a scratch folder": "output_dir",
        "`--backend` and `--recipe` choose them": "backend recipe",
    }
    for why, names in (UNSET | others).items():
        if given := [name for name in names.split() if _is_given(config, name)]:
            said.append(f"{', '.join(given)}: overridden, since {why}")
    if config.deterministic is None:
        said.append("deterministic: it is on, since the checks compare runs bit for bit")
    if config.torch_compile:
        said.append("torch_compile: only the check `compiled` compiles, and the others run eagerly")
    if config.fp8 and config.fp8_enable_fsdp_float8_all_gather:
        said.append("fp8_enable_fsdp_float8_all_gather: it is off for a backend that lacks it")
    said.append(
        "the check `gradient` takes one float32 SGD step on the plain cross entropy, "
        "in place of the config's precision, optimizer and loss"
    )
    return said


def _is_given(config: Config, name: str) -> bool:
    if name == "recipe":  # `fp8: true` fills in the default
        return config.recipe not in (None, "current")
    return name in config.model_fields_set and bool(getattr(config, name))
