"""What the trainer relies on in transformers, where a change of version could go unnoticed."""

import pytest
import torch
import transformers
from sample_model import make_config

from bitproof.errors import BadInput
from bitproof.train.model import check_isolation, load_model
from bitproof.train.resolve import load_config
from bitproof.train.samples import load_tokenizer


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
