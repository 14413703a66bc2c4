"""The two forms of a clipping function, behind one call."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

from torch.distributed.tensor import DTensor

from bitproof.backends import Unsupported
from bitproof.backends.protocol import SupportsClipGradNorm, SupportsFsdp2ClipGradNorm


@dataclass(frozen=True)
class Clipper:
    form: str  # "meshes": it reads the layout from DTensors. "groups": it is given process groups
    function: Callable

    def __call__(self, grads, max_norm, p=2.0, parameters=None):
        norm = self.returned(grads, max_norm, p, parameters)
        return float(norm.full_tensor() if isinstance(norm, DTensor) else norm)

    def returned(self, grads, max_norm, p, parameters=None):
        options = {"norm_type": p}
        if self.form == "groups":
            options |= {"fsdp_group": grads.fsdp_group, "tp_group": grads.tp_group}
            options |= {"offload_params": grads.offloaded}
        accepted = inspect.signature(self.function).parameters
        if grads.pp_group is not None:
            name = "pp_mesh" if "pp_mesh" in accepted else "pp_group"  # torchtitan takes the mesh
            options[name] = getattr(grads, name)
        if not any(argument.kind is argument.VAR_KEYWORD for argument in accepted.values()):
            usual = {"norm_type": 2.0, "tp_group": None, "offload_params": False}
            for name in sorted(options.keys() - accepted.keys()):
                if options.pop(name) != usual.get(name):
                    raise Unsupported(f"{self.function.__name__} takes no {name}")
        given = grads.parameters if parameters is None else parameters
        return self.function(given, max_norm, **options)


def clippers(backend):
    found = []
    if backend.offers(SupportsClipGradNorm):
        found.append(Clipper("meshes", backend.adapter.clip_grad_norm))
    if backend.offers(SupportsFsdp2ClipGradNorm):
        found.append(Clipper("groups", backend.adapter.fsdp2_clip_grad_norm))
    return [clipper for clipper in found if clipper.function]
