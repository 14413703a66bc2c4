"""Golden files: our vector format, and Transformer Engine's tensor dumps."""
