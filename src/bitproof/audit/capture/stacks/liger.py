"""Liger's Triton kernels."""


def is_repeatable(kind: type) -> bool:
    """Its Functions keep no state. Their code cannot show that, since it also serves DTensors."""
    return kind.__module__.startswith("liger_kernel.ops.")
