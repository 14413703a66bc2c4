"""What a model of transformers says of itself."""

from torch import nn


def is_own(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("transformers.") for kind in type(module).__mro__)


def window_of(module: nn.Module) -> int | None:
    """How many tokens a query of this attention may see, with its own."""
    own = vars(module)
    if not (is_own(module) and own.get("is_causal") is True and "config" in own):
        return None
    config, index = own["config"], own.get("layer_idx", -1)
    kinds = dict(enumerate(getattr(config, "layer_types", None) or ()))
    if kinds and kinds.get(index) != "sliding_attention":
        return None
    window = own.get("sliding_window", getattr(config, "sliding_window", None))
    return window if type(window) is int and window > 0 else None
