"""The chat formats that a config may name, as Jinja. They render text, and no tools or calls."""

_END = r"'<|im_end|>\n'"
_CHATML_TURN = r"'<|im_start|>' + m.role + '\n' + m.content + " + _END
_CHATML_REPLY = r"'<|im_start|>assistant\n'"
# Qwen shows the results of consecutive tools as one turn of the user.
_QWEN_TURN = (
    r"('' if loop.previtem and loop.previtem.role == 'tool' else '<|im_start|>user')"
    r" + '\n<tool_response>\n' + m.content + '\n</tool_response>'"
    f" + ('' if loop.nextitem and loop.nextitem.role == 'tool' else {_END})"
    f" if m.role == 'tool' else {_CHATML_TURN}"
)
_QWEN_SYSTEM = "You are Qwen, created by Alibaba Cloud. You are a helpful assistant."
_AFTER_SYSTEM = "loop.previtem and loop.previtem.role == 'system'"


def _template(turn: str, reply: str = "''", start: str = "''", setup: str = "") -> str:
    """Each of the first three is a Jinja expression.

    `start` opens the chat, `turn` renders the message `m`, and `reply` prompts for an answer.
    """
    loop = "{% for m in messages %}{{ " + turn + " }}{% endfor %}"
    return setup + "{{ " + start + " }}" + loop + "{{ " + reply + " if add_generation_prompt }}"


def _by_role(**turns: str) -> str:
    """An expression that renders each of the given roles in its own way, and fails on others."""
    cases = "".join(f"({turn}) if m.role == '{role}' else " for role, turn in turns.items())
    return cases + "raise_exception('this format has no role ' + m.role)"


def _chatml_with_system(default: str, turn: str = _CHATML_TURN) -> str:
    system = r"'<|im_start|>system\n" + default + "' + " + _END
    return _template(turn, _CHATML_REPLY, f"({system}) if messages[0].role != 'system'")


# Gemma has no system role: that text opens the first user turn.
_GEMMA = _template(
    r"'<start_of_turn>user\n' + m.content + '\n\n' if m.role == 'system' else"
    f" ('' if {_AFTER_SYSTEM} else"
    r" '<start_of_turn>' + m.role | replace('assistant', 'model') + '\n')"
    r" + m.content | trim + '<end_of_turn>\n'",
    r"'<start_of_turn>model\n'",
    start="bos_token",
)
# Qwen3 shows reasoning only after the last question, and the final answer always has the block.
_QWEN3 = _template(
    r"'<|im_start|>assistant\n' + answer(m, loop)"
    f" + {_END} if m.role == 'assistant' else {_QWEN_TURN}",
    _CHATML_REPLY
    + r" + ('<think>\n\n</think>\n\n' if enable_thinking is false else '<think>\n\n')",
    setup="{% macro answer(m, at) %}"
    "{% set inline = m.reasoning_content is not string and '</think>' in m.content %}"
    "{% set parts = m.content.split('</think>') %}"
    "{% set thought = parts[0].split('<think>')[-1] if inline else m.reasoning_content or '' %}"
    r"{% set text = parts[-1].lstrip('\n') if inline else m.content %}"
    "{% set roles = messages | map(attribute='role') | list %}"
    "{% set current = 'user' in roles and 'user' not in roles[at.index:] %}"
    r"{{ '<think>\n' + thought.strip('\n') + '\n</think>\n\n' + text.lstrip('\n')"
    r" if current and (at.last or thought.strip('\n')) else text }}"
    "{% endmacro %}",
)
_PHI_TURN = r"'<|' + m.role + '|>\n' + m.content + '<|end|>\n'"

NAMED = {
    "alpaca": _template(
        "("
        + _by_role(
            system="m.content",
            user=r"'### Instruction:\n' + m.content",
            assistant=r"'### Response:\n' + m.content + eos_token",
        )
        + r") + ('' if loop.last else '\n\n')",
        r"'\n\n### Response:\n'",
        start="bos_token",
    ),
    "chatml": _template(_CHATML_TURN, _CHATML_REPLY),
    "cohere": _template(
        "'<|START_OF_TURN_TOKEN|>' + ("
        + _by_role(
            system="'<|SYSTEM_TOKEN|>' + m.content",
            user="'<|USER_TOKEN|>' + m.content | trim",
            assistant="'<|CHATBOT_TOKEN|>' + m.content | trim",
        )
        + ") + '<|END_OF_TURN_TOKEN|>'",
        "'<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>'",
        start="bos_token",
    ),
    "deepseek_v2": _template(
        _by_role(
            system=r"m.content + '\n\n'",
            user="'<\uff5cUser\uff5c>' + m.content",
            assistant="'<\uff5cAssistant\uff5c>' + m.content + eos_token",
        ),
        "'<\uff5cAssistant\uff5c>'",
        start="bos_token",
    ),
    "falcon_h1": _template(_CHATML_TURN, _CHATML_REPLY, start="bos_token"),
    "gemma": _GEMMA,
    "gemma3": _GEMMA,
    "gemma3n": _GEMMA,
    "llama3": _template(
        r"'<|start_header_id|>' + m.role + '<|end_header_id|>\n\n'"
        r" + m.content | trim + '<|eot_id|>'",
        r"'<|start_header_id|>assistant<|end_header_id|>\n\n'",
        start="bos_token",
    ),
    "llama4": _template(
        r"'<|header_start|>' + m.role + '<|header_end|>\n\n' + ("
        + _by_role(system="m.content | trim", user="m.content", assistant="m.content")
        + ") + '<|eot|>'",
        r"'<|header_start|>assistant<|header_end|>\n\n'",
        start="bos_token",
    ),
    "mistral_v1": _template(
        _by_role(
            system=r"' [INST] ' + m.content + '\n\n'",
            user=f"('' if {_AFTER_SYSTEM} else ' [INST] ') + m.content + ' [/INST]'",
            assistant="' ' + m.content + eos_token",
        ),
        start="bos_token",
    ),
    "phi_3": _template(
        _by_role(
            system=_PHI_TURN,
            user=_PHI_TURN + r" + '<|assistant|>\n'",
            assistant=r"m.content + '<|end|>\n'",
        ),
        start="bos_token",
    ),
    "phi_35": _template(
        _by_role(system=f"{_PHI_TURN} if m.content", user=_PHI_TURN, assistant=_PHI_TURN),
        r"'<|assistant|>\n'",
    ),
    "qwen2_vl": _chatml_with_system("You are a helpful assistant."),
    "qwen3": _QWEN3,
    "qwen3_5": _QWEN3,
    "qwen_25": _chatml_with_system(_QWEN_SYSTEM, _QWEN_TURN),
}
# The formats that differ under `Rules.bare_chats`.
BARE = {"qwen_25": _chatml_with_system(_QWEN_SYSTEM)}
