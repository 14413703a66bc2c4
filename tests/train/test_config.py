"""`bitproof train --check`: each key is honoured, noted or refused, however the file was saved."""

import re
import subprocess
import sys

import pytest
import yaml
from helpers import ROOT, SHARED, command

from bitproof.cli import main
from bitproof.train.config.stand_ins import stand_ins

BASE = """\
base_model: org/model
datasets:
  - path: org/data
    type: alpaca
learning_rate: 1.0e-05
"""


def doubling(value):
    """A few lines of YAML whose aliases expand to 2^40 values."""
    return "k0: &k0 {a: b}\n" + "".join(
        f"k{i + 1}: &k{i + 1} {value.format(i)}\n" for i in range(40)
    )


@pytest.fixture
def check(tmp_path, capsys):
    """The exit code, the resolved config, and what went to stderr."""

    def run(text, *flags, encoding="utf-8"):
        (tmp_path / "config.yaml").write_bytes(text.encode(encoding))
        code = main(["train", str(tmp_path / "config.yaml"), "--check", *flags])
        out, err = capsys.readouterr()
        return code, yaml.safe_load(out), err

    return run


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (BASE, "utf-8-sig"),
        (BASE, "utf-16"),
        (BASE, "utf-32"),
        (BASE.replace("learning_rate", "\ufefflearning_rate"), "utf-8-sig"),
        (BASE.replace("\n", "\r\n"), "utf-8"),
        (BASE.replace("\n", "  \n\n").rstrip(), "utf-8"),
        (BASE.replace("1.0e-05", "1e-5"), "utf-8"),
        (BASE.replace("1.0e-05", "'0.00001'"), "utf-8"),
        (f"---\n{BASE}adapter:\nwarmup_steps: null\nload_in_8bit: False\nfsdp_config:\n", "utf-8"),
    ],
)
def test_a_file_as_people_save_it(check, text, encoding):
    assert check(text, encoding=encoding) == check(BASE)


def test_a_config_from_a_pipe_is_read_whole():
    text = "seed: 7\n" + "# a comment\n" * 1000 + BASE
    words = command("train", "/dev/stdin", "--check")
    run = subprocess.run(words, input=text, capture_output=True, text=True, check=True)
    assert yaml.safe_load(run.stdout)["seed"] == 7


def test_scalars_are_strings_until_their_key_gives_them_a_type(check):
    _, resolved, _ = check(BASE + "seed: 010\nsave_strategy: no\ntokens: [on, 1.10, !!int 3]\n")
    assert (resolved["seed"], resolved["save_strategy"]) == (10, "no")
    assert resolved["tokens"] == ["on", "1.10", "3"]


def test_own_keys_win_over_merged_ones_and_earlier_merges_over_later(check):
    merges = "<<: [{seed: 1, max_steps: 1}, {max_steps: 2}]\n<<: {max_steps: 3, warmup_steps: 3}\n"
    _, resolved, err = check(BASE + "seed: 9\n" + merges)
    assert [resolved[key] for key in ("seed", "max_steps", "warmup_steps")] == [9, 1, 3]
    assert not err


def test_a_key_that_is_given_twice_is_noted(check):
    _, resolved, err = check(BASE + "seed: 1\nseed: 2\n")
    assert resolved["seed"] == 2
    assert "seed: given twice, and line 7" in err


def test_the_resolved_config_resolves_to_itself(check):
    code, resolved, _ = check(BASE + "fp8: true\nfsdp_version: 2\n", "--num-processes", "2")
    assert (code, resolved["recipe"], resolved["dp_shard_size"]) == (0, "current", 2)
    assert check(yaml.safe_dump(resolved))[1] == resolved


def test_all_problems_come_at_once(check):
    wrong = (
        "adapter: lora\ndeepspeed: z3.json\nsequence_lenght: 8\nmax_steps: many\nrecipe: mxfp9\n"
    )
    code, _, err = check(BASE + wrong)
    assert code == 2
    assert "5 problems" in err
    for said in (
        "adapter: not supported",
        "deepspeed: not",
        "mean sequence_len?",
        "max_steps: exp",
    ):
        assert said in err


