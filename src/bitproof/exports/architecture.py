"""The original as transformers' own modules. Their parameters are empty until some are lent."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from bitproof.errors import CannotRun, brief
from bitproof.exports.settings import model_config
from bitproof.stored.checkpoint.files import in_memory
from bitproof.stored.checkpoint.model import Model

_ATTENTION = "bitproof"
Attend = Callable[[str, Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


class Architecture:
    def __init__(self, config: Mapping[str, Any]) -> None:
        """Raises `CannotRun` if transformers cannot build it."""
        self.config = model_config(config)
        self.text_config = self.config.get_text_config()
        try:
            self.model = _build(self.config)
        except Exception as error:
            raise CannotRun(f"transformers cannot build the model: {brief(error)}") from None
        self.names = {module: name for name, module in self.model.named_modules()}
        self.blocks = _blocks(self.model, getattr(self.text_config, "num_hidden_layers", 0))
        self.state = self.model.state_dict()
        # It gives each parameter the name and the layout by which stored tensors are matched.
        self.layout = Model(in_memory(self.state), dict(config))
        # It gets an attention module's name, and may change its queries, keys and values.
        self.attend: Attend = lambda name, q, k, v: (q, k, v)

    def keys_of(self, block: str | None) -> list[str]:
        """The names of a block's tensors. None stands for all that lies outside the blocks."""
        if block is not None:
            return [key for key in self.state if key.startswith(f"{block}.")]
        inside = tuple(f"{name}." for name in self.blocks)
        return [key for key in self.state if not key.startswith(inside)]

    def owner(self, key: str) -> nn.Module:
        return self.model.get_submodule(key.rpartition(".")[0])

    @contextmanager
    def holding(self, tensors: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        """Lend these values to the modules. It yields the very objects that they then hold."""
        before = {key: getattr(self.owner(key), _leaf(key)) for key in tensors}
        lent = {
            key: nn.Parameter(value, False) if isinstance(before[key], nn.Parameter) else value
            for key, value in tensors.items()
        }
        self._set(lent)
        try:
            yield lent
        finally:
            self._set(before)

    def move_buffers(self, device: torch.device) -> None:
        self._set(
            {key: own.to(device) for key, own in self.model.named_buffers(remove_duplicate=False)}
        )

    def watch_attention(self) -> None:
        """From now on `attend` is called. Each family's own eager attention still does the work."""
        import transformers
        from transformers.masking_utils import eager_mask

        def attention(
            module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any
        ) -> Any:
            eager = sys.modules[type(module).__module__].eager_attention_forward
            return eager(module, *self.attend(self.names[module], q, k, v), *args, **kwargs)

        transformers.AttentionInterface.register(_ATTENTION, attention)
        transformers.AttentionMaskInterface.register(_ATTENTION, eager_mask)
        self.model.set_attn_implementation(_ATTENTION)

    @contextmanager
    def blocks_replaced(self, replacement: Callable[..., Any]) -> Iterator[None]:
        """`replacement` takes the block's name before its arguments."""
        for name, block in self.blocks.items():
            vars(block)["forward"] = lambda *args, _name=name, **k: replacement(_name, *args, **k)
        try:
            yield
        finally:
            for block in self.blocks.values():
                del vars(block)["forward"]

    def _set(self, tensors: Mapping[str, Tensor]) -> None:
        for key, tensor in tensors.items():
            setattr(self.owner(key), _leaf(key), tensor)


def _leaf(key: str) -> str:
    return key.rpartition(".")[2]


def _build(config: Any) -> Any:
    """Buffers, such as rotary frequencies, get their values. Parameters go to the meta device."""
    import transformers

    def emptied(module: nn.Module, name: str, parameter: Tensor) -> Tensor:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), False)

    kind = transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        kind = transformers.AutoModelForImageTextToText
    register: Any = nn.modules.module.register_module_parameter_registration_hook
    with register(emptied):
        model = kind.from_config(
            config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
    return model.eval()


def _blocks(model: Any, count: int) -> dict[str, nn.Module]:
    """The decoder's layers, in order."""
    lists = [
        (name, module)
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) == count > 0
    ]
    in_decoder = set(model.get_decoder().modules())
    if not (found := [pair for pair in lists if pair[1] in in_decoder]):
        raise CannotRun("the model has no list of decoder layers")
    name, layers = found[0]
    return {f"{name}.{index}": layer for index, layer in enumerate(layers)}
