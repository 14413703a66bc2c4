"""Compares the configs of an export and its original, as a loader resolves them."""

import copy
import re
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from bitproof.errors import CannotRun, brief

Settings = dict[str, Any]
# These change nothing that the model computes, or have a check of their own.
_HARMLESS = re.compile(
    r"^_|^(bos|eos|pad)_token_id$|dropout|pdrop$|_version$|^(torch_)?dtype$|^output_|^return_dict$"
    r"|^use_cache$|^(quantization|compression)_config$|^auto_map$|^architectures$|^id2label$"
    r"|^label2id$|^initializer_|^pretraining_tp$|^tie_word_embeddings$|^task_specific_params$"
    r"|^cache_implementation$|_loss_coef$"
)
_ROPE = ("rope_parameters", "rope_scaling")


def model_config(config: Mapping[str, Any]) -> Any:
    """transformers' own class for it, with its defaults. No code of the model's is run."""
    if not find_spec("transformers"):
        raise CannotRun("transformers is not installed")
    import transformers

    family = config.get("model_type")
    if not isinstance(family, str) or family not in transformers.CONFIG_MAPPING:
        raise CannotRun(f"transformers {transformers.__version__} has no model of type {family!r}")
    try:
        return transformers.CONFIG_MAPPING[family](**copy.deepcopy(_without_quantization(config)))
    except Exception as error:
        raise CannotRun(f"transformers refuses the config: {brief(error)}") from None


def differences(export: Mapping[str, Any], original: Mapping[str, Any]) -> tuple[list[str], str]:
    """The settings that differ, and why some others could not be compared, if so."""
    ours, theirs = _flat(export), _flat(original)
    if ours == theirs:
        return [], ""
    try:
        configs = model_config(export), model_config(original)
    except CannotRun as error:
        # Only the lack of a rotary setting is known to matter, whatever the defaults are.
        alone = {key for key in ours.keys() ^ theirs.keys() if (ours | theirs)[key] is not None}
        compared = (ours.keys() & theirs.keys()) | {k for k in alone - set(ours) if "rope" in k}
        unknown = ", ".join(sorted(alone - compared)[:5])
        doubt = unknown and f"only one config has {unknown}, and no default is known: {error}"
    else:
        ours, theirs = (_flat(config.to_dict()) for config in configs)
        # A key that the class does not know, and that only one side has, is a tool's note.
        alone = {key for key in ours.keys() ^ theirs.keys() if "rope" in key}
        compared, doubt = (ours.keys() & theirs.keys()) | alone, ""
    return [
        f"config.json has {key} = {ours.get(key)!r}, and the original {theirs.get(key)!r}"
        for key in sorted(compared)
        if ours.get(key) != theirs.get(key)
    ], doubt


def _without_quantization(config: Mapping[str, Any]) -> Settings:
    return {
        key: _without_quantization(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in ("quantization_config", "compression_config")
    }


def _flat(config: Mapping[str, Any], prefix: str = "") -> Settings:
    """By dotted names, with the rotary settings in their newest spelling."""
    found: Settings = {}
    for key, value in ((str(key), value) for key, value in config.items()):
        if key in _ROPE:
            rope = _flat(value, f"{prefix}{_ROPE[0]}.") if isinstance(value, dict) else {}
            found |= {re.sub(r"\.type$", ".rope_type", name): own for name, own in rope.items()}
        elif key == "rope_theta" and "rope" not in prefix:
            found[f"{prefix}{_ROPE[0]}.{key}"] = value
        elif _HARMLESS.search(key):
            continue
        elif isinstance(value, dict):
            found |= _flat(value, f"{prefix}{key}.")
        else:
            found[prefix + key] = list(value) if isinstance(value, tuple) else value
    return {k: v for k, v in found.items() if not (k.endswith("rope_type") and v == "default")}
