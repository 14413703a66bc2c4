"""Decodes the sampled rows of a matrix, with the oracle alone."""

import numpy as np

from bitproof import oracle
from bitproof.audit.events import Array, Rows
from bitproof.formats import E8M0, ELEMENT_FORMATS
from bitproof.oracle.operand import Blocks, Operand


def operand_of(rows: Rows) -> Operand:
    """For elements of 32 bits or fewer. Integers count as float32."""
    values, blocks = rows.values, None
    if fmt := ELEMENT_FORMATS.get(rows.element):
        values = oracle.decode(oracle.unpack(values, fmt, rows.depth), fmt)
    if rows.blocks is not None:
        width, kind = rows.block
        factors = rows.blocks
        if kind != "fp32":
            factors = oracle.decode(factors, ELEMENT_FORMATS.get(kind, E8M0))
        blocks = Blocks(factors.astype(np.float64), width, kind)
    element = "fp32" if rows.element in ("fp64", "int8") else rows.element
    return Operand(values, element, blocks, 1.0 if rows.scale is None else rows.scale)


def decoded(rows: Rows) -> Array:
    """What the rows stand for, in float32."""
    if rows.element not in ELEMENT_FORMATS:
        return rows.values.astype(np.float32, copy=False)
    operand = operand_of(rows)
    if operand.blocks:
        return operand.exact().astype(np.float32)
    return operand.values * np.asarray(operand.scale, np.float32)


def has_own_scale(rows: Rows) -> bool:
    """Whether the GEMM itself decodes it in full. A scale of 1 is left for later code to apply."""
    has_floats = rows.blocks is not None and rows.block[1] == "fp32"
    return has_floats or (rows.scale is not None and bool(np.any(rows.scale != 1)))
