"""Transformer Engine's layers, each inside an autocast region of its own.

Whoever calls the model then needs to know nothing of Transformer Engine. Under delayed scaling
every region ends a step, but only for the tensors that it saw: the update skips the others.
"""

from typing import Any

import torch
import torch.nn.functional as F
import transformer_engine.pytorch as te
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from bitproof.backends.protocol import Unsupported
from bitproof.backends.transformer_engine import recipes, support
from bitproof.quant.tiles import as_matrix
from bitproof.recipes import Recipe


class _Autocast(nn.Module):
    """A mixin. It must come before the Transformer Engine layer in the list of base classes."""

    fp8_meta: dict[str, Any]
    use_bias: bool
    # Transformer Engine's extra state is left out of `state_dict`. It is a pickle, which that
    # library itself refuses to load, and it adds a key that a plain model lacks.
    get_extra_state = nn.Module.get_extra_state
    set_extra_state = nn.Module.set_extra_state

    def __init__(
        self, linear: nn.Linear, recipe: Recipe, group: ProcessGroup | None = None, **options: Any
    ) -> None:
        """Holds the Parameter objects of `linear`. `group` shares the amax of delayed scaling."""
        support.check_gpu(recipe.input)
        features = linear.in_features, linear.out_features
        support.check_sizes(
            "features", tuple(linear.weight.shape), support.depth_unit(recipe.input)
        )
        options |= {"bias": linear.bias is not None, "params_dtype": linear.weight.dtype}
        super().__init__(*features, device="meta", **options)
        self.weight, self.bias = linear.weight, linear.bias
        self.spec = recipe.input
        self.recipe = recipes.recipe(recipe)
        self.group = group

    def forward(self, x: Tensor) -> Any:
        support.use_device_of(x)
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        support.check_dtype(self.spec, x.dtype)
        support.check_sizes("rows", (len(as_matrix(x)),), support.depth_unit(self.spec))
        if self.use_bias and x.dtype == torch.float32:
            raise Unsupported("Transformer Engine rounds the bias of a float32 layer to bfloat16")
        if self.recipe.delayed() and torch._C._current_graph_task_id() != -1:
            raise Unsupported(
                "under delayed scaling, Transformer Engine replays a forward pass with the right "
                "scales only inside its own checkpoint function"
            )
        with self._region():
            return super().forward(x)

    def _region(self) -> Any:
        return te.autocast(recipe=self.recipe, amax_reduction_group=self.group)

    # torch's distributed checkpoint resolves each key of a state dict as a chain of attributes.
    @property
    def scaling_fwd(self) -> Any:
        return self.fp8_meta["scaling_fwd"]

    @property
    def scaling_bwd(self) -> Any:
        return self.fp8_meta["scaling_bwd"]

    def _scaling(self) -> dict[str, Tensor]:
        """The tensors that delayed scaling carries from step to step."""
        if not self.recipe.delayed():
            return {}
        with torch.no_grad(), self._region():  # with no gradient, leaving it ends no step
            self.init_fp8_metadata()  # type: ignore[operator]
        return {
            f"{side}.{name}": getattr(self.fp8_meta[side], name)
            for side in ("scaling_fwd", "scaling_bwd")
            for name in ("scale", "amax_history")
        }

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        state.update({prefix + name: tensor for name, tensor in self._scaling().items()})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        _, _, missing, _, _ = rest
        for name, tensor in self._scaling().items():
            if prefix + name in state:
                tensor.copy_(state.pop(prefix + name))
            else:
                missing.append(prefix + name)
        super()._load_from_state_dict(state, prefix, *rest)


class Linear(_Autocast, te.Linear):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Tensor:
        """The batch is padded to whole blocks with rows of zeros, which change no scale or sum."""
        rows = as_matrix(x)
        spare = -len(rows) % support.depth_unit(self.spec)
        if not spare or self.sequence_parallel:
            return super().forward(x)
        y = super().forward(F.pad(rows, (0, 0, 0, spare)))
        return y[: len(rows)].reshape(*x.shape[:-1], -1)


class LayerNormLinear(_Autocast, te.LayerNormLinear):  # type: ignore[misc]
    def __init__(self, norm: nn.LayerNorm | nn.RMSNorm, linear: nn.Linear, recipe: Recipe) -> None:
        super().__init__(
            linear,
            recipe,
            eps=norm.eps or 0.0,
            normalization="LayerNorm" if isinstance(norm, nn.LayerNorm) else "RMSNorm",
            return_layernorm_output=True,
        )
        self.layer_norm_weight, self.layer_norm_bias = norm.weight, getattr(norm, "bias", None)
