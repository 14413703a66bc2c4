"""Chooses a data set's chat template: the tokenizer's own, a named one, or the config's Jinja."""

import os.path

from bitproof.errors import BadInput
from bitproof.files import expand_user
from bitproof.train.config.schema import Config, Dataset
from bitproof.train.data.named_templates import BARE, NAMED
from bitproof.train.data.text import read_lines

OWN = "tokenizer_default"
USE_OWN = f"`chat_template: {OWN}` takes the model's own, and chat_template_jinja takes a file"


def choose(config: Config, data: Dataset | None, own: str | None) -> str:
    """The Jinja text for a data set, or for the whole config. `own` is the tokenizer's, if any."""
    asks = data if data and (data.chat_template or data.chat_template_jinja) else config
    if asks.chat_template_jinja:
        return _text_of(asks.chat_template_jinja)
    name = asks.chat_template or OWN
    if name == "jinja":
        raise BadInput("`jinja` needs chat_template_jinja")
    if name == OWN:
        if not own:
            raise BadInput(
                f"the tokenizer has none: set chat_template to one of {', '.join(NAMED)}"
            )
        return own
    named = name.removeprefix(f"{OWN}_fallback_")
    # No near name is suggested: `qwen3` and `qwen_25` are spelt alike, and are different formats.
    if named not in NAMED:
        raise BadInput(f"bitproof has no template {named!r}. {USE_OWN}. It has {', '.join(NAMED)}")
    if own and named != name:
        return own
    return (NAMED | BARE if config.rules.bare_chats else NAMED)[named]


def _text_of(jinja: str) -> str:
    """Every template has a brace, so text with none is the path of a file."""
    if "{" in jinja and not os.path.isfile(jinja):  # noqa: PTH113 (pathlib raises if it is long)
        return jinja
    return "".join(read_lines(expand_user(jinja)))
