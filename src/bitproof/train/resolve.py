"""Turns a YAML document and flags into a config. Every key is honoured, noted or refused."""

import re
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from bitproof.errors import BadInput, unknown
from bitproof.recipes import RECIPES
from bitproof.train import keys, sources, templates
from bitproof.train.config import Config, Dataset, Fsdp, Recompute, Section, SpecialTokens
from bitproof.train.document import read_document
from bitproof.train.paths import expand_user

MAX_SHOWN = 100
_SECTIONS: dict[str, type[Section]] = {
    "datasets": Dataset,
    "test_datasets": Dataset,
    "fsdp_config": Fsdp,
    "special_tokens": SpecialTokens,
    "gradient_checkpointing_kwargs": Recompute,
}
# These replace a required key that is missing or wrong, so that the others can still be checked.
_STAND_INS = {
    "base_model": "?",
    "learning_rate": 0,
    "datasets": [{"path": "?", "type": "alpaca"}],
}


def load_config(path: Path) -> Config:
    resolver = Resolver()
    config = resolver.resolve(read_document(path, resolver.notes), {})
    resolver.refuse_if_any(path)
    return config


class Resolver:
    def __init__(self) -> None:
        self.notes: list[str] = []
        self.problems: list[str] = []

    def resolve(self, document: dict[str, Any], flags: dict[str, Any]) -> Config:
        """Collects problems and does not raise. Call `refuse_if_any` before using the config."""
        values = self._sift(self._translate(self._override(document, flags)), Config, "")
        for name, section in _SECTIONS.items():
            given = values.get(name)
            if isinstance(given, dict):
                values[name] = self._sift(given, section, f"{name}.")
                values[name] = [values[name]] if section is Dataset else values[name]
            elif isinstance(given, list):
                values[name] = [
                    self._sift(item, section, f"{name}[{i}].") if isinstance(item, dict) else item
                    for i, item in enumerate(given)
                    if item is not None
                ]
        config = self._validate(values)
        _fill_defaults(config)
        self.problems += [*_conflicts(config), *_missing(config)]
        self.notes += _without_effect(config)
        return config

    def refuse_if_any(self, source: Path) -> None:
        if count := len(self.problems):
            lines = [f"\n  {problem[:500]}" for problem in self.problems[:MAX_SHOWN]]
            raise BadInput(f"{source} has {count} problem{'s' * (count > 1)}:{''.join(lines)}")

    def _override(self, document: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
        values = self._rename(document)
        if isinstance(old := values.get("fsdp_config"), dict):
            values["fsdp_config"] = {k.removeprefix("fsdp_"): v for k, v in old.items()}
        for flag, value in self._rename(flags).items():
            name, _, inner = flag.partition(".")
            if name not in values and not _is_off(values.get("strict")):
                self.problems.append(f"{name}: not in the file, which has `strict: true`")
            outer = values.get(name) or {}
            if inner and not isinstance(outer, dict):
                self.problems.append(f"{flag}: {name} is not a mapping, so give it whole")
            else:
                values[name] = outer | {inner: value} if inner else value
        return values

    def _rename(self, given: dict[str, Any]) -> dict[str, Any]:
        values = dict(given)
        for old, new in keys.ALIASES.items():
            value = values.pop(old, None)
            if value is not None and values.get(new) not in (None, value):
                self.problems.append(f"{old}: it is another name of {new}, and they differ")
            elif value is not None:
                values[new] = value
        return values

    def _translate(self, values: dict[str, Any]) -> dict[str, Any]:
        """Handles the keys that are honoured, noted or refused depending on their value."""
        asked = {k: v for k, v in keys.ATTENTION.items() if not _is_off(values.pop(k, None))}
        if given := values.pop("attn_implementation", None):
            asked["attn_implementation"] = str(given)
        for name, kernel in asked.items():
            if keys.matches(kernel, keys.SAME_ATTENTION):
                self.notes.append(f"{name}: no effect here: sdpa runs in place of {kernel}")
            elif values.setdefault("attn_implementation", kernel) != kernel:
                self.problems.append(f"{name}: another key asks for another attention")
        plugins = values.pop("plugins", None) or []
        for plugin in plugins if isinstance(plugins, list) else [plugins]:
            if keys.matches(str(plugin), keys.SAME_PLUGINS):
                self.notes.append(f"plugins: no effect here: {plugin} changes no result")
            else:
                self.problems.append(f"plugins: bitproof lacks {plugin}")
        section = values.get("fsdp_config")
        if isinstance(section, dict) and (version := section.pop("version", None)):
            values["fsdp_version"] = values.get("fsdp_version") or version
        if not _is_off(values.pop("fsdp", None)):
            values["fsdp_version"] = values.get("fsdp_version") or 1
        if str(values.get("gradient_checkpointing")).startswith(("offload", "unsloth")):
            self.notes.append("gradient_checkpointing: activations are recomputed, not offloaded")
            values["gradient_checkpointing"] = True
        return values

    def _sift(self, given: dict[str, Any], section: type[Section], prefix: str) -> dict[str, Any]:
        """Returns the honoured keys. Each other key that is set becomes a note or a problem."""
        honoured = {}
        for name, value in given.items():
            shown = prefix + name
            general = re.sub(r"\[\d+\]", "", shown)
            if value is None or value == "":
                continue
            if name in section.model_fields:
                honoured[name] = value
            elif why := keys.reason(general, keys.LACKING):
                if not (_is_off(value) or (keys.matches(name, keys.SIZES) and value == "1")):
                    self.problems.append(f"{shown}: not supported: {why}")
            elif why := keys.reason(general, keys.NO_EFFECT):
                self.notes.append(f"{shown}: no effect here: {why}")
            else:
                self.problems.append(f"{shown}: unknown key.{_suggestion(name, section)}")
        return honoured

    def _validate(self, values: dict[str, Any]) -> Config:
        try:
            return Config.model_validate(values)
        except ValidationError as failure:
            errors = failure.errors()
        for error in errors:
            where = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in error["loc"])[1:]
            said = error["msg"].replace("Input should be", "expected")
            said = f"{said}, not {error['input']!r:.80}"
            self.problems.append(f"{where}: {'required' if error['type'] == 'missing' else said}")
            values.pop(str(error["loc"][0]), None)
        return Config.model_validate(_STAND_INS | values)