def test_a_key_with_no_effect_is_named(check):
    code, _, err = check(BASE + "wandb_project: x\nflash_attention: true\n")
    assert code == 0
    assert re.findall(r"note: (\w+): no effect", err) == ["flash_attention", "wandb_project"]


CHAT = BASE.replace("alpaca", "chat_template")
CORPUS = "base_model: org/model\nlearning_rate: 1\npretraining_dataset: org/data\n"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (BASE + "liger_use_token_scaling: true", "axolotl multiplies each token's loss"),
        (BASE + "skip_prepare_dataset: true", "axolotl leaves the rows as they are"),
        (BASE + "streaming: true", "axolotl reads rows as it needs them"),
        (BASE + "sample_packing_eff_est: 0.9", "axolotl estimates the number of steps"),
        (BASE + "average_tokens_across_devices: true", "averages the ranks' mean losses"),
        (BASE + "dp_replicate_size: 2", "axolotl averages the ranks' own means"),
        (BASE + "save_total_limit: 0", "where axolotl keeps 4"),
        (BASE + "cosine_constant_lr_ratio: 0.5", "it needs cosine_min_lr_ratio"),
        (BASE + "sample_packing: true\nmicro_batch_size: 2", "axolotl packs one row"),
        (BASE + "eta_min: 1e-7", "axolotl ignores it too"),
        (BASE + "optimizer: muon", "axolotl's Muon scales the rate differently"),
        (BASE + "chat_template: jamba", "it is not saved with the tokenizer"),
        (CHAT + "chat_template: chatml\nchat_template_jinja: '{{ 1 }}'", "axolotl ignores it"),
        (BASE.replace("org/data", f"{__file__}\n    split: test"), "has no splits, so 'test'"),
        (CORPUS + "max_steps: 1\nsample_packing: true", "documents never see each other"),
    ],
    ids=range(15),
)
def test_a_difference_from_axolotl_is_stated_and_the_config_runs(check, text, said):
    code, _, err = check(text)
    assert code == 0
    assert said in err


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (BASE + "fp32_norms: true", "fp32_norms: not supported"),
        (BASE + "qat: {weight_dtype: nvfp4}", "qat.group_size: nvfp4 needs 16"),
        (BASE + "qat: {weight_dtype: fp8}", "qat.activation_dtype: float8_e4m3fn weights"),
        (BASE + "qat: {weight_dtype: int4}\nfp8: true", "qat: give it or fp8"),
        (BASE + "qat: {weight_dtype: int4, quantize_embedding: true}", "embedding: not supp"),
        (BASE + "model_quantization_config: Mxfp4Config", "needs `dequantize: true`"),
        (BASE + "unfrozen_parameters: ['^lm_head.weight$[:32]']", "range of rows"),
        (BASE + "unfrozen_parameters: ['(']", "not a regular expression"),
        (CHAT + "chat_template: jamba", "no template 'jamba'. `chat_template: tokenizer_default`"),
        (CHAT + "chat_template_jinja: absent.jinja", "cannot read absent.jinja"),
        (CORPUS, "it needs max_steps"),
        ("base_model: a\nlearning_rate: 1", "datasets: required"),
    ],
    ids=range(12),
)
def test_what_cannot_be_honoured_is_refused_by_name(check, text, said):
    code, _, err = check(text)
    assert code == 2
    assert said in err
    assert "1 problem:" in err


def test_values_resolve_as_in_axolotl(check):
    held_out = (
        f"[{{path: org/data}}, {{path: {__file__}}}, {{path: 'https://example.invalid/a.csv'}}]"
    )
    keys = "bf16: false\nbfloat16: true\nchat_template_kwargs: {a: false, b: 2, c: low}\n"
    _, resolved, _ = check(f"{BASE}{keys}test_datasets: {held_out}\n")
    assert resolved["bf16"] is True
    assert resolved["chat_template_kwargs"] == {"a": False, "b": 2, "c": "low"}
    assert [data["split"] for data in resolved["test_datasets"]] == ["test", "train", "train"]
    assert check(yaml.safe_dump(resolved))[1] == resolved


