"""Exports a model with llm-compressor or ModelOpt, calibrated on 1,024 tokens.

python export.py ORIGINAL OUT SCHEME...

llm-compressor pins other versions than the tests have, so requirements.txt goes on PYTHONPATH.
"""

import shutil
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

SHAPE = 4, 256
BLOCK = 32  # of each rotation
ROUTERS = "re:.*mlp.gate$"


def calibration_tokens(original, vocabulary):
    if not (original / "tokenizer.json").exists():
        return torch.randint(vocabulary, SHAPE, generator=torch.Generator().manual_seed(7))
    tokenizer = transformers.AutoTokenizer.from_pretrained(original)
    texts = (" ".join(topics[name].split()) for name in ("objects", "naming", "import", "types"))
    return torch.tensor([tokenizer(text[:4000]).input_ids[: SHAPE[1]] for text in texts])


def recipe_of(scheme, family):
    from llmcompressor.modifiers import transform
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform.awq import AWQMapping

    def plain(name, kind=QuantizationModifier, **options):
        return kind(
            targets="Linear", scheme=name, ignore=["lm_head", "embed_out", ROUTERS], **options
        )

    smooth, awq = {}, {}
    if family == "gpt_neox":  # llm-compressor knows no readers for its norms
        readers = {"re:.*input_layernorm$": "re:.*query_key_value$"}
        readers["re:.*post_attention_layernorm$"] = "re:.*dense_h_to_4h$"
        smooth = {"mappings": [[[reader], norm] for norm, reader in readers.items()]}
        awq = {"mappings": [AWQMapping(norm, [reader]) for norm, reader in readers.items()]}
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
    return {
        "plain": lambda: [plain("FP8_DYNAMIC")],
        "static": lambda: [plain("FP8", kv_cache_scheme=cache)],
        "nvfp4": lambda: [plain("NVFP4")],
        "gptq": lambda: [plain("NVFP4", GPTQModifier)],
        "gptq-fp8": lambda: [plain("FP8_DYNAMIC", GPTQModifier)],
        "awq": lambda: [transform.AWQModifier(n_grid=6, **awq), plain("NVFP4A16")],
        "smoothquant": lambda: [
            transform.SmoothQuantModifier(smoothing_strength=0.8, **smooth),
            plain("FP8"),
        ],
        "spinquant": lambda: [
            transform.SpinQuantModifier(rotations=["R1", "R2"], transform_block_size=BLOCK),
            plain("NVFP4A16"),
        ],
        "spinquant-online": lambda: [
            transform.SpinQuantModifier(rotations=["R1", "R2", "R4"], transform_block_size=BLOCK),
            plain("FP8_DYNAMIC"),
        ],
        "quip": lambda: [transform.QuIPModifier(transform_block_size=BLOCK), plain("FP8_DYNAMIC")],
        "cache": lambda: [QuantizationModifier(kv_cache_scheme=cache)],
    }[scheme]()


def by_llm_compressor(model, tokens, out, name):
    from llmcompressor import oneshot

    torch.Tensor.pin_memory = lambda tensor: tensor  # its AWQ pins memory, which needs a GPU
    rows = [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in tokens]
    scheme = name.removesuffix("+routers")
    before = {key: value.float() for key, value in model.state_dict().items()}
    data = torch.utils.data.DataLoader(rows)
    oneshot(
        model=model,
        recipe=recipe_of(scheme, model.config.model_type),
        dataset=data,
        processor=lambda text: text,
    )
    if name != scheme:
        rotate_routers(model, before)
    model.save_pretrained(out, save_compressed=True)


def rotate_routers(model, before):
    """SpinQuant leaves them as they were, which breaks the model. The head shows the rotation."""
    head = before["lm_head.weight"] * before["model.norm.weight"]
    rotation = torch.linalg.lstsq(head, model.lm_head.weight.detach().float()).solution
    rotation = (rotation * BLOCK**0.5).round() / BLOCK**0.5
    for index, layer in enumerate(model.model.layers):
        router, norm = (
            before[f"model.layers.{index}.{name}.weight"]
            for name in ("mlp.gate", "post_attention_layernorm")
        )
        layer.mlp.gate.weight.data.copy_(router * norm @ rotation)


def by_modelopt(model, tokens, out, scheme):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    fp8, nvfp4 = mtq.FP8_DEFAULT_CFG, mtq.NVFP4_DEFAULT_CFG
    config = {
        "plain": mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG,
        "static": fp8 | {"quant_cfg": fp8["quant_cfg"] + mtq.FP8_KV_CFG["quant_cfg"]},
        "nvfp4": nvfp4,
    }[scheme]
    export_hf_checkpoint(mtq.quantize(model, config, lambda model: model(tokens)), export_dir=out)


def by_auto_round(original, out):
    from auto_round import AutoRound

    texts = [" ".join(topics[name].split()) for name in ("objects", "naming", "import", "types")]
    rounder = AutoRound(
        str(original), scheme="NVFP4", iters=0, dataset=texts, nsamples=4, seqlen=256
    )
    rounder.quantize_and_save(str(out.with_suffix(".all")), format="llm_compressor")
    shutil.move(next(out.with_suffix(".all").rglob("config.json")).parent, out)


@torch.compiler.set_stance("force_eager")
def export(original, out, name):
    tool, _, scheme = name.partition(":")
    if tool == "auto-round":
        return by_auto_round(original, out)
    model = transformers.AutoModelForCausalLM.from_pretrained(original, dtype=torch.bfloat16)
    tokens = calibration_tokens(original, model.config.vocab_size)
    return {"ct": by_llm_compressor, "modelopt": by_modelopt}[tool](model, tokens, out, scheme)


if __name__ == "__main__":
    original, folder = map(Path, sys.argv[1:3])
    for name in sys.argv[3:]:
        export(original, folder / name.replace(":", "-"), name)
