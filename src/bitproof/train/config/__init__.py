"""Reads an axolotl-style config. Nothing here loads torch, so a bad config fails at once."""
