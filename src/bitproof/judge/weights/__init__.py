"""Judges a stored, quantized weight against the matrix that it was made from."""
