"""Chat templates that a config may name. They render text turns, and no tool calls."""

from bitproof.errors import BadInput, unknown
from bitproof.train.config import Config, Dataset


def _template(turn: str, opening: str, start: str = "") -> str:
    loop = "{% for m in messages %}{{ " + turn + " }}{% endfor %}"
    return start + loop + "{% if add_generation_prompt %}{{ '" + opening + "' }}{% endif %}"


_CHATML = r"'<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n'", r"<|im_start|>assistant\n"
_QWEN_SYSTEM = "You are Qwen, created by Alibaba Cloud. You are a helpful assistant."
NAMED = {
    "chatml": _template(*_CHATML),
    "qwen_25": _template(
        *_CHATML,
        start="{% if messages[0].role != 'system' %}"
        r"{{ '<|im_start|>system\n" + _QWEN_SYSTEM + r"<|im_end|>\n' }}{% endif %}",
    ),
    "llama3": _template(
        r"'<|start_header_id|>' + m.role + '<|end_header_id|>\n\n'"
        r" + m.content | trim + '<|eot_id|>'",
        r"<|start_header_id|>assistant<|end_header_id|>\n\n",
        start="{{ bos_token }}",
    ),
    # Gemma has no system role: that text opens the first user turn.
    "gemma3": _template(
        r"'<start_of_turn>user\n' + m.content + '\n\n' if m.role == 'system' else"
        r" ('' if loop.previtem and loop.previtem.role == 'system' else"
        r" '<start_of_turn>' + m.role | replace('assistant', 'model') + '\n')"
        r" + m.content | trim + '<end_of_turn>\n'",
        r"<start_of_turn>model\n",
        start="{{ bos_token }}",
    ),
}
_OWN = "tokenizer_default"


def choose(config: Config, data: Dataset, own: str | None) -> str:
    """The Jinja text for a data set. `own` is the tokenizer's template, if it has one."""
    if jinja := data.chat_template_jinja or (not data.chat_template and config.chat_template_jinja):
        return jinja
    name = data.chat_template or config.chat_template
    if name == "jinja":
        raise BadInput("`jinja` needs chat_template_jinja")
    if name == _OWN:
        if not own:
            raise BadInput(f"the tokenizer has none: set chat_template to {' or '.join(NAMED)}")
        return own
    named = name.removeprefix(f"{_OWN}_fallback_")
    if named not in NAMED:
        raise unknown("template", name, [_OWN, "jinja", *NAMED])
    return own if own and named != name else NAMED[named]
