"""bitproof's adapter for Transformer Engine, on the stand-in: --backend engine_backend:Backend"""

import engine_on_cpu  # noqa: F401

from bitproof.backends.transformer_engine import TransformerEngine, support

support.use_device_of = lambda x: None


class Backend(TransformerEngine):
    def is_native(self, recipe, device):
        return False  # the stand-in multiplies in float32
