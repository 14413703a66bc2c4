"""The shapes of the GEMMs that training a model runs, from its config alone."""

from typing import NamedTuple

import torch

from bitproof.errors import BadInput, CannotRun, brief
from bitproof.files import expand_user

# Rows of a layer's input, at quick and at full level. A config does not say; these are choices.
_TOKENS = (512, 8192)


class ModelGemm(NamedTuple):
    name: str  # "fprop", "dgrad" or "wgrad"
    m: int
    n: int
    k: int
    layer: str  # the first weight that has this shape

    @property
    def label(self) -> str:
        return f"{self.name}-{self.m}x{self.n}x{self.k}"


def model_gemms(source: str, full: bool) -> list[ModelGemm]:
    """`source` is a folder, a config.json or a name on the Hugging Face Hub.

    The output layer seldom trains in low precision and is by far the largest, so only the full
    level has it.
    """
    tokens = _TOKENS[full]
    gemms = []
    for (outputs, inputs), layer in _weight_shapes(source, with_head=full).items():
        gemms += [
            ModelGemm("fprop", tokens, outputs, inputs, layer),
            ModelGemm("dgrad", tokens, inputs, outputs, layer),
            ModelGemm("wgrad", outputs, inputs, tokens, layer),
        ]
    if not gemms:
        raise BadInput(f"--model {source} has no linear layer")
    return gemms


def _weight_shapes(source: str, with_head: bool) -> dict[tuple[int, int], str]:
    """Each distinct [outputs, inputs]. No weights are read, and no remote code runs."""
    try:
        import transformers
    except ImportError as error:
        raise CannotRun(f"--model needs transformers: {brief(error)}") from None
    path = expand_user(source)
    if source.startswith(("/", ".", "~")) and not path.exists():
        raise BadInput(f"--model {source} does not exist")
    if path.is_dir() and not (path / "config.json").is_file():
        raise BadInput(f"--model {source} has no config.json")
    try:
        config = transformers.AutoConfig.from_pretrained(
            str(path) if path.exists() else source, trust_remote_code=False
        )
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        kind = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
        with torch.device("meta"):
            model = kind.from_config(config, trust_remote_code=False)
    except Exception as error:
        raise BadInput(f"--model {source}: cannot use its config: {brief(error)}") from None
    head = None if with_head else model.get_output_embeddings()
    shapes: dict[tuple[int, int], str] = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and module is not head:
            shapes.setdefault((module.out_features, module.in_features), name)
        elif type(module).__name__ == "Conv1D":  # GPT-2's linear layer
            shapes.setdefault((module.weight.shape[1], module.weight.shape[0]), name)
        elif type(module).__name__.endswith("Experts"):  # the weights of all experts are stacked
            for own, weight in module.named_parameters(recurse=False):
                if weight.ndim == 3:
                    rows, columns = weight.shape[1:]
                    transposed = getattr(module, "is_transposed", False)
                    shape = (columns, rows) if transposed else (rows, columns)
                    shapes.setdefault(shape, f"{name}.{own}")
    return shapes
