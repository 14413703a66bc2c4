"""Chat rows reach their template whole, and the loss counts the turns that axolotl's counts."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sample_model import EOS, make_config

from bitproof.errors import BadInput
from bitproof.train.config.migration import from_version_1
from bitproof.train.config.resolve import load_config
from bitproof.train.config.schema import Dataset
from bitproof.train.data.named_templates import NAMED
from bitproof.train.data.samples import prepare

END = "<|im_end|>"
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"maximum": 9}}}
CALL = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
# It reads everything that a row can hold.
RICH = (
    "{{ tools | tojson if tools }}{{ 'brief ' if brief }}{% for m in messages %}[{{ m.role }}]"
    "{{ m.name }}{{ '(' + m.thinking + ')' if m.thinking }}{{ m.content }}"
    "{{ m.tool_calls[0].function.arguments | tojson if m.tool_calls }}" + END + "{% endfor %}"
)


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


HELLO = [turn("user", "hi"), turn("assistant", "yo")]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    keys = {"tokens": [END], "eot_tokens": [END], "val_set_size": 0, "sequence_len": 512}
    return load_config(make_config(tmp_path_factory.mktemp("chats"))).model_copy(update=keys)


@pytest.fixture
def chat(config, tmp_path):
    """The text of one row, the part of it that the loss counts, and what was reported."""

    def prepared(row, template="chatml", *, version_1=False, parquet=False, top=None, **keys):
        row = row if isinstance(row, dict) else {"messages": row}
        file = tmp_path / ("a.parquet" if parquet else "a.jsonl")
        if parquet:
            pq.write_table(pa.Table.from_pylist([row]), file)
        else:
            file.write_text(json.dumps(row))
        keys["chat_template" if template in NAMED else "chat_template_jinja"] = template
        datasets = [Dataset(path=str(file), type="chat_template", **keys)]
        own = config.model_copy(update={"datasets": datasets} | (top or {}))
        data = prepare(from_version_1(own) if version_1 else own)
        tokens, decode = data.train.tokens, data.tokenizer.decode
        return decode(tokens), decode(tokens[data.train.labelled]), "\n".join(data.report[1:])

    return prepared


def test_reasoning_is_rendered_and_trained(chat):
    messages = [HELLO[0], turn("assistant", "yo", reasoning_content="hm")]
    text, counted, _ = chat(messages, "qwen3")
    assert text.endswith(f"assistant\n<think>\nhm\n</think>\n\nyo{END}\n")
    assert counted == f"hm\n</think>\n\nyo{END}"
    assert "<think>\n\n</think>" in chat(messages, "qwen3", version_1=True)[0]
    assert "reasoning_content, which the chat template leaves out" in chat(messages)[2]


def test_reasoning_may_have_other_names_or_lie_inside_the_content(chat):
    keys = {"field_thinking": "why", "template_thinking_key": "thinking"}
    want = f"(hm)yo{END}"
    assert chat([HELLO[0], turn("assistant", "yo", why="hm")], RICH, **keys)[1] == want
    inline = [HELLO[0], turn("assistant", "<reasoning> hm </reasoning> yo")]
    assert chat(inline, RICH, split_thinking=True, **keys)[1] == want


def test_a_system_column_opens_a_chat_that_has_no_system_turn(chat):
    row = {"system": "be", "messages": HELLO}
    assert chat(row, RICH)[0] == f"[system]be{END}[user]hi{END}[assistant]yo{END}"
    assert chat(row | {"messages": [turn("system", "own"), *HELLO]}, RICH)[0].count("system") == 1
    for without in ({"drop_system_message": True}, {"version_1": True}):
        assert chat(row, RICH, **without)[0].startswith("[user]")


def test_a_template_that_refuses_the_system_column_trains_without_it_and_says_so(chat):
    strict = "{{ raise_exception('no system') if messages[0].role == 'system' }}" + RICH
    text, _, said = chat({"system": "be", "messages": HELLO}, strict)
    assert text.startswith("[user]")
    assert "1 rows keep only role and content" in said
    assert "no system" in said


@pytest.mark.parametrize("form", ["json", "text", "parquet"])
def test_tools_and_calls_reach_the_template_with_their_numbers(chat, form):
    calling = {"role": "assistant", "tool_calls": [CALL]}
    messages = [HELLO[0], calling, turn("tool", "2", name="add:"), HELLO[1]]
    row = {"functions": json.dumps([TOOL]) if form == "text" else [TOOL], "messages": messages}
    text, counted, said = chat(row, RICH, parquet=form == "parquet", field_tools="functions")
    assert text.startswith(json.dumps([TOOL]))
    assert "[tool]add:2" in text
    assert (counted, said) == (f'{{"a": 1}}{END}yo{END}', "")


def test_tools_that_a_template_leaves_out_are_named_and_calls_are_refused(chat):
    assert (
        "tools, which the chat template leaves out" in chat({"tools": [TOOL], "messages": HELLO})[2]
    )
    with pytest.raises(BadInput, match=r"line 1: .* leaves out tool calls.*tokenizer_default"):
        chat([HELLO[0], turn("assistant", "", tool_calls=[CALL])])


def test_roles_to_train_may_use_the_datas_own_names(chat):
    messages = [turn("human", "hi"), turn("gpt", "yo")]
    assert chat(messages, roles_to_train=["gpt"])[1] == f"yo{END}"


def test_a_role_that_is_spelt_another_way_is_counted(chat):
    _, counted, said = chat([HELLO[0], turn("Assistant", "no"), *HELLO])
    assert counted == f"yo{END}"
    assert "1 rows have an unknown role" in said


def test_a_message_may_say_whether_it_is_trained(chat):
    messages = [turn("user", "a", on=1), turn("assistant", "b", on=0), *HELLO]
    assert chat(messages, message_field_training="on")[1] == f"a{END}yo{END}"


@pytest.mark.parametrize(
    ("keys", "want"),
    [
        ({}, f"yo{END}{EOS}yo{END}{EOS}"),
        ({"version_1": True}, f"yo{END}yo{END}"),
        ({"train_on_eos": "last", "train_on_eot": "turn"}, f"yo{END}yo{END}{EOS}"),
        ({"train_on_eos": "none", "train_on_eot": "all"}, f"{END}yo{END}{END}yo{END}"),
    ],
    ids=range(4),
)
def test_the_end_of_a_turn_and_the_eos_after_it_are_each_trained(chat, keys, want):
    assert chat(HELLO * 2, RICH.replace(END, END + EOS), **keys)[1] == want


def test_content_in_parts_is_joined_and_other_parts_are_refused(chat):
    parts = [{"type": "text", "text": "y"}, {"type": "text", "text": "o"}]
    assert chat([HELLO[0], turn("assistant", parts)]) == chat(HELLO)
    for part, said in (({"type": "image"}, "'image'"), ({"text": "a", "weight": 0}, "`weight`")):
        with pytest.raises(BadInput, match=said):
            chat([HELLO[0], turn("assistant", [part])])


def test_a_template_may_be_a_file_and_take_options(chat, tmp_path):
    (file := tmp_path / "mine.jinja").write_text(RICH)
    top = {"chat_template_kwargs": {"brief": True}}
    assert chat(HELLO, str(file), top=top)[0] == f"brief [user]hi{END}[assistant]yo{END}"


FORMATS = {
    "alpaca": "^s\n\n### Instruction:\nhi\n\n### Response:\nyo$",
    "chatml": "<|im_start|>system\ns<|im_end|>\n<|im_start|>user\nhi<|im_end|>\n",
    "cohere": "<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>yo<|END_OF_TURN_TOKEN|>",
    "deepseek_v2": "^s\n\n<\uff5cUser\uff5c>hi<\uff5cAssistant\uff5c>yo$",
    "falcon_h1": "^<|im_start|>system\ns<|im_end|>\n",
    "gemma": "<start_of_turn>model\nyo<end_of_turn>\n",
    "gemma3": "^<start_of_turn>user\ns\n\nhi<end_of_turn>\n<start_of_turn>model\nyo",
    "gemma3n": "^<start_of_turn>user\ns\n\nhi<end_of_turn>\n<start_of_turn>model\nyo",
    "llama3": "^<|start_header_id|>system<|end_header_id|>\n\ns<|eot_id|>",
    "llama4": "^<|header_start|>system<|header_end|>\n\ns<|eot|>",
    "mistral_v1": "^ [INST] s\n\nhi [/INST] yo$",
    "phi_3": "^<|system|>\ns<|end|>\n<|user|>\nhi<|end|>\n<|assistant|>\nyo<|end|>\n",
    "phi_35": "<|user|>\nhi<|end|>\n<|assistant|>\nyo<|end|>\n",
    "qwen2_vl": "<|im_start|>system\ns<|im_end|>\n<|im_start|>user\nhi",
    "qwen3": "hi<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\nyo<|im_end|>\n",
    "qwen3_5": "hi<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\nyo<|im_end|>\n",
    "qwen_25": "<|im_start|>system\ns<|im_end|>\n<|im_start|>user\nhi",
}


@pytest.mark.parametrize("name", NAMED)
def test_named_templates(chat, config, name):
    special = config.special_tokens.model_copy(update={"bos_token": "^", "eos_token": "$"})
    text, counted, _ = chat([turn("system", "s"), *HELLO], name, top={"special_tokens": special})
    assert FORMATS[name] in text
    assert counted.strip().removesuffix(END).removesuffix("$") == "yo"


@pytest.mark.parametrize(("name", "saved"), [("llama3", NAMED["llama3"]), ("jamba", None)])
def test_the_configs_template_is_saved_whatever_the_data(config, name, saved):
    assert (
        prepare(config.model_copy(update={"chat_template": name})).tokenizer.chat_template == saved
    )
