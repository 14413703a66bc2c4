"""Reads a model's folder in the layout of the Hugging Face Hub, quantized or not."""
