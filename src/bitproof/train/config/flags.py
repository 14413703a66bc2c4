"""Config keys as flags: `--learning-rate 1e-5`, `--no-fp8`, `--fsdp-config.offload-params`."""

from typing import Any

from bitproof.errors import BadInput
from bitproof.train.config import keys
from bitproof.train.config.document import parse
from bitproof.train.config.schema import Config, Fsdp

_SWITCH_VALUES = ("true", "false", "yes", "no", "on", "off", "1", "0", "auto", "null", "")


def split(words: list[str]) -> tuple[list[str], dict[str, Any]]:
    """Splits a command line into its positional arguments, and the config keys that it sets."""
    positional = []
    values = {}
    rest = [word for word in words if word != "--"]
    while rest:
        word = rest.pop(0)
        if not word.startswith("--"):
            positional.append(word)
            continue
        flag, equals, text = word[2:].partition("=")
        name = flag.replace("-", "_")
        if not equals:
            has_value = bool(rest) and not rest[0].startswith("--")
            if name.startswith("no_"):
                name, text = name[3:], "false"
            elif has_value and (not _is_switch(name) or rest[0].lower() in _SWITCH_VALUES):
                text = rest.pop(0)
            elif name in Config.model_fields and not _is_switch(name):
                raise BadInput(f"{word} needs a value")
            else:
                text = "true"
        structured = text.startswith(("[", "{")) and "jinja" not in name
        values[name] = parse(text, word, []) if structured or text in ("", "null") else text
    return positional, values


def _is_switch(name: str) -> bool:
    outer, _, inner = keys.ALIASES.get(name, name).partition(".")
    field = Fsdp.model_fields.get(inner) if inner else Config.model_fields.get(outer)
    return name in keys.ATTENTION or bool(field and field.annotation in (bool, bool | None))
