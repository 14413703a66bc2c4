"""Judges events. Nothing here touches torch or a model, so events made by hand can test it."""
