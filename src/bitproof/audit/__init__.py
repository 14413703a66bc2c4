"""Watches a training run of the user's, and judges its steps from its own tensors.

`startup` is imported by every Python process under the command, so this file imports nothing.
"""
