"""Turns a YAML document and flags into a config. Every key is honoured, noted or refused."""

import re
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from bitproof.errors import BadInput
from bitproof.train.config import keys, notes, problems
from bitproof.train.config.document import read_document
from bitproof.train.config.schema import (
    Config,
    Dataset,
    Dequantize,
    Fsdp,
    HeldOutDataset,
    PretrainingDataset,
    Qat,
    Recompute,
    Section,
    SpecialTokens,
)
from bitproof.train.data import locations

MAX_SHOWN = 100
_SECTIONS: dict[str, type[Section]] = {
    "datasets": Dataset,
    "test_datasets": HeldOutDataset,
    "pretraining_dataset": PretrainingDataset,
    "qat": Qat,
    "model_quantization_config_kwargs": Dequantize,
    "fsdp_config": Fsdp,
    "special_tokens": SpecialTokens,
    "gradient_checkpointing_kwargs": Recompute,
}
# These take no boolean, but `false` or an empty value turns them off.
_OFF_UNLESS_SET = (
    "qat",
    "pretraining_dataset",
    "unfrozen_parameters",
    "model_quantization_config",
    "model_quantization_config_kwargs",
    "chat_template_kwargs",
)
# These replace a required key that is missing or wrong, so that the others can still be checked.
_PLACEHOLDERS = {"base_model": "?", "learning_rate": 0}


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
                values[name] = [values[name]] if issubclass(section, Dataset) else values[name]
            elif isinstance(given, list):
                values[name] = [
                    self._sift(item, section, f"{name}[{i}].") if isinstance(item, dict) else item
                    for i, item in enumerate(given)
                    if item is not None
                ]
        if not (values.get("datasets") or values.get("pretraining_dataset")):
            self.problems.append("datasets: required")
        config = self._validate(values)
        _fill_defaults(config)
        self.problems += [*problems.conflicts(config), *problems.missing(config)]
        self.notes += [*notes.without_effect(config), *notes.differences(config)]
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
                self.notes.append(
                    f"{name}: no effect here: sdpa runs in place of {kernel}, "
                    "or eager attention in a model that lacks sdpa"
                )
            elif values.setdefault("attn_implementation", kernel) != kernel:
                self.problems.append(f"{name}: another key asks for another attention")
        plugins = values.pop("plugins", None) or []
        for plugin in plugins if isinstance(plugins, list) else [plugins]:
            if keys.matches(str(plugin), keys.SAME_PLUGINS):
                self.notes.append(
                    f"plugins: no effect here: the model's own code runs in place of {plugin}"
                )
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
        if not _is_off(values.pop("bfloat16", None)):
            if values.get("bf16") is not None and _is_off(values["bf16"]):
                self.notes.append("bfloat16: as in axolotl, it overrides `bf16: false`")
            values["bf16"] = True
        for name in _OFF_UNLESS_SET:
            if _is_off(values.get(name)):
                values.pop(name, None)
        if corpora := values.get("pretraining_dataset"):
            corpora = corpora if isinstance(corpora, list) else [corpora]
            values["pretraining_dataset"] = [_corpus(corpus) for corpus in corpora]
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
            elif general in keys.DIFFERENT:
                if not _is_off(value):
                    self.notes.append(f"{shown}: no effect here: {keys.DIFFERENT[general]}")
            elif why := keys.reason(general, keys.NO_EFFECT):
                self.notes.append(f"{shown}: no effect here: {why}")
            else:
                shown = shown if shown.isprintable() else repr(shown)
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
        return Config.model_validate(_PLACEHOLDERS | values)


def _is_off(value: Any) -> bool:
    return not value or str(value).lower() in ("false", "no", "off", "none", "0", "0.0")


def _corpus(given: Any) -> Any:
    """A pretraining data set may be a bare path, and names its `field` with `text_column`."""
    if not isinstance(given, dict):
        return {"path": given}
    return {"field" if key == "text_column" else key: value for key, value in given.items()}


def _suggestion(name: str, section: type[Section]) -> str:
    known = list(section.model_fields)
    if section is Config:
        globs = " ".join([*keys.LACKING.values(), *keys.NO_EFFECT.values(), *keys.ATTENTION])
        known += keys.DIFFERENT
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
    if config.chat_template_jinja and "chat_template" not in config.model_fields_set:
        config.chat_template = "jinja"
    for data in config.test_datasets:
        if "split" not in data.model_fields_set and locations.is_one_table(data):
            data.split = "train"
