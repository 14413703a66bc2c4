"""`bitproof train`: full fine-tuning from an axolotl-style config. See docs/training.md."""