def _is_off(value: Any) -> bool:
    return not value or str(value).lower() in ("false", "no", "off", "none", "0", "0.0")


def _suggestion(name: str, section: type[Section]) -> str:
    known = list(section.model_fields)
    if section is Config:
        globs = " ".join([*keys.LACKING.values(), *keys.NO_EFFECT.values(), *keys.ATTENTION])
        known += [key for key in globs.split() if key.isidentifier()]
        for outer, inner in _SECTIONS.items():
            if name in inner.model_fields:
                return f" It belongs under {outer}."
    close = get_close_matches(name[:100].lower().replace("-", "_"), known, n=1)
    return f" Did you mean {close[0]}?" if close else ""


def _fill_defaults(config: Config) -> None:
    """Sets the defaults that depend on other keys."""
    if config.fp8:
        config.recipe = config.recipe or "current"
    elif config.recipe and "fp8" not in config.model_fields_set:
        config.fp8 = True
    if config.fsdp_version:
        config.fsdp_config = config.fsdp_config or Fsdp()
    if config.eval_sample_packing is None:
        config.eval_sample_packing = config.sample_packing
    if config.pad_to_sequence_len is None:
        config.pad_to_sequence_len = config.sample_packing
    config.eval_batch_size = config.eval_batch_size or config.micro_batch_size


def _conflicts(config: Config) -> Iterator[str]:
    for one, other in (
        ("warmup_steps", "warmup_ratio"),
        ("save_steps", "saves_per_epoch"),
        ("eval_steps", "evals_per_epoch"),
        ("val_set_size", "test_datasets"),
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


def _missing(config: Config) -> Iterator[str]:
    """Problems with the files and folders that the config names."""
    if config.base_model.startswith((".", "/", "~")):
        config.base_model = str(expand_user(config.base_model))
        if not Path(config.base_model, "config.json").is_file():
            yield f"base_model: {config.base_model} is not a folder with a config.json"
    if (folder := config.resume_from_checkpoint) and not folder.is_dir():
        yield f"resume_from_checkpoint: {folder} is not a folder"
    if config.output_dir.exists() and not config.output_dir.is_dir():
        yield f"output_dir: {config.output_dir} is not a folder"
    for name in ("datasets", "test_datasets"):
        for i, data in enumerate(getattr(config, name)):
            try:
                sources.local_files(data)
            except BadInput as error:
                yield f"{name}[{i}].path: {error}"


def _without_effect(config: Config) -> Iterator[str]:
    """Notes on keys that are honoured, but have no effect given the other keys."""
    held_out = config.val_set_size or config.test_datasets
    scheduled = config.eval_steps or config.evals_per_epoch or config.eval_strategy == "epoch"
    if held_out and not scheduled:
        yield "val_set_size: rows are held out, but only evals_per_epoch or eval_steps evaluates"
    if config.fsdp_config and config.fsdp_version != 2:
        yield "fsdp_version: FSDP2 runs in place of FSDP1"
    for names, idle, why in (
        ("evals_per_epoch eval_steps", not held_out, "no rows are held out"),
        ("fp8_enable_fsdp_float8_all_gather", not config.fp8, "fp8 is off"),
        ("cosine_*", config.lr_scheduler != "cosine", "the schedule is not cosine"),
        ("warmup_*", config.lr_scheduler == "constant", "`constant` has no warm-up"),
        ("adam_*", config.optimizer == "sgd", "the optimizer is sgd"),
        ("save_steps saves_per_epoch", config.save_strategy == "no", "save_strategy is no"),
    ):
        for name in sorted(config.model_fields_set):
            if idle and keys.matches(name, names) and getattr(config, name):
                yield f"{name}: no effect here: {why}"
