"""Problems of a config whose keys are each valid: conflicts among them, and missing files."""

from collections.abc import Iterator
from pathlib import Path

from bitproof.errors import BadInput, unknown
from bitproof.files import expand_user
from bitproof.recipes import RECIPES
from bitproof.train import freezing
from bitproof.train.config.schema import Config, Qat
from bitproof.train.data import locations, templates

# For each dtype of weights under `qat`, the dtypes that its activations may have.
_QAT_ACTIVATIONS = {
    "int4": (None, "int8", "float8_e4m3fn"),
    "float8_e4m3fn": ("float8_e4m3fn",),
    "nvfp4": (None, "nvfp4"),
    "mxfp4": (None, "mxfp4"),
}
_FP4_BLOCKS = {"nvfp4": 16, "mxfp4": 32}


def conflicts(config: Config) -> Iterator[str]:
    for one, other in (
        ("warmup_steps", "warmup_ratio"),
        ("save_steps", "saves_per_epoch"),
        ("eval_steps", "evals_per_epoch"),
        ("val_set_size", "test_datasets"),
        ("datasets", "pretraining_dataset"),
        ("val_set_size", "pretraining_dataset"),
        ("qat", "fp8"),
    ):
        if getattr(config, one) and getattr(config, other):
            yield f"{one}: give it or {other}, not both"
    for kind in ("save", "eval"):
        strategy, steps = (getattr(config, f"{kind}_{key}") for key in ("strategy", "steps"))
        if steps and strategy == "epoch":
            yield f"{kind}_steps: it needs `{kind}_strategy: steps`"
        if strategy == "steps" and not (steps or getattr(config, f"{kind}s_per_epoch")):
            yield f"{kind}_strategy: `steps` needs {kind}_steps"
    for name in ("val_set_size", "save_steps", "eval_steps", "logging_steps"):
        if (value := getattr(config, name) or 0) > 1 and value % 1:
            yield f"{name}: expected a fraction below 1, or a whole number, not {value}"
    if config.recipe and config.recipe not in RECIPES:
        yield f"recipe: {unknown('recipe', config.recipe, RECIPES)}"
    if config.recipe and not config.fp8:
        yield "recipe: `fp8: false` contradicts it"
    if config.fp8_enable_fsdp_float8_all_gather and config.fp8:
        if config.fsdp_version != 2:
            yield "fp8_enable_fsdp_float8_all_gather: it needs `fsdp_version: 2`"
        if config.recipe == "delayed":
            yield "fp8_enable_fsdp_float8_all_gather: delayed scaling gathers in high precision"
    if config.auto_resume_from_checkpoints and config.save_only_model:
        yield "auto_resume_from_checkpoints: with save_only_model, no checkpoint can be resumed"
    for data in (*config.datasets, *config.test_datasets):
        try:
            if data.type == "chat_template":
                templates.choose(config, data, own="the tokenizer's")
        except BadInput as error:
            yield f"chat_template: {error}"
    if config.pretraining_dataset and not config.max_steps:
        yield "pretraining_dataset: it needs max_steps, which says how much of it to read"
    options = config.model_quantization_config_kwargs
    if config.model_quantization_config and not (options and options.dequantize):
        yield (
            "model_quantization_config: bitproof keeps float32 master weights, "
            "so model_quantization_config_kwargs needs `dequantize: true`"
        )
    for pattern in config.unfrozen_parameters:
        try:
            freezing.compiled(pattern)
        except BadInput as error:
            yield f"unfrozen_parameters: {error}"
    if config.qat:
        yield from _qat_conflicts(config.qat)


def _qat_conflicts(qat: Qat) -> Iterator[str]:
    weights = qat.weight_dtype
    if qat.activation_dtype not in (allowed := _QAT_ACTIVATIONS[weights]):
        choices = " or ".join(dtype or "none" for dtype in allowed)
        yield f"qat.activation_dtype: {weights} weights take {choices}"
    if qat.group_size != (block := _FP4_BLOCKS.get(weights, qat.group_size)):
        yield f"qat.group_size: {weights} needs {block}, not {qat.group_size}"


def missing(config: Config) -> Iterator[str]:
    """Problems with the files and folders that the config names."""
    if config.base_model.startswith((".", "/", "~")):
        config.base_model = str(expand_user(config.base_model))
        if not Path(config.base_model, "config.json").is_file():
            yield f"base_model: {config.base_model} is not a folder with a config.json"
    if (folder := config.resume_from_checkpoint) and not folder.is_dir():
        yield f"resume_from_checkpoint: {folder} is not a folder"
    if config.output_dir.exists() and not config.output_dir.is_dir():
        yield f"output_dir: {config.output_dir} is not a folder"
    for key, data in config.data_sets().items():
        try:
            locations.local_files(data)
        except BadInput as error:
            yield f"{key}.path: {error}"
