"""Judges an export as a model: its settings, and what its blocks compute.

`stored.checkpoint` reads the files, and `judge.weights` compares a weight that was simply rounded.
The rest is here. `run` takes the original through its blocks, one at a time. For each, `twin` finds
what calibration did to the tensors, and `limits` and `scales` judge what is left over.
"""
