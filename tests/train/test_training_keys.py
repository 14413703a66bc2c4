"""axolotl's less common keys each train a tiny model. Several keys share a run."""

import json

import pytest
import torch
import transformers
import yaml
from families import make_family, make_mxfp4
from sample_model import rows
from trainings import trainer

from bitproof.train.config.optimizer_names import PACKAGES
from bitproof.train.output.state import read_summary

SHORT = {"max_steps": 4, "warmup_steps": 0, "save_steps": 2, "val_set_size": 0}
NO_FP8 = {"fp8": False, "fp8_enable_fsdp_float8_all_gather": False}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return make_family(tmp_path_factory.mktemp("keys"), "llama", **SHORT)


@pytest.fixture(scope="module")
def train(config):
    """Trains on the module's config with these keys changed, and returns the losses and output."""
    base = yaml.safe_load(config.read_text())
    with trainer(config) as start:

        def run(out, *flags, code=0, **keys):
            config.write_text(yaml.safe_dump(base | keys))
            ended = start(out, *flags)
            assert ended.code == code, ended.output
            return [] if code else [step.loss for step in read_summary(out).steps], ended.output

        yield run


def weights(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()


def jsonl(file, content):
    file.write_text("".join(json.dumps(row) + "\n" for row in content))
    return str(file)


def assert_resumes_exactly(train, folder, losses, **keys):
    flags = "--num-processes=2", f"--resume-from-checkpoint={folder / 'checkpoint-2'}"
    again = folder.with_name("again")
    assert train(again, *flags, **keys)[0] == losses
    torch.testing.assert_close(weights(again), weights(folder), atol=0, rtol=0)


@pytest.mark.slow
def test_chats_on_part_of_a_model_with_an_8_bit_optimizer(train, config, tmp_path):
    def chat(row):
        answer = {"role": "gpt", "content": f"<think>count</think>{row['output']}", "on": True}
        question = {"role": "human", "content": row["instruction"], "why": None}
        return {"system": "be brief", "functions": [], "messages": [question, answer]}

    data = {
        "path": jsonl(tmp_path / "chats.jsonl", map(chat, rows(0, 48))),
        "type": "chat_template",
        "field_tools": "functions",
        "field_thinking": "why",
        "template_thinking_key": "reasoning_content",
        "split_thinking": True,
        "drop_system_message": True,
        "message_field_training": "on",
        "train_on_eot": "all",
    }
    keys = {
        "datasets": [data],
        "chat_template": "qwen3",
        "chat_template_kwargs": {"enable_thinking": True},
        "special_tokens": {"eos_token": "<|im_end|>"},
        "tokens": [f"<{i}>" for i in range(100)],
        "resize_token_embeddings_to_32x": True,
        "mean_resizing_embeddings": True,
        "cls_model_config": "LlamaConfig",
        "unfrozen_parameters": ["model.layers.1.*", "lm_head", "embed_tokens"],
        "optimizer": "adamw_bnb_8bit",
        "curriculum_sampling": True,
        "use_eaft": True,
        "eaft_alpha": 0.5,
        "eaft_k": 8,
    }
    out = tmp_path / "out"
    losses, said = train(out, "--num-processes=2", **keys)
    assert losses[-1] < losses[0]
    assert "10 of 21 weights train, and no name starts with embed_tokens" in said
    before, after = weights(config.parent / "model"), weights(out)
    moved = {name for name, old in before.items() if not torch.equal(after[name][: len(old)], old)}
    assert moved == {name for name in before if name.startswith(("model.layers.1.", "lm_head"))}
    assert len(after["lm_head.weight"]) == 544
    eos = transformers.AutoTokenizer.from_pretrained(out).convert_tokens_to_ids("<|im_end|>")
    assert json.loads((out / "config.json").read_text())["eos_token_id"] == eos
    assert eos in json.loads((out / "generation_config.json").read_text())["eos_token_id"]

    resume = f"--resume-from-checkpoint={out / 'checkpoint-2'}"
    assert "resumes only on the 2 shard(s)" in train(tmp_path / "one", resume, code=2, **keys)[1]


def test_pretraining_from_scratch_under_qat(train, tmp_path):
    texts = ({"body": row["output"] * 4} for row in rows(0))
    corpus = {"path": jsonl(tmp_path / "corpus.jsonl", texts), "text_column": "body", "skip": 1}
    keys = NO_FP8 | {
        "datasets": None,
        "pretraining_dataset": [corpus],
        "pretrain_multipack_attn": True,
        "reinit_weights": True,
        "pad_to_multiple_of": 128,
        "optimizer": "adamw_torch_8bit",
    }
    fp4 = {"weight_dtype": "nvfp4", "activation_dtype": "nvfp4", "group_size": 16}
    plain, _ = train(tmp_path / "plain", **keys)
    losses, said = train(tmp_path / "qat", qat=fp4 | {"fake_quant_after_n_steps": 2}, **keys)
    assert losses[:2] == plain[:2]
    assert losses[2] != plain[2]
    assert losses[-1] < losses[0]
    assert "qat rounds its weight to nvfp4, and its input to nvfp4" in said


@pytest.mark.slow
def test_muon_on_tokenized_rows_and_a_model_with_mxfp4_experts(train, tmp_path):
    source = yaml.safe_load(make_mxfp4(tmp_path).read_text())
    keys = {key: value for key, value in source.items() if "model" in key}
    tokenized = [{"input_ids": [*range(9, 99)], "labels": [*range(9, 99)]}] * 32
    keys["datasets"] = [{"path": jsonl(tmp_path / "ids.jsonl", tokenized)}]
    losses, _ = train(out := tmp_path / "out", "--num-processes=2", optimizer="muon", **keys)
    assert losses[-1] < losses[0]
    assert "quantization_config" not in json.loads((out / "config.json").read_text())
    assert weights(out)["model.layers.0.mlp.experts.down_proj"].unique().numel() > 2


@pytest.mark.slow
@pytest.mark.parametrize("name", [*PACKAGES, "muon"])
def test_each_optimizer_trains_shards_in_fp8_and_resumes(train, tmp_path, name):
    keys = {"optimizer": name}
    if name == "adamw_8bit":  # it is another name of adamw_bnb_8bit, so this run varies more
        keys["unfrozen_parameters"] = ["model.layers.1"]
    losses, _ = train(tmp_path / "out", "--num-processes=2", **keys)
    assert losses[-1] < losses[0]
    assert_resumes_exactly(train, tmp_path / "out", losses, **keys)


@pytest.mark.slow
@pytest.mark.parametrize(("weight", "inputs"), [("int4", "int8"), ("fp8", "fp8"), ("mxfp4", None)])
def test_each_kind_of_qat_trains_shards(train, tmp_path, weight, inputs):
    keys = NO_FP8 | {"qat": {"weight_dtype": weight, "activation_dtype": inputs}}
    losses, _ = train(tmp_path / "out", "--num-processes=2", gradient_checkpointing=True, **keys)
    assert losses[-1] < losses[0]
