"""What the trainer relies on in transformers, where a change of version could go unnoticed."""

import pytest
import torch
import transformers
from families import make_family, make_mxfp4
from sample_model import make_config

from bitproof.errors import BadInput
from bitproof.train.config.resolve import load_config
from bitproof.train.config.schema import SpecialTokens
from bitproof.train.data.samples import load_tokenizer
from bitproof.train.model import check_isolation, load_model


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """Its model is saved in bf16, as most models on the hub are."""
    config = load_config(make_config(tmp_path_factory.mktemp("model")))
    model = transformers.AutoModelForCausalLM.from_pretrained(config.base_model)
    model.bfloat16().save_pretrained(config.base_model)
    return config


@pytest.mark.parametrize("empty", [False, True])
@pytest.mark.parametrize("added", [0, 600])
def test_weights_are_float32_and_stay_tied(config, empty, added):
    tokenizer = load_tokenizer(
        config.model_copy(update={"tokens": [f"<{i}>" for i in range(added)]})
    )
    model = load_model(config, tokenizer, None, empty=empty)
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert model.get_input_embeddings().num_embeddings >= len(tokenizer)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_packed_samples_are_isolated_and_a_leak_is_refused(config, attention):
    config = config.model_copy(update={"attn_implementation": attention})
    model = load_model(config, load_tokenizer(config), None)
    assert model.config._attn_implementation == attention
    check_isolation(model)

    def ignore_positions(_, args, kwargs):
        return args, kwargs | {"position_ids": None}

    model.register_forward_pre_hook(ignore_positions, with_kwargs=True)
    with pytest.raises(BadInput, match="a packed sample sees those before it"):
        check_isolation(model)


def loaded(config, **keys):
    config = config.model_copy(update=keys)
    tokenizer = load_tokenizer(config)
    return load_model(config, tokenizer, None), tokenizer


def test_a_changed_eos_is_saved_as_the_stop_token(config, tmp_path):
    model, tokenizer = loaded(config, special_tokens=SpecialTokens(eos_token="<|im_end|>"))
    model.save_pretrained(tmp_path)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert saved.config.eos_token_id == tokenizer.eos_token_id != 0
    assert saved.generation_config.eos_token_id == [tokenizer.eos_token_id, 0]
    assert saved.get_input_embeddings().padding_idx is None


def test_added_embeddings_fill_a_multiple_of_32_and_may_start_at_the_mean(config):
    keys = {"tokens": [f"<{i}>" for i in range(100)], "resize_token_embeddings_to_32x": True}
    model, tokenizer = loaded(config, **keys)
    drawn = model.get_input_embeddings().weight
    assert len(drawn) == 544 > len(tokenizer) > 512
    near = loaded(config, mean_resizing_embeddings=True, **keys)[0].get_input_embeddings().weight
    torch.testing.assert_close(near[-1], near[:512].mean(0), atol=1e-4, rtol=0)
    assert not torch.allclose(drawn[-1], near[-1], atol=1e-2)


@pytest.mark.parametrize("kind", ["AutoModelForCausalLM", "LlamaForCausalLM"])
def test_reinitialized_weights_follow_the_seed_and_not_the_files(config, kind):
    def head(**keys):
        return loaded(config, model_type=kind, **keys)[0].lm_head.weight

    assert torch.equal(head(reinit_weights=True, seed=1), head(reinit_weights=True, seed=1))
    assert not torch.allclose(head(reinit_weights=True, seed=1), head(), atol=1e-2)


def test_patterns_match_from_the_start_of_axolotls_names(tmp_path):
    config = load_config(make_family(tmp_path, "gemma3_vision"))
    model, _ = loaded(config, unfrozen_parameters=["model.language_model.layers.[1]+.mlp.*", "mlp"])
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    assert len(trained) == 3
    assert all(name.startswith("model.language_model.layers.1.mlp.") for name in trained)
    check_isolation(model)
    with pytest.raises(BadInput, match="no pattern matches"):
        loaded(config, unfrozen_parameters=["mlp"])


def test_mxfp4_experts_are_dequantized_to_float32(tmp_path):
    config = load_config(make_mxfp4(tmp_path))
    model, _ = loaded(config)
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    assert model.model.layers[0].mlp.experts.down_proj.unique().tolist() == [-1 / 64, 1.5 / 64]