def test_what_the_suite_runs_in_place_of_a_config_is_said(tmp_path):
    keys = "plugins: [a.LigerPlugin]\nliger_rope: true\nflash_attention: true\nmax_steps: 900\n"
    keys += "fp8: true\ntorch_compile: true\nsaves_per_epoch: 2\nunfrozen_parameters: [lm_head]\n"
    (path := tmp_path / "config.yaml").write_text(BASE + keys)
    said = "\n".join(stand_ins(path))
    for words in (
        "bitproof's trainer runs in place of axolotl",
        "axolotl's is torchao's tensorwise layer",
        "sdpa runs in place of flash_attention_2",
        "in place of a.LigerPlugin",
        "liger_rope: no effect",
        "30 steps, in place of 900",
        "saves_per_epoch: overridden",
        "unfrozen_parameters: overridden",
        "only the check `compiled` compiles",
    ):
        assert words in said
    assert "resume_from_checkpoint" not in said


def test_flags_override_the_file(check):
    flags = [
        "--learning-rate",
        "3e-4",
        "--recipe=mxfp8",
        "--no-bf16",
        "--fsdp-config.offload-params",
    ]
    _, resolved, _ = check(BASE, *flags)
    assert (resolved["learning_rate"], resolved["fp8"], resolved["bf16"]) == (3e-4, True, False)
    assert resolved["fsdp_config"]["offload_params"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "is not a config"),
        ("a:\n\tb: 1", "line 2.*indented with spaces"),
        ("a: " + "[" * 5000, "over 32 levels"),
        ("a: &a [x, x]\n" + "".join(f"k{i}: &a [*a, *a]\n" for i in range(40)), "config.yaml"),
        ("#" * 2**21, "over the limit of 1 MB"),
        (BASE.replace("org/data", "./absent.jsonl"), "absent.jsonl does not exist"),
        (BASE + "recipe: block\nfp8: false\n", "contradicts"),
        (BASE + "backend: torchao\nrecipe: delayed\n", "no delayed scaling"),
        ("a: &a [*a]\n", "over 32 levels"),
        (doubling("[*k{0}, *k{0}]"), "100000 values"),
        (doubling("{{<<: [*k{0}, *k{0}]}}"), "100000 values"),
        (BASE + "<<: text\n", "merges only mappings"),
        (f"{BASE}---\n{BASE}", "2 YAML documents"),
    ],
    ids=range(13),
)
def test_bad_files_are_refused_by_cause(check, text, said):
    code, _, err = check(text)
    assert code == 2
    assert re.search(said, err)


def test_check_loads_no_torch():
    code = "import sys; from bitproof.cli import main; assert not main(sys.argv[1:])"
    code += "; assert 'torch' not in sys.modules"
    config = ROOT / "examples/fp8-fsdp2.yaml"
    subprocess.run([sys.executable, "-c", code, "train", config, "--check"], check=True)


REFUSED = {
    "distributed-parallel__llama-3_1-8b-hsdp-tp.yaml": "tensor_parallel_size",
    "gpt-oss__gpt-oss-20b-fft-deepspeed-zero3.yaml": "deepspeed",
    "llama-3__3b-fp8-fsdp2.yaml": "",
    "llama-3__fft-8b-liger-fsdp.yaml": "",
    "llama-3__fft-8b.yaml": "",
    "llama-3__qlora-1b.yml": "adapter load_in_4bit",
    "qat_nvfp4__Qwen2.5-72B_baseline.yml": "",
    "streaming__sft.yaml": "",
}


@pytest.mark.parametrize("name", REFUSED)
def test_axolotls_own_examples(check, name):
    if not (file := SHARED / "axolotl-configs" / name).is_file():
        pytest.skip("axolotl's examples are absent (../shared/axolotl-configs)")
    code, _, err = check(file.read_text())
    assert set(re.findall(r"^  (\S+): ", err, re.MULTILINE)) == set(REFUSED[name].split())
    assert code == (2 if REFUSED[name] else 0)
